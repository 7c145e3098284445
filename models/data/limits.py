"""How much data paceline takes. docs/data.md states each limit."""

from paceline.models.errors import InputError

MAX_BYTES = 4 * 2**30  # of one file, and of all that an archive unpacks to
ALWAYS_UNPACKED = 256 * 2**20
MAX_RATIO = 200  # of unpacked to packed size, beyond ALWAYS_UNPACKED
MAX_FILES = 2_000_000
MAX_VALUES = 2**31  # rows times values per row, in one split
MAX_ROWS = 50_000_000
MAX_PIXELS = 2048 * 2048
MAX_COLUMNS = 100_000
MAX_LINE = 16 * 2**20  # characters
MAX_BLANK = 2**21  # rows; a spreadsheet may export a million
MAX_INDEX = 1_000_000  # of a LIBSVM feature
MAX_CLASSES = 100_000


def check(where: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"{where}: {count:,} {unit} are over the limit of {limit:,}")


def check_size(where: str, rows: int, width: int) -> None:
    check(where, rows, MAX_ROWS, "rows")
    check(where, rows * width, MAX_VALUES, "values")


def allowance(packed: int) -> int:
    """The bytes that a file of this size may unpack to."""
    return min(MAX_BYTES, max(ALWAYS_UNPACKED, packed * MAX_RATIO))

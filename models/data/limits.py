"""How much data paceline takes. docs/data.md states each limit."""

import os

from paceline.models.errors import InputError

MAX_BYTES = 4 * 2**30  # of one file, and of all that an archive unpacks to
ALWAYS_UNPACKED = 256 * 2**20
MAX_RATIO = 200  # of unpacked to packed size, beyond ALWAYS_UNPACKED
ALWAYS_DENSE, MAX_DENSE_RATIO = 2**30, 4000  # bytes that sparse rows may fill: in all, or for each value
COPIES = 3  # of the data, while it is loaded
MAX_FILES = 2_000_000
MAX_VALUES = 2**31  # rows times values per row, in one split
MAX_ROWS = 50_000_000
MAX_PIXELS = 2048 * 2048  # of a network's input
MAX_PHOTO = 2**27  # pixels in a file, before it is resized
MAX_COLUMNS = 100_000
MAX_CELLS = 50_000_000  # of a workbook
MAX_LINE = 16 * 2**20  # characters
MAX_BLANK = 2**21  # rows; a spreadsheet may export a million
MAX_INDEX = 1_000_000  # of a LIBSVM feature
MAX_CLASSES = 100_000


class TooLarge(InputError):
    pass


def check(where: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise TooLarge(f"{where}: {count:,} {unit} are over the limit of {limit:,}")


def check_size(where: str, rows: int, width: int) -> None:
    check(where, rows, MAX_ROWS, "rows")
    check(where, rows * width, MAX_VALUES, "values")
    check_memory(where, rows * width)


def check_memory(where: str, size: int) -> None:
    """Refuses an array of that many bytes if this machine could not also split it and hand it to a worker."""
    if COPIES * size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise TooLarge(f"{where} needs {COPIES * size / 2**30:.1f} GiB of memory, and there are {memory / 2**30:.1f}")


def check_sparse(where: str, size: int, values: int) -> None:
    """Networks train on dense rows, of `size` bytes in all."""
    if size > max(ALWAYS_DENSE, values * MAX_DENSE_RATIO):
        raise TooLarge(f"{where}: its {values:,} values would take {size / 2**30:.1f} GiB with their zeros")
    check_memory(where, size)


def allowance(packed: int) -> int:
    """The bytes that a file of this size may unpack to."""
    return min(MAX_BYTES, max(ALWAYS_UNPACKED, packed * MAX_RATIO))

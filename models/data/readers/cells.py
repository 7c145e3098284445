"""A table's cells, from whichever source, as numbers and labels."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.models.errors import InputError

Batch = tuple[np.ndarray, list[pa.Array]]  # the rows' numbers in the file, and the columns asked for
BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")  # trimmed, in lower case
GROUPED = r"^\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*$"  # 1,234 and 1.234 may be decimals or thousands


@dataclass(frozen=True)
class Table:
    where: str
    names: tuple[str, ...]  # empty without a header
    width: int
    batches: Callable[[list[int]], Iterator[Batch]]
    decimal: str = "."  # the mark that is usual with its delimiter
    counting: str = ""  # a note on how rows are numbered
    categorical: frozenset[int] = frozenset()  # columns that the file itself declares to hold categories
    handmade: bool = False  # it may have been laid out for people to read, as in a spreadsheet
    notes: tuple[str, ...] = ()

    def locate(self, row: int, column: int | None = None) -> str:
        where = f"{self.where}, row {row}{self.counting}"
        if column is None:
            return where
        return f"{where}, {self.name(column)}"

    def name(self, column: int) -> str:
        return f"column {repr(self.names[column]) if self.names and self.names[column] else column + 1}"


class Numbers:
    """Reads one table's numbers, and sees to it that they agree on their decimal mark."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._spellings: dict[int, int] = {}  # by column, the first of SPELLINGS that has not failed on it
        self._examples: dict[tuple[int, str], str] = {}  # by column and mark, the first cell that has it
        self._certain: set[tuple[int, str]] = set()

    def attempt(self, cells: pa.Array, rows: np.ndarray, column: int) -> np.ndarray | None:
        """None unless each cell is a number, or a blank, which becomes NaN."""
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        values = self._parse(cells, rows, column) if _is_text(cells) else to_floats(cells)
        if values is not None and (large := np.abs(values) > np.finfo(np.float32).max).any():
            where = self._table.locate(rows[large.argmax()], column)
            raise InputError(f"{where}: {values[large.argmax()]} is too large for float32")
        return values

    def read(self, cells: pa.Array, rows: np.ndarray, column: int, blanks: bool = False) -> np.ndarray:
        """With `blanks`, a blank cell is NaN."""

        def locate(index: int) -> str:
            return self._table.locate(rows[index], column)

        if (values := self.attempt(cells, rows, column)) is None:
            if not (_is_text(cells) or pa.types.is_dictionary(cells.type)):
                raise InputError(f"{locate(0)}: expected numbers, got {cells.type}")
            text = as_numbers(plain(cells))
            index = bisect_left(range(len(text)), True, key=lambda index: to_floats(text[: index + 1]) is None)
            raise InputError(
                f"{locate(index)}: {str(cells[index].as_py()).strip()[:60]!r} is not a plain number; write it like "
                "-1234.5, with no unit or thousands separator, or put the column in data.categorical or data.ignore"
            )
        if not blanks and (blank := np.isnan(values)).any():
            raise InputError(f"{locate(int(blank.argmax()))}: the value is missing; fill it in or remove the row")
        return values

    def finish(self, columns: Collection[int]) -> None:
        """Of the columns that were taken for numbers in the end."""
        used = set(columns)
        examples = {mark: cell for (column, mark), cell in reversed(self._examples.items()) if column in used}
        if len(examples) > 1:
            raise InputError(
                f"{examples[',']} has a comma, but {examples['.']} has a point; "
                "use one decimal mark and no thousands separators"
            )
        for mark in examples.keys() - {
            self._table.decimal,
            *(mark for column, mark in self._certain if column in used),
        }:
            raise InputError(
                f"{examples[mark]} could be a decimal or thousands; "
                f"save the file without thousands separators, and with {self._table.decimal!r} as its decimal mark"
            )

    def _parse(self, cells: pa.Array, rows: np.ndarray, column: int) -> np.ndarray | None:
        for spelling in range(self._spellings.get(column, 0), len(SPELLINGS)):
            self._spellings[column], parse = spelling, SPELLINGS[spelling]
            # Arrow is slow to fail on many cells, so a few go first.
            few = len(cells) < 10_000 or parse(cells[:100]) is not None
            if few and (values := parse(cells)) is not None:
                break
        else:
            return None
        content = bytes(cells.buffers()[2] or b"")
        for mark in ",.":
            if (column, mark) not in self._certain and mark.encode() in content:
                marked = pc.match_substring(cells, mark)
                if (index := pc.index(marked, True).as_py()) >= 0:
                    example = f"{self._table.locate(rows[index], column)}: {cells[index].as_py()!r}"
                    self._examples.setdefault((column, mark), example)
                    if mark == self._table.decimal or not all_match(cells.filter(marked), GROUPED):
                        self._certain.add((column, mark))
        return values


def all_match(text: pa.Array, pattern: str) -> bool:
    return all(pc.all(pc.match_substring_regex(own, pattern)).as_py() for own in (text[:100], text))


def _is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def _usual(cells: pa.Array) -> np.ndarray | None:
    """Takes the commonest blanks, and decimal commas."""
    cells = pc.if_else(pc.is_in(cells, pa.array(["", " ", "NA", "?"], cells.type)), None, cells)
    return to_floats(pc.replace_substring(cells, ",", ".") if b"," in bytes(cells.buffers()[2] or b"") else cells)


def _any(cells: pa.Array) -> np.ndarray | None:
    text, index = distinct(cells)
    return None if (values := to_floats(as_numbers(plain(text)))) is None else values[index]


def distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The different cells as text, and each cell's place among them."""
    encoded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def plain(cells: pa.Array) -> pa.Array:
    """As trimmed text in lower case. A blank cell is null."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(cells.cast(pa.string())))
    return pc.if_else(pc.is_in(text, pa.array(BLANKS)), None, text)


def as_numbers(text: pa.Array) -> pa.Array:
    """`plain` cells, with numbers and booleans spelled as Arrow reads numbers."""
    for old, new in (",", "."), ("−", "-"), ("^true$", "1"), ("^false$", "0"):
        text = pc.replace_substring_regex(text, old, new)
    return text


def texts(cells: pa.Array) -> np.ndarray:
    """An array of str, in which equal cells share one object."""
    text, index = distinct(cells)
    return np.array(text.fill_null("").to_pylist(), object)[index]


def to_floats(cells: pa.Array) -> np.ndarray | None:
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


SPELLINGS = (to_floats, _usual, _any)  # ways to read text as numbers, the quickest first

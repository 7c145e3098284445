"""A table's cells, from whichever source, as numbers and labels."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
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

    def locate(self, row: int, column: int | None = None) -> str:
        where = f"{self.where}, row {row}{self.counting}"
        if column is None:
            return where
        return f"{where}, column {repr(self.names[column]) if self.names and self.names[column] else column + 1}"


class NotNumbers(InputError):
    """A column has a blank, or holds something else than numbers."""


class Numbers:
    """Reads one table's numbers, and sees to it that they agree on their decimal mark."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._examples: dict[str, str] = {}  # by mark, the first cell that has it
        self._certain = {table.decimal}

    def read(self, cells: pa.Array, rows: np.ndarray, column: int, blanks: bool = False) -> np.ndarray:
        """With `blanks`, a blank cell is NaN."""

        def locate(index: int) -> str:
            return self._table.locate(rows[index], column)

        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
        if (values := self._parse(cells, locate) if text else to_floats(cells)) is None:
            raise NotNumbers(f"{locate(0)}: expected numbers, got {cells.type}")
        if (large := np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(f"{locate(int(large.argmax()))}: {values[large.argmax()]} is too large for float32")
        if not blanks and (blank := np.isnan(values)).any():
            raise NotNumbers(f"{locate(int(blank.argmax()))}: the value is missing; fill it in or remove the row")
        return values

    def finish(self) -> None:
        if len(self._examples) > 1:
            raise InputError(
                f"{self._examples[',']} has a comma, but {self._examples['.']} has a point; "
                "use one decimal mark and no thousands separators"
            )
        for mark in self._examples.keys() - self._certain:
            raise InputError(
                f"{self._examples[mark]} could be a decimal or thousands; "
                f"save the file without thousands separators, and with {self._table.decimal!r} as its decimal mark"
            )

    def _parse(self, cells: pa.Array, locate: Callable[[int], str]) -> np.ndarray:
        if (values := to_floats(cells)) is None:
            text = as_numbers(plain(cells))
            if (values := to_floats(text)) is None:
                index = bisect_left(range(len(text)), True, key=lambda index: to_floats(text[: index + 1]) is None)
                raise NotNumbers(
                    f"{locate(index)}: {cells[index].as_py().strip()[:60]!r} is not a plain number; write it like "
                    "-1234.5, with no unit or thousands separator, or put the column in data.categorical or data.ignore"
                )
        content = bytes(cells.buffers()[2] or b"")
        for mark in ",.":
            if mark.encode() in content and not (mark in self._examples and mark in self._certain):
                marked = pc.match_substring(cells, mark)
                if (index := pc.index(marked, True).as_py()) >= 0:
                    self._examples.setdefault(mark, f"{locate(index)}: {cells[index].as_py()!r}")
                    if not pc.all(pc.match_substring_regex(cells.filter(marked), GROUPED)).as_py():
                        self._certain.add(mark)
        return values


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
    encoded = pc.fill_null(cells.cast(pa.string()), "").dictionary_encode()
    return np.array(encoded.dictionary.to_pylist(), object)[encoded.indices.to_numpy()]


def to_floats(cells: pa.Array) -> np.ndarray | None:
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None

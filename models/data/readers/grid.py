"""Rows of text, from CSV or a spreadsheet: where the table begins below any title, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from paceline.models.data import limits
from paceline.models.data.part import tidy
from paceline.models.data.readers.cells import Batch
from paceline.models.errors import InputError

SAMPLE = 60  # rows that settle the layout
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|true|false|nan|na|\?", re.I)  # or the lack of one

type Record = tuple[int, list[str]]  # a row's number in its file, and its cells


@dataclass(frozen=True)
class Hints:
    """What is known of a table before it is opened."""

    names: frozenset[str] = frozenset()  # in lower case. Any of them marks the header
    header: tuple[str, ...] = ()  # so do all of these together
    values: frozenset[str] = frozenset()  # in lower case. Any of them marks a row of data
    every_row: bool = False  # a row of empty cells is an error, since skipping it would shift the answers after it
    sheet: str | None = None


class Grid:
    def __init__(self, where: str, records: Iterable[Record], hints: Hints) -> None:
        self._where, self._every_row = where, hints.every_row
        sample: dict[int, list[str]] = {}
        following: dict[int, int] = {}  # the number of the next row, since a cell may span lines
        last = 0
        for number, cells in records:
            following[last], last = number, number
            if _filled(cells):
                sample[number] = [*map(tidy, cells)]
                if len(sample) == SAMPLE:
                    break
        if not sample:
            raise InputError(f"{where} holds no rows")
        start, headed = _find_start([*sample.values()], hints)
        top, cells = [*sample.items()][start]
        below = [*sample.values()][start + 1 :]
        if headed and {*map(len, below)} == {len(cells) + 1}:
            if not any(row[-1] for row in below):  # each ends in a delimiter
                cells = [*cells, ""]
            elif len({row[0] for row in below if not re.search(r"\d[.,]\d", row[0])}) == len(below):
                cells = ["", *cells]  # each begins with its name, as R writes it
        limits.check(where, len(cells), limits.MAX_COLUMNS, "columns")
        self.names, self.width = tuple(cells) if headed else (), len(cells)
        self.first = following.get(top, limits.MAX_ROWS) if headed else top  # the number of the first row of data
        self._gap = 0

    def batches(self, records: Iterable[Record], columns: list[int]) -> Iterator[Batch]:
        """Those rows as one batch, unless all of them are blank."""
        numbers, rows = [], []
        for number, cells in records:
            if not _filled(cells):
                if self._every_row and (len(cells) > 1 or self.width == 1):
                    self._gap = self._gap or number
                continue
            self.check_no_gap(number)
            if len(cells) != self.width:
                raise InputError(
                    f"{self._where}, row {number}: {len(cells)} cells, where the table has {self.width} columns"
                )
            numbers.append(number)
            rows.append(cells)
        if rows:
            yield np.array(numbers), [pa.array([cells[column] for cells in rows], pa.string()) for column in columns]

    def check_no_gap(self, number: int) -> None:
        """Before a row with data. Empty rows below the last one do no harm."""
        if 0 < self._gap < number:
            raise InputError(f"{self._where}, row {self._gap}: every cell is empty; fill it in or remove the row")


def _filled(cells: list[str]) -> bool:
    return bool("".join(cells).strip(' \t\n"\x1a'))


def _find_start(rows: list[list[str]], hints: Hints) -> tuple[int, bool]:
    """The row that begins the table, below any title, and whether it is a header."""
    width = max(Counter(map(len, rows)).items(), key=lambda item: item[::-1])[0]
    header = None
    sparse = []  # rows with a few numbers: a year in a title, or data with gaps
    for index, cells in enumerate(rows):
        filled = [cell for cell in cells if cell]
        numbers = [cell for cell in filled if NUMBER.fullmatch(cell)]
        known = {cell for cell in filled if cell.lower() in hints.names and not NUMBER.fullmatch(cell)}
        if 2 * len(filled) <= width:
            sparse += [index] * bool(numbers)
            continue
        if 2 * len(numbers) + (len(cells) == width) <= len(filled):  # mostly words
            if known - _recurring(rows, index):
                return index, True
            if (
                header is None
                and not known
                and hints.values.intersection(map(str.lower, filled))
                and len(cells) == width
            ):
                return index, False
            if header is None or (len(rows[header]) != width == len(cells)):
                header = index
            continue
        # Mostly numbers: data, unless these are pandas's own names 0, 1, 2 or stand beside a name like label.
        counting = len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
        if (
            filled == list(hints.header)
            or _are_years(numbers)
            or (counting and len(numbers) == len(filled) > 3)
            or known.difference(*rows[index + 1 :])
        ):
            return index, True
        if header is not None:
            break
        # With a word at its end, 0,1,2,kind is a header if the word never comes again.
        if counting and set(filled).difference(numbers, *rows[index + 1 :]):
            return index, True
        return min([index, *sparse]), False
    return header or 0, not _recurring(rows, header or 0)


def _are_years(numbers: list[str]) -> bool:
    """One after another, as they head a table with a column for each."""
    first = int(numbers[0]) if len(numbers) > 3 and re.fullmatch(r"(18|19|20)\d\d", numbers[0]) else 0
    return first > 0 and numbers == [str(year) for year in range(first, first + len(numbers))]


def _recurring(rows: list[list[str]], index: int) -> set[str]:
    """The row's cells that come again further down their column, as values do and names do not."""
    later = [cells for cells in rows[index + 1 :] if cells != rows[index] and len(cells) == len(rows[index])]
    columns = [(own, below) for own, *below in zip(rows[index], *later, strict=True) if own]
    if any(not NUMBER.fullmatch(own) and all(map(NUMBER.fullmatch, filter(None, below))) for own, below in columns):
        return set()  # a word above numbers is a name
    return {own for own, below in columns if own in below}

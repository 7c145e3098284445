"""CSV as people save it: finds the delimiter and the header, and gives the cells as text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from paceline.models.data import limits
from paceline.models.data.part import tidy
from paceline.models.data.readers.cells import Batch, Table
from paceline.models.data.readers.files import File
from paceline.models.errors import InputError

DELIMITERS = "\t;|, "  # a comma also turns up in numbers and a space in names, so those two lose a tie
SAMPLE = 60  # rows that settle the layout
CHUNK = 2**23  # characters parsed at once
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|true|false|nan|na|\?", re.I)  # or the lack of one


def table(file: File, expected: Collection[str], header: tuple[str, ...], every_row: bool) -> Table:
    """`expected` has lower-case column names, any of which marks the header; so does all of `header`.

    With `every_row`, a row of empty cells among the others is an error: skipping it would shift the answers after it.
    """
    delimiter = max(DELIMITERS, key=lambda delimiter: _agreement(file, delimiter))
    records = list(islice(_records(file, delimiter), SAMPLE))
    rows = [_split(file, number, text, delimiter) for number, text in records]
    if not rows:
        raise InputError(f"{file.where} holds no rows")
    start, headed = _find_start(rows, expected, list(header))
    width = len(rows[start])
    limits.check(file.where, width, limits.MAX_COLUMNS, "columns")

    def batches(columns: list[int]) -> Iterator[Batch]:
        chunk: list[tuple[int, str]] = []
        size, top = 0, records[start][0]
        empty: list[int] = []
        for record in islice(_records(file, delimiter, empty if every_row else None, width), start + headed, None):
            if empty and empty[-1] > top:
                number = next(number for number in empty if number > top)
                raise InputError(f"{file.where}, row {number}: every cell is empty; fill it in or remove the row")
            chunk.append(record)
            size += len(record[1]) + 64
            if size > max(CHUNK, 1000 * width):
                yield _parse(file, chunk, delimiter, width, columns)
                chunk, size = [], 0
        if chunk:
            yield _parse(file, chunk, delimiter, width, columns)

    names = tuple(rows[start]) if headed else ()
    return Table(file.where, names, width, batches, decimal="," if delimiter == ";" else ".")


def _records(file: File, delimiter: str, empty: list[int] | None = None, width: int = 0) -> Iterator[tuple[int, str]]:
    """The rows that hold anything, each with its line number. A quoted cell may span lines.

    Rows whose `width` cells are all empty are listed in `empty`. With one column, a blank line is such a row.
    """
    lines, blank = file.lines(), f' \t\n"\x1a{delimiter}'

    def continued(taken: list[str]) -> Iterator[str]:
        yield taken[0]
        for _, line in lines:
            taken.append(line)
            yield line

    for number, line in lines:
        if line.count('"') % 2:
            taken = [line]
            try:
                next(csv.reader(continued(taken), delimiter=delimiter, strict=True))
            except csv.Error as error:
                raise QuoteError(f"{file.where}, row {number}: a quotation mark is not closed ({error})") from None
            line = "".join(taken)
        if line.strip(blank) and not (number == 1 and re.fullmatch(r'"?sep=."?\s*', line)):
            yield number, line
        elif empty is not None and (width == 1 or delimiter in line):
            empty.append(number)


class QuoteError(InputError):
    """May only mean that the delimiter tried was the wrong one."""


def _split(file: File, number: int, text: str, delimiter: str) -> list[str]:
    try:
        return [tidy(cell) for cell in next(csv.reader([text], delimiter=delimiter))]
    except csv.Error as error:
        raise QuoteError(f"{file.where}, row {number}: {error}") from None


def _agreement(file: File, delimiter: str) -> int:
    """How many of the first rows this delimiter cuts into the same number of cells."""
    widths: Counter[int] = Counter()
    try:
        for number, text in islice(_records(file, delimiter), SAMPLE):
            widths[len(_split(file, number, text, delimiter))] += 1
    except QuoteError:
        pass
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    if width == 1:
        return int(delimiter == ";")  # one column, in which a comma can only be a decimal mark
    return 2 * count


def _find_start(rows: list[list[str]], expected: Collection[str], names: list[str]) -> tuple[int, bool]:
    """The row that begins the table, below any title, and whether it is a header."""
    width = max(Counter(map(len, rows)).items(), key=lambda item: item[::-1])[0]
    header = None
    sparse = []  # rows with a few numbers: a year in a title, or data with gaps
    for index, cells in enumerate(rows):
        filled = [cell for cell in cells if cell]
        numbers = [cell for cell in filled if NUMBER.fullmatch(cell)]
        known = {cell for cell in filled if cell.lower() in expected and not NUMBER.fullmatch(cell)}
        if 2 * len(filled) <= width:
            sparse += [index] * bool(numbers)
            continue
        if 2 * len(numbers) + (len(cells) == width) <= len(filled):  # mostly words
            if known - _recurring(rows, index):
                return index, True
            if header is None or (len(rows[header]) != width == len(cells)):
                header = index
            continue
        # Mostly numbers: data, unless these are pandas's own names 0, 1, 2 or stand beside a name like label.
        counting = len(numbers) > 1 and numbers == [str(number) for number in range(len(numbers))]
        if filled == names or (counting and len(numbers) == len(filled) > 3) or known.difference(*rows[index + 1 :]):
            return index, True
        if header is not None:
            break
        # With a word at its end, 0,1,2,kind is a header if the word never comes again.
        if counting and set(filled).difference(numbers, *rows[index + 1 :]):
            return index, True
        return min([index, *sparse]), False
    return header or 0, not _recurring(rows, header or 0)


def _recurring(rows: list[list[str]], index: int) -> set[str]:
    """The row's cells that come again further down their column, as values do and names do not."""
    later = [cells for cells in rows[index + 1 :] if cells != rows[index] and len(cells) == len(rows[index])]
    columns = [(own, below) for own, *below in zip(rows[index], *later, strict=True) if own]
    if any(not NUMBER.fullmatch(own) and all(map(NUMBER.fullmatch, filter(None, below))) for own, below in columns):
        return set()  # a word above numbers is a name
    return {own for own, below in columns if own in below}


def _parse(file: File, chunk: list[tuple[int, str]], delimiter: str, width: int, columns: list[int]) -> Batch:
    numbers, texts = zip(*chunk, strict=True)
    content = "".join(texts).encode() + b"\n"
    names = [str(column) for column in range(width)]
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[column] for column in columns],
                check_utf8=False,
            ),
        )
        if len(parsed) == len(chunk):
            return np.array(numbers), [column.combine_chunks() for column in parsed.columns]
    except pa.ArrowInvalid:
        pass
    for number, text in chunk:
        if (count := len(_split(file, number, text, delimiter))) != width:
            raise InputError(f"{file.where}, row {number}: {count} cells, where the table has {width} columns")
    raise InputError(f"{file.where}, rows {numbers[0]} to {numbers[-1]}: a quotation mark is out of place")

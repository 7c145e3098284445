"""CSV as people save it. CleverCSV finds the delimiter, unless the header shows it, and Arrow parses the cells."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from paceline.models.data.part import tidy
from paceline.models.data.readers.cells import Batch, Table
from paceline.models.data.readers.files import File
from paceline.models.data.readers.grid import SAMPLE, Grid, Hints, Record
from paceline.models.errors import InputError

# The first wins a tie: a comma also turns up in numbers and a space in names, and a lone column has decimal commas.
DELIMITERS = ";\t|, "
# A cell of a table that runs of spaces or tabs lay out, with those around it.
ALIGNED = re.compile(r'(?:^[ \t]++)?((?:"[^"\n]*+"|[^ \t\n])++)[ \t]*+', re.MULTILINE)
SAMPLE_SIZE = 2**15  # characters
CHUNK = 2**23  # characters parsed at once


def table(file: File, hints: Hints) -> Table:
    lines = [*islice((line for _, line in file.lines() if line.strip()), SAMPLE)]
    delimiter = _delimiter(lines, hints)
    aligned = delimiter in " \t" and _is_aligned(lines, delimiter)
    delimiter = "\t" if aligned else delimiter

    def read(size: int, first: int = 1) -> Iterator[tuple[int, str]]:
        return ((number, _tabbed(text) if aligned else text) for number, text in file.blocks(size, first))

    blocks = read(SAMPLE_SIZE)
    records = chain.from_iterable(_records(file, delimiter, *block, blocks) for block in blocks)
    grid = Grid(file.where, records, hints)

    def batches(columns: list[int]) -> Iterator[Batch]:
        blocks = read(CHUNK * (1 + grid.width // 8000), grid.first)
        for number, text in blocks:
            if parsed := _parse(text, delimiter, grid.width, columns):
                grid.check_no_gap(number)
                yield number + np.arange(len(parsed)), [cells.combine_chunks() for cells in parsed.columns]
            else:
                yield from grid.batches(_records(file, delimiter, number, text, blocks), columns)

    return Table(file.where, grid.names, grid.width, batches, decimal="," if delimiter == ";" else ".", handmade=True)


def _tabbed(text: str) -> str:
    return ALIGNED.sub("\\1\t", text).replace("\t\n", "\n")


def _is_aligned(lines: list[str], delimiter: str) -> bool:
    """Whether runs of white space part the cells, and two delimiters in a row do not stand for a blank."""
    title = len(lines) // 6  # lines that may be one
    if len({_tabbed(line).count("\t") for line in lines[title:]}) != 1:
        return False
    rows = [tuple(map(bool, re.sub('"[^"]*"', "_", line[:-1]).split(delimiter))) for line in lines]
    if len({*map(len, rows[title:])}) > 1:
        return True
    # Gaps that are the same in every row, and that no header gives a name.
    return delimiter == " " and len({*rows[title:]}) == 1 and (True,) * len(rows[-1]) not in rows


def _delimiter(lines: list[str], hints: Hints) -> str:
    if len(hints.header) == 1 and lines and lines[0].strip('" \n') == hints.header[0]:
        return ";"
    if all("\t" in line.strip() for line in lines):  # no text holds a tab in every row
        return "\t"
    sample = "".join(lines)[:SAMPLE_SIZE]

    def gives_header(delimiter: str) -> bool:
        """One with an expected name, above rows of its width."""
        rows = [next(csv.reader([line], delimiter=delimiter)) for line in io.StringIO(sample.lower())]
        widths = {len(cells) for cells in rows[-6:-1]}
        return any(widths == {len(cells)} != {1} and hints.names & {*map(tidy, cells)} for cells in rows)

    if len(likely := [*filter(gives_header, DELIMITERS)] or [*DELIMITERS]) == 1:
        return likely[0]
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = {delimiter: SimpleDialect(delimiter, '"', "") for delimiter in likely}
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(sample, [*dialects.values()])
    return max(likely, key=lambda delimiter: scores[dialects[delimiter]].Q or 0)


def _parse(text: str, delimiter: str, width: int, columns: list[int]) -> pa.Table | None:
    """None unless each line is one whole row with data, as in nearly all blocks."""
    blank = f'[ \t"\x1a{delimiter}]*\n'
    if re.match(blank, text) or re.search(f"\n{blank}", text) or text.count('"', text.rfind("\n", 0, -1) + 1) % 2:
        return None
    content, names = text.encode(), [str(column) for column in range(width)]
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[column] for column in columns],
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return parsed if len(parsed) == np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")) else None


def _records(file: File, delimiter: str, number: int, text: str, blocks: Iterator[tuple[int, str]]) -> Iterator[Record]:
    """The rows of a block that begins at that line. A quoted cell may run on into the further `blocks`."""
    lines = deque(io.StringIO(text))

    def following() -> Iterator[str]:
        while lines or (block := next(blocks, None)):
            if not lines and block:
                lines.extend(io.StringIO(block[1]))
            yield lines.popleft()

    while lines:
        line = lines.popleft()
        unclosed = line.count('"') % 2 == 1
        reader = csv.reader(chain([line], following() if unclosed else ()), delimiter=delimiter, strict=unclosed)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(
                f"{file.where}, row {number}: {'a quotation mark is not closed: ' * unclosed}{error}"
            ) from None
        if not (number == 1 and re.fullmatch(r'"?sep=."?\s*', line)):
            yield number, cells
        number += reader.line_num

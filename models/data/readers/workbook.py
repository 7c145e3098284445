"""Excel's .xlsx. A sheet's cells become the text that they would be in CSV, at their full precision."""

import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, islice
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from paceline.models.data import limits
from paceline.models.data.readers.cells import Batch, Table
from paceline.models.data.readers.files import File, members, reading
from paceline.models.data.readers.grid import Grid, Hints, Record
from paceline.models.errors import InputError, nearest

CELLS = 2**20  # in a batch
MINOR = 5  # a sheet with this many times fewer rows than another holds only notes or a summary


def tables(content: bytes, file: File, hints: Hints) -> list[Table]:
    """The sheets that may be meant: those with most of the expected columns, unless they are minor."""
    for member in members(file, io.BytesIO(content)):  # so that none unpacks to more than it declares
        with member.open() as stream:
            while stream.read(2**20):
                pass
    with reading(file.where, CalamineError):
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        usual = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == usual]
        if hints.sheet and hints.sheet not in book.sheet_names:
            raise InputError(f"data.sheet: {file.where} has no sheet {hints.sheet!r}; {nearest(hints.sheet, names)}")
        sheets, cells = [], 0
        for name in [hints.sheet] if hints.sheet else names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            limits.check(file.where, cells := cells + sheet.height * sheet.width, limits.MAX_CELLS, "cells")
            sheets += [sheet] * any(any(map(str.strip, row)) for _, row in _records(sheet))
    if not sheets:
        raise InputError(f"{file.where} holds no rows")
    found = [_table(sheet, f"{file.where}, sheet {sheet.name!r}", hints) for sheet in sheets]
    known = [len(hints.names.intersection(map(str.lower, table.names))) for table in found]
    rows = [sheet.height * (own == max(known)) for sheet, own in zip(sheets, known, strict=True)]
    return [
        replace(table, notes=(f"only {table.where} is read; data.sheet names another",) * (len(found) > 1))
        for table, own in zip(found, rows, strict=True)
        if own * MINOR > max(rows)
    ]


def _table(sheet: CalamineSheet, where: str, hints: Hints) -> Table:
    grid = Grid(where, _records(sheet), hints)

    def batches(columns: list[int]) -> Iterator[Batch]:
        for chunk in batched(islice(_records(sheet), grid.first - 1, None), CELLS // grid.width, strict=False):
            yield from grid.batches(chunk, columns)

    return Table(where, grid.names, grid.width, batches, handmade=True)


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    return enumerate(([*map(_text, row)] for row in (sheet.iter_rows() if sheet.start else ())), 1)


def _text(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)

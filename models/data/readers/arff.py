"""Weka's ARFF, as OpenML serves it."""

import re
from collections.abc import Iterator
from itertools import batched, dropwhile, islice, takewhile

import numpy as np
import pyarrow as pa

from paceline.models.data import limits
from paceline.models.data.part import tidy
from paceline.models.data.readers.cells import Batch, Table
from paceline.models.data.readers.files import File
from paceline.models.errors import InputError

START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*+%[^\r\n]*+)*+\s*+@relation\b", re.I)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.I)
_CELL = re.compile(rf"(?:^|,)\s*+({_QUOTED}(?=\s*+(?:,|$))|[^,]*+)")
CELLS = 2**20  # in a batch


def table(file: File) -> Table:
    def lines() -> Iterator[tuple[int, str]]:
        return ((number, text) for number, line in file.lines() if (text := line.strip()) and text[0] != "%")

    def in_header(line: tuple[int, str]) -> bool:
        return not line[1].lower().startswith("@data")

    attributes = [found for _, text in takewhile(in_header, lines()) if (found := _ATTRIBUTE.match(text))]
    limits.check(file.where, len(attributes), limits.MAX_COLUMNS, "columns")

    def cells(number: int, text: str) -> list[str]:
        if text[0] == "{":
            raise InputError(f"{file.where}, row {number}: sparse rows are not read; save it as LIBSVM or dense ARFF")
        if len(row := _CELL.findall(text)) != len(attributes):
            raise InputError(
                f"{file.where}, row {number}: {len(row)} cells, where there are {len(attributes)} attributes"
            )
        return row

    def batches(columns: list[int]) -> Iterator[Batch]:
        data = islice(dropwhile(in_header, lines()), 1, None)
        for chunk in batched(data, CELLS // max(len(attributes), 1), strict=False):
            rows = [cells(*line) for line in chunk]
            arrays = [pa.array([_unquoted(row[column]) for row in rows], pa.string()) for column in columns]
            yield np.array([number for number, _ in chunk]), arrays

    names = tuple(tidy(_unquoted(found[1])) for found in attributes)
    nominal = frozenset(column for column, found in enumerate(attributes) if found[2].startswith("{"))
    return Table(file.where, names, len(names), batches, categorical=nominal)


def _unquoted(text: str) -> str:
    """The format's mark of a missing value becomes an empty cell."""
    text = text.strip()
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text[:1] in ("'", '"') else "" if text == "?" else text

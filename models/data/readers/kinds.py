"""Tells what a table's columns hold, and reads those of categories and of dates."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.models.data.dataset import Column
from paceline.models.data.part import EMPTY
from paceline.models.data.readers import dates
from paceline.models.data.readers.cells import as_numbers, distinct, plain
from paceline.models.errors import InputError

MOSTLY = 0.8  # a column with this share of numbers is one of numbers, and its other cells are faults
FEW = 50  # unless it has only this many values, each five times over on average, such as 0, 1, 2 and 3+
SAMPLE = 100_000  # different cells that are looked at for that share
# With the units and separators that are refused.
NUMERIC = r"^[-+(]?\p{Sc}?\p{Zs}?-?\d[\d.'’\p{Zs}]*(e[-+]?\d+)?(\p{Zs}?[%\p{Sc})]|\p{Zs}[\pL°]{1,3})?$"


def survey(cells: pa.Array, categorical: bool, where: str) -> tuple[Column, np.ndarray | None] | str:
    """Of a column that is not all numbers: its kind and what `read` gives for it, or else why it is left out."""
    spelled, index = distinct(cells)
    text = plain(spelled)
    filled, counts = text.drop_null(), np.bincount(index)[text.is_valid().to_numpy(zero_copy_only=False)]
    if not len(filled):
        return EMPTY
    if not categorical:
        if found := dates.find(text, where):
            return Column("date", date_format=found[0]), found[1][index]
        different, rows = len(pc.unique(filled)), counts.sum()
        some = np.arange(0, len(filled), len(filled) // SAMPLE + 1)
        numeric = pc.match_substring_regex(as_numbers(filled.take(some)), NUMERIC).to_numpy(zero_copy_only=False)
        if counts[some] @ numeric >= MOSTLY * counts[some].sum() and not (different <= FEW and rows >= 5 * different):
            return Column(), None
        if different == rows > 1 or (different > FEW and 2 * different > rows):
            return "it holds identifiers or free text"
    column = Column("category", tuple(sorted(pc.unique(_category(text)).to_pylist())))
    return column, _codes(text, column)[index]


def read(cells: pa.Array, column: Column, where: str, locate: Callable[[int], str]) -> np.ndarray:
    """Each cell's index among the categories or -1, or its days since 1970."""
    spelled, index = distinct(cells)
    text = plain(spelled)
    if column.kind == "category":
        return _codes(text, column)[index]
    days = dates.days(text, column.date_format)
    if (faulty := dates.unread(text, days)).any():
        if found := dates.find(text, where):  # this file has a spelling of its own
            return found[1][index]
        row = int(faulty[index].argmax())
        raise InputError(f"{locate(row)}: {cells[row].as_py()!r:.60} is no date; write it like 2024-03-31")
    return days[index]


def _codes(text: pa.Array, column: Column) -> np.ndarray:
    return pc.index_in(_category(text), pa.array(column.categories, pa.string())).fill_null(-1).to_numpy()


def _category(text: pa.Array) -> pa.Array:
    """Accents and spaces are spelled one way. So are whole numbers, which a data frame with a blank makes reals."""
    text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), r"\s+", " ")
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1").fill_null("")

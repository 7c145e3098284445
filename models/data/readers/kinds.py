"""Tells what a table's columns hold, and reads those of categories and of dates."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from paceline.models.data.dataset import Column
from paceline.models.data.part import EMPTY
from paceline.models.data.readers.cells import all_match, as_numbers, distinct, plain
from paceline.models.errors import InputError

MOSTLY = 0.8  # a column with this share of numbers is one of numbers, and its other cells are faults
FEW = 50  # unless it has only this many values, each five times over on average, such as 0, 1, 2 and 3+
SAMPLE = 100_000  # different cells that are looked at for that share
# With the units and separators that are refused.
NUMERIC = r"^[-+(]?\p{Sc}?\p{Zs}?-?\d[\d.'’\p{Zs}]*(e[-+]?\d+)?(\p{Zs}?[%\p{Sc})]|\p{Zs}[\pL°]{1,3})?$"
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d\d|[a-z]{3,9}\.? \d\d?,? \d{4})"
ISO = "ISO8601"


def survey(cells: pa.Array, categorical: bool, where: str) -> tuple[Column, np.ndarray | None] | str:
    """Of a column that is not all numbers: its kind and what `read` gives for it, or else why it is left out."""
    spelled, index = distinct(cells)
    text = plain(spelled)
    filled, counts = text.drop_null(), np.bincount(index)[text.is_valid().to_numpy(zero_copy_only=False)]
    if not len(filled):
        return EMPTY
    if not categorical:
        if dates := _dates(text, where):
            return Column("date", date_format=dates[0]), dates[1][index]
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
    days = _days(text, column.date_format)
    if (faulty := _unread(text, days)).any():
        if dates := _dates(text, where):  # this file has a spelling of its own
            return dates[1][index]
        row = int(faulty[index].argmax())
        raise InputError(f"{locate(row)}: {cells[row].as_py()!r:.60} is no date; write it like 2024-03-31")
    return days[index]


def _dates(text: pa.Array, where: str) -> tuple[str, np.ndarray] | None:
    """The one format that reads all cells, and their days."""
    filled = text.drop_null()
    if not all_match(filled, DATE):
        return None
    if not _unread(text, days := _days(text, ISO)).any():
        return ISO, days
    with warnings.catch_warnings(action="ignore"):
        guesses = {
            guess_datetime_format(cell.title(), first) for cell in filled[:20].to_pylist() for first in (False, True)
        }
    guesses |= {f"%{a}{mark}%{b}{mark}%y" for a, b in ("dm", "md") for mark in "/-."}
    likely = (guess for guess in sorted(filter(None, guesses)) if not np.isnan(_days(filled[:500], guess)).any())
    readings = {guess: _days(text, guess) for guess in likely}
    fitting = {days.tobytes(): guess for guess, days in readings.items() if not _unread(text, days).any()}
    if len(fitting) > 1:
        raise InputError(
            f"{where}: cannot tell the day from the month in {filled[0].as_py()!r}; write it like 2024-03-31"
        )
    return next(((guess, readings[guess]) for guess in fitting.values()), None)


def _unread(text: pa.Array, days: np.ndarray) -> np.ndarray:
    return np.isnan(days) & text.is_valid().to_numpy(zero_copy_only=False)


def _codes(text: pa.Array, column: Column) -> np.ndarray:
    return pc.index_in(_category(text), pa.array(column.categories, pa.string())).fill_null(-1).to_numpy()


def _category(text: pa.Array) -> pa.Array:
    """A data frame turns whole numbers into reals once one of them is blank."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1").fill_null("")


def _days(text: pa.Array, date_format: str) -> np.ndarray:
    dates = pd.to_datetime(pc.utf8_upper(text).to_pandas(), format=date_format, errors="coerce", utc=True)
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)

"""Tells what a table's columns hold, and reads those of categories and of dates."""

import warnings
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from paceline.models.data.dataset import Column
from paceline.models.data.readers.cells import Table, as_numbers, plain, to_floats
from paceline.models.errors import InputError

MOSTLY = 0.8  # a column with this share of numbers is one of numbers, and its other cells are faults
FEW = 50  # unless it has only this many values, each five times over on average, such as 0, 1, 2 and 3+
NUMERIC = r"^[-+(]?\p{Sc}? ?-?\d[\d.' ]*(e[-+]?\d+)? ?[%\p{Sc})]?$"  # with the units and separators that are refused
DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d\d|[a-z]{3,9}\.? \d\d?,? \d{4})"
ISO = "ISO8601"


def survey(table: Table, columns: list[int], categorical: Collection[int]) -> dict[int, Column | str]:
    """For each column its kind, or why it is left out."""
    chunks: dict[int, list[pa.Array]] = {column: [] for column in columns}
    for _, arrays in table.batches(columns):
        for column, cells in zip(columns, arrays, strict=True):
            chunks[column].append(cells)
    names = {column: repr(table.names[column]) if table.names else column + 1 for column in columns}
    return {
        c: _kind(pa.concat_arrays(chunks.pop(c)), c in categorical, f"{table.where}, column {names[c]}")
        for c in columns
    }


def _kind(cells: pa.Array, categorical: bool, where: str) -> Column | str:
    values = None if categorical or pa.types.is_temporal(cells.type) else to_floats(cells)
    if values is not None and not np.isnan(values).all():
        return Column()
    counted = pc.value_counts(cells.cast(pa.string()))
    text = plain(counted.field("values"))
    filled, counts = text.drop_null(), counted.field("counts").filter(text.is_valid()).to_numpy()
    if not len(filled):
        return "it is empty"
    distinct, rows = len(pc.unique(filled)), counts.sum()
    if not categorical:
        numbers = as_numbers(filled)
        if to_floats(numbers) is not None:
            return Column()
        if date_format := _date_format(filled, where):
            return Column("date", date_format=date_format)
        numeric = counts @ pc.match_substring_regex(numbers, NUMERIC).to_numpy(zero_copy_only=False)
        if numeric >= MOSTLY * rows and not (distinct <= FEW and rows >= 5 * distinct):
            return Column()
        if distinct == rows > 1 or (distinct > FEW and 2 * distinct > rows):
            return "it holds identifiers or free text"
    return Column("category", tuple(sorted(pc.unique(_category(text)).to_pylist())))


def _date_format(text: pa.Array, where: str) -> str | None:
    if not pc.all(pc.match_substring_regex(text, DATE)).as_py():
        return None
    if not np.isnan(_days(text, ISO)).any():
        return ISO
    with warnings.catch_warnings(action="ignore"):
        guesses = {
            guess_datetime_format(cell.title(), first) for cell in text[:20].to_pylist() for first in (False, True)
        }
    guesses |= {f"%{a}{mark}%{b}{mark}%y" for a, b in ("dm", "md") for mark in "/-."}
    readings = {guess: _days(text, guess) for guess in sorted(filter(None, guesses))}
    fitting = {days.tobytes(): guess for guess, days in readings.items() if not np.isnan(days).any()}
    if len(fitting) > 1:
        raise InputError(
            f"{where}: cannot tell the day from the month in {text[0].as_py()!r}; write it like 2024-03-31"
        )
    return next(iter(fitting.values()), None)


def read(cells: pa.Array, column: Column, locate: Callable[[int], str]) -> np.ndarray:
    """Each cell's index among the categories or -1, or its days since 1970."""
    encoded = cells.cast(pa.string()).dictionary_encode(null_encoding="encode")
    text, index = plain(encoded.dictionary), encoded.indices.to_numpy()
    if column.kind == "category":
        return pc.index_in(_category(text), pa.array(column.categories, pa.string())).fill_null(-1).to_numpy()[index]
    days = _days(text, column.date_format)
    days = np.where(np.isnan(days), _days(text, ISO), days)  # as a data frame's or Parquet's own dates are spelled
    if (faulty := (np.isnan(days) & text.is_valid().to_numpy(zero_copy_only=False))[index]).any():
        row = int(faulty.argmax())
        raise InputError(f"{locate(row)}: {cells[row].as_py()!r:.60} is no date; write it like 2024-03-31")
    return days[index]


def _category(text: pa.Array) -> pa.Array:
    """A data frame turns whole numbers into reals once one of them is blank."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1").fill_null("")


def _days(text: pa.Array, date_format: str) -> np.ndarray:
    dates = pd.to_datetime(pc.utf8_upper(text).to_pandas(), format=date_format, errors="coerce", utc=True)
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)

"""From a table's columns to a network's inputs.

A reader gives one number for each cell: the value, the days since 1970, or the category's index (-1 if it is unknown).
A blank is NaN, and stays so until `Scaling` replaces it by the mean of a member's own training rows. `Scaling` also
silences any input that never varies there, such as a category that only another fold has.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Column

MAX_CATEGORIES = 100  # of one column. Rarer ones count as unknown
PERIODS = (365.2425, 7, 1)  # in days


def fit(columns: Sequence[Column], training: np.ndarray) -> tuple[Column, ...]:
    """The columns with only the commonest categories of these rows, and with whether they have blanks there."""

    def fitted(column: Column, values: np.ndarray) -> Column:
        if column.kind != "category":
            return replace(column, blanks=bool(np.isnan(values).any()))
        counts = np.bincount(values.astype(np.int64), minlength=len(column.categories))
        common = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
        return replace(column, categories=tuple(column.categories[index] for index in common if counts[index]))

    return tuple(map(fitted, columns, training.T, strict=True))


def width(columns: Sequence[Column]) -> int:
    sizes = {"number": 1, "category": 0, "date": 1 + 2 * len(PERIODS)}
    return sum(sizes[column.kind] + len(column.categories) + column.blanks for column in columns)


def names(columns: Sequence[Column], titles: Sequence[str]) -> Iterator[str]:
    """What each input is, in words."""
    for column, title in zip(columns, titles, strict=True):
        if column.kind == "category":
            yield from (f"{title} is {category or 'blank'}" for category in column.categories)
            continue
        yield f"{title} in days since 1970" if column.kind == "date" else title
        for period in PERIODS if column.kind == "date" else ():
            yield from (f"{wave}(2π × {title} / {period} days)" for wave in ("sin", "cos"))
        if column.blanks:
            yield f"{title} is blank"


def encode(x: np.ndarray, read_as: Sequence[Column], columns: Sequence[Column], where: str) -> np.ndarray:
    """[rows, width] of rows that were read with the categories of `read_as`."""
    limits.check_size(where, len(x), width(columns))
    out = np.empty((len(x), width(columns)), np.float32)
    codes = [{name: code for code, name in enumerate(column.categories)} for column in read_as]
    for start in range(0, len(x), step := max(2**19 // out.shape[1], 1024)):
        by_column = zip(np.ascontiguousarray(x[start : start + step].T), codes, columns, strict=True)
        out[start : start + step] = np.array([part for own in by_column for part in _inputs(*own)], np.float32).T
    return out


def _inputs(values: np.ndarray, codes: dict[str, int], column: Column) -> Iterator[np.ndarray]:
    if column.kind == "category":
        yield from (values == codes[name] for name in column.categories)
        return
    yield values
    for period in PERIODS if column.kind == "date" else ():
        angle = 2 * np.pi * (values.astype(np.float64) % period / period)
        yield from (np.sin(angle), np.cos(angle))
    if column.blanks:
        yield np.isnan(values)

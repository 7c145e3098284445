"""Finds the one format that reads a column of dates. The text is trimmed and in lower case, and a blank is null."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from paceline.models.errors import InputError

ISO = "ISO8601"
ISO_START = re.compile(r"\d{4}[-/]\d\d($|[-/])|\d{8}t")
LONGEST = 64  # characters of a date
MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
WEEKDAYS = "monday|tuesday|wednesday|thursday|friday|saturday|sunday"
NAMES = {
    name[:size]: code
    for names, codes in ((MONTHS, ("%B", "%b")), (WEEKDAYS, ("%A", "%a")))
    for size, code in zip((None, 3), codes, strict=True)
    for name in names.split("|")
} | {"am": "%p", "pm": "%p"}
LITERALS = ("t", "z", "utc", "gmt")
TIME = r"\d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?(?P<offset> ?[+-]\d\d:?\d\d\b)?)?"
PART = re.compile(rf"(?P<time>{TIME})|\d+|(?P<word>[a-z]+)|[-/., ]+|(?P<other>.)", re.ASCII | re.DOTALL)
# The orders in which people write a date. A year of two digits never comes first, and a lone month needs all four.
ORDERS = [tuple(order.split()) for order in ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m %d", "%m %Y")]
SHAPES = {"%d": r"\d\d?", "%m": r"\d\d?|%[bB]", "%y": r"\d\d", "%Y": r"\d{4}"}


def find(text: pa.Array, where: str) -> tuple[str, np.ndarray] | None:
    """The format that reads all cells, and their days."""
    filled = text.drop_null()
    cells = [cell for cell in filled[:20].to_pylist() if len(cell) <= LONGEST]
    if cells and ISO_START.match(cells[0]) and not unread(text, iso := days(text, ISO)).any():
        return ISO, iso
    guesses = {guess for cell in cells for guess in _formats(cell)}
    likely = (guess for guess in sorted(guesses) if not np.isnan(days(filled[:500], guess)).any())
    readings = {guess: days(text, guess) for guess in likely}
    fitting = {found.tobytes(): guess for guess, found in readings.items() if not unread(text, found).any()}
    if len(fitting) > 1:
        raise InputError(
            f"{where}: cannot tell the day from the month in {filled[0].as_py()!r}; write it like 2024-03-31"
        )
    return next(((guess, readings[guess]) for guess in fitting.values()), None)


def days(text: pa.Array, date_format: str) -> np.ndarray:
    """Since 1970. NaN where that format does not read a cell."""
    dates = pd.to_datetime(pc.utf8_upper(text).to_pandas(), format=date_format, errors="coerce", utc=True)
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)


def unread(text: pa.Array, found: np.ndarray) -> np.ndarray:
    return np.isnan(found) & text.is_valid().to_numpy(zero_copy_only=False)


def _formats(cell: str) -> Iterator[str]:
    """Those that the cell may be written in. pandas's own guess knows neither short years nor AM and PM."""
    parts = []
    for part in PART.finditer(cell):
        if part["other"] or (part["word"] and part["word"] not in (*NAMES, *LITERALS)):
            return
        if part["time"]:
            hours = "%I" if re.search("[ap]m", cell) else "%H"
            parts.append(f"{hours}:%M{':%S' * bool(part['seconds'])}{'.%f' * bool(part['fraction'])}")
            parts += [" " * part["offset"].startswith(" ") + "%z"] if part["offset"] else []
        else:
            parts.append(NAMES.get(part[0], part[0]))
    if len(codes := re.findall("%.", "".join(parts))) != len(set(codes)):  # such as a span of two times
        return
    places = [place for place, part in enumerate(parts) if part.isdigit() or part in ("%b", "%B")]
    for order in (order for order in ORDERS if len(order) == len(places)):
        wanted = dict(zip(places, order, strict=True))
        if all(re.fullmatch(SHAPES[code], parts[place]) for place, code in wanted.items()):
            yield "".join(wanted[place] if part.isdigit() else part for place, part in enumerate(parts))

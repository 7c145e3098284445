"""Users' text in a CSV."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, cells) for cells in rows)
    return text.getvalue().encode(errors="replace")

"""Finds the columns that number the rows. In a file that is sorted by its label, they would give the label away."""

import numpy as np

FEW_ROWS = 10  # among fewer, a feature may count up by chance
EXACT = 2**24  # float32 holds whole numbers up to here


def row_counters(x: np.ndarray) -> list[int]:
    """Of [rows, columns]: whole numbers that never repeat, and either fill their range or run steadily one way."""
    if len(x) < FEW_ROWS:
        return []
    head = np.sort(x[:FEW_ROWS], axis=0).astype(np.float64)
    likely = (head == head.round()).all(0) & ((np.diff(head, axis=0) > 0).all(0) | (head[0] > EXACT))
    return [int(column) for column in np.flatnonzero(likely) if _counts(x[:, column].astype(np.float64))]


def _counts(values: np.ndarray) -> bool:
    steps, span, rows = np.diff(values), np.ptp(values) + 1, len(values)
    if (values != values.round()).any() or span < rows / 2:
        return False
    ordered = (steps >= 0).all() or (steps <= 0).all()
    if values.min() > EXACT:  # neighbours have been rounded to one value
        return bool(span <= (10 if ordered else 2) * rows)
    if len(np.unique(values)) < rows:
        return False
    # Rows may have been deleted since they were numbered, or shuffled.
    return bool((ordered and (span <= 10 * rows or np.ptp(steps) == 0)) or (span <= 2 * rows and rows >= 3 * FEW_ROWS))

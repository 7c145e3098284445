"""Seeded, stratified splits."""

import hashlib

import numpy as np


def hold_out(strata: np.ndarray, share: float, leave: int = 1) -> np.ndarray:
    """A mask of that share of the rows, which takes at least one row of each stratum and leaves `leave`."""
    sizes = np.bincount(strata)
    # Rounding the running total, not each stratum, keeps the whole within one row of its share.
    counts = np.diff(np.round(np.cumsum(sizes) * share), prepend=0).clip(1, sizes - leave)
    order = np.random.RandomState(0).permutation(len(strata))  # the one stream that NumPy promises never to change
    order = order[np.argsort(strata[order], kind="stable")]
    rank = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = np.zeros(len(strata), bool)
    held[order] = rank < np.repeat(counts, sizes)
    return held


def content_order(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A shuffle that depends on what the rows hold, and not on their order in a file or on their files' names."""
    keys = (hashlib.sha256(row.data).digest()[:8] for row in x.reshape(len(x), -1))
    return np.lexsort((*y.reshape(len(y), -1).T, np.fromiter(keys, "S8", len(x)).view("<u8")))


def strata(y: np.ndarray) -> np.ndarray:
    """Classes, or for regression up to ten equal bands of the first target."""
    if y.ndim == 1:
        return y
    rank = np.argsort(np.argsort(y[:, 0], kind="stable"))
    return rank * min(10, max(1, len(y) // 10)) // len(y)

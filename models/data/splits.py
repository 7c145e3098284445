"""Seeded, stratified splits."""

import numpy as np


def hold_out(strata: np.ndarray, share: float) -> np.ndarray:
    """A mask of that share of the rows, with at least one row of each stratum on either side."""
    sizes = np.bincount(strata)
    # Rounding the running total, not each stratum, keeps the whole within one row of its share.
    counts = np.diff(np.round(np.cumsum(sizes) * share), prepend=0).clip(1, sizes - 1)
    order = np.random.RandomState(0).permutation(len(strata))  # the one stream that NumPy promises never to change
    order = order[np.argsort(strata[order], kind="stable")]
    rank = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = np.zeros(len(strata), bool)
    held[order] = rank < np.repeat(counts, sizes)
    return held

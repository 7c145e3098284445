"""Seeded, stratified splits and folds. Rows with equal inputs stay together, or a model could pass by memorising.

scikit-learn's stratified and grouped splitters do not serve here. The folds of a cohort must be equal in size, and
stored studies must find their very rows again under any later release of a library.
"""

import hashlib
import heapq

import numpy as np


def hold_out(strata: np.ndarray, share: float, leave: int = 1, groups: np.ndarray | None = None) -> np.ndarray:
    """A mask of that share of the rows, which takes at least one row of each stratum and leaves `leave`.

    With `groups` it takes and leaves whole groups, so the share is only approached.
    """
    if groups is not None:
        return _hold_out_groups(strata, share, leave, groups)
    sizes = np.bincount(strata)
    # Rounding the running total, not each stratum, keeps the whole within one row of its share.
    counts = np.diff(np.round(np.cumsum(sizes) * share), prepend=0).clip(1, sizes - leave)
    order = _shuffled(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    rank = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    held = np.zeros(len(strata), bool)
    held[order] = rank < np.repeat(counts, sizes)
    return held


def _hold_out_groups(strata: np.ndarray, share: float, leave: int, groups: np.ndarray) -> np.ndarray:
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # A group whose rows disagree counts towards the rarest of its strata, which needs it most.
    by_rarity = np.lexsort((strata, np.bincount(strata)[strata]))
    kinds = strata[by_rarity][np.unique(group_of[by_rarity], return_index=True)[1]]
    shuffled = _shuffled(len(sizes))
    order = shuffled[np.argsort(kinds[shuffled], kind="stable")]
    held, spare, rows = np.zeros(len(sizes), bool), np.zeros(len(sizes), bool), np.bincount(strata)

    def enough(candidates: np.ndarray, wanted: float) -> int:
        return int(np.searchsorted(np.cumsum(sizes[candidates]) - sizes[candidates] / 2, wanted))

    for own in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        wanted, least = share * rows[kinds[own[0]]], int(sizes[own].min())
        small = sizes[own] <= max(share * len(strata) / 2, least)  # a large one would be most of the split
        free = own[small][: max(len(own) - leave, 0)]
        fitting = free[sizes[free] <= max(wanted, least)]
        held[fitting[: max(enough(fitting, wanted), 1)]] = spare[free] = True
    # Where many groups hold several strata, the common strata have too few of their own.
    rest = shuffled[(spare & ~held)[shuffled]]
    held[rest[: enough(rest, share * len(strata) - sizes[held].sum())]] = True
    return held[group_of]


def fold(y: np.ndarray, folds: int, number: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows that this fold trains on, and those that it is scored on. All folds have the same two sizes."""
    first, dealt = y.reshape(len(y), -1)[:, 0], np.full(len(y), -1)
    order = np.random.default_rng(0).permutation(len(y))
    if groups is None:  # dealing rows out in order of their label stratifies them. The few left over always train
        order = order[: len(y) - len(y) % folds]
        dealt[order[np.argsort(first[order], kind="stable")]] = np.arange(len(order)) % folds
        return np.flatnonzero(dealt != number), np.flatnonzero(dealt == number)
    _, starts, group_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    places, loads = np.full(len(sizes), -1), [(0, place) for place in range(folds)]
    largest = max(len(y) / folds / 2, sizes.min())  # a group that would be most of its fold always trains
    for group in np.lexsort((order[starts], first[starts], -sizes)).tolist():
        if sizes[group] <= largest:
            load, places[group] = loads[0]
            heapq.heapreplace(loads, (load + int(sizes[group]), int(places[group])))
    dealt, least, most = places[group_of][order], min(loads)[0], max(loads)[0]
    return np.sort(order[dealt != number][: len(y) - most]), np.sort(order[dealt == number][:least])


def latest(times: np.ndarray, share: float) -> np.ndarray:
    """A mask of about that share of the rows, all later than the others. It is empty if all have one time."""
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) < 2:
        return np.zeros(len(times), bool)
    later = len(times) - np.cumsum(counts)[:-1]
    return times > moments[np.abs(later - share * len(times)).argmin()]


def fold_in_time(times: np.ndarray, folds: int, number: int) -> tuple[np.ndarray, np.ndarray]:
    """As `fold`. The folds share out the latest third of the rows, and each trains on the rows just before its own.

    If the rows have too few different times for that, the folds are empty.
    """
    from sklearn.model_selection import TimeSeriesSplit

    order, size = np.argsort(times, kind="stable"), len(times) // 3 // folds
    scored = [rows for _, rows in TimeSeriesSplit(folds, test_size=size).split(order)] if size > 1 else []
    ends = np.searchsorted(times[order], [times[order[rows[0]]] for rows in scored])  # equal times are not earlier
    if not scored or ends[0] < 2:
        return order[:0], order[:0]
    return order[ends[number] - ends[0] : ends[number]], order[scored[number]]


def content_keys(x: np.ndarray) -> np.ndarray:
    """A number for each row, which is equal for equal rows of one type."""
    keys = (hashlib.sha256(row.data).digest()[:8] for row in x.reshape(len(x), -1))
    return np.fromiter(keys, "S8", len(x)).view("<u8")


def content_order(keys: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A shuffle that depends on what the rows hold, and not on their order in a file or on their files' names."""
    return np.lexsort((*y.reshape(len(y), -1).T, keys))


def together(keys: np.ndarray, names: np.ndarray | None) -> np.ndarray | None:
    """Equal for rows that must not be parted, since they are linked by equal inputs or by their group's name."""
    if names is None:
        return repeats(keys)
    from scipy.sparse import coo_array, csgraph

    numbers: dict[str, int] = {}
    groups = np.array([numbers.setdefault(name, len(numbers)) for name in names.tolist()])
    inputs = np.unique(keys, return_inverse=True)[1]
    size = inputs.max() + 1 + len(numbers)
    links = coo_array((np.ones(len(keys), bool), (inputs, size - 1 - groups)), (size, size))
    return csgraph.connected_components(links, directed=False)[1][inputs]


def repeats(keys: np.ndarray) -> np.ndarray | None:
    """The keys as groups, if any of them repeats."""
    return None if np.diff(np.sort(keys)).all() else keys


def strata(y: np.ndarray) -> np.ndarray:
    """Classes, or else up to ten equal bands of the first target."""
    if y.ndim == 1:
        return y
    rank = np.argsort(np.argsort(y[:, 0], kind="stable"))
    return rank * min(10, max(1, len(y) // 10)) // len(y)


def _shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # the one stream that NumPy promises never to change

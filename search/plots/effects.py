"""How much of the trials' ranking each parameter explains, and how surely.

The ranks are fitted as a sum of one smooth curve for each parameter, any of which may be absent (a spike-and-slab
prior), by Gibbs sampling. A sampler crowds every parameter around its best trials, so one that does nothing looks
related to the score when it is taken alone. Fitted together, it has nothing left to explain.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

WAVES = 8  # cosines that make up a curve
SCALES = np.array([0, 0.03, 0.1, 0.3, 1])  # the variances that a curve may have. The ranks have 1
ODDS = np.log([16, 1, 1, 1, 1])  # of each, before any trial is seen
NOISE = 0.02  # the least variance that is put down to seeds and to what the curves cannot express
SWEEPS, WARM_UP = 400, 80


def ranks(values: Sequence[Any]) -> np.ndarray:
    """Between 0 and 1. Equal values share theirs."""
    places = {value: place for place, value in enumerate(sorted(set(values)))}
    codes = np.array([places[value] for value in values], int)
    counts = np.bincount(codes)
    return (counts.cumsum() - counts / 2)[codes] / len(values)


def reordered(places: np.ndarray, contests: Iterable[Mapping[int, float]]) -> np.ndarray:
    """After each contest, its entrants share out the places that they held by their scores in it, the lowest first."""
    places = places.copy()
    for scores in contests:
        entrants = list(scores)
        _, codes, counts = np.unique(list(scores.values()), return_inverse=True, return_counts=True)
        places[entrants] = (np.add.reduceat(np.sort(places[entrants]), counts.cumsum() - counts) / counts)[codes]
    return places


def shares(columns: Sequence[Sequence[Any]], standings: Sequence[Any]) -> np.ndarray:
    """[parameters, 3]: the 5%, 50% and 95% points of each one's share of the variance.

    A column holds a parameter's value in each trial, or None where it has none. `standings` sort the trials.
    """
    residual, random = ranks(standings) - 0.5, np.random.default_rng(0)
    if not residual.std():
        return np.zeros((len(columns), 3))
    count, residual, noise = len(residual), residual / residual.std(), 1.0
    bases = [np.linalg.svd(_basis(column), full_matrices=False)[:2] for column in columns]
    priors = [SCALES[:, None] * sizes**2 for _, sizes in bases]  # [scales, directions]
    weights = [np.zeros(len(sizes)) for _, sizes in bases]
    drawn = np.zeros((SWEEPS, len(columns)))
    for sweep in range(SWEEPS):
        luck = ODDS + random.gumbel(size=(len(columns), len(SCALES)))  # the largest of these is a draw by weight
        for index, (directions, _) in enumerate(bases):
            seen, variances = residual @ directions + weights[index], priors[index] + noise
            scale = (luck[index] - (np.log(variances) + seen**2 / variances).sum(1) / 2).argmax()
            trust = priors[index][scale] / variances[scale]
            new = trust * seen + np.sqrt(trust * noise) * random.standard_normal(len(seen))
            residual += directions @ (weights[index] - new)
            weights[index], drawn[sweep, index] = new, new @ new
        unexplained = residual @ residual
        drawn[sweep] /= drawn[sweep].sum() + unexplained
        noise = max(unexplained / random.chisquare(count - 1), NOISE)
    return np.quantile(drawn[WARM_UP:], [0.05, 0.5, 0.95], axis=0).T


def _basis(column: Sequence[Any]) -> np.ndarray:
    """[trials, functions], centred, with a variance of 1 in all. Numbers count only by their order."""
    known = [value for value in column if value is not None]
    if all(isinstance(value, int | float) for value in known) and len(set(known)) > 2:
        waves, basis = np.arange(1, WAVES + 1), np.zeros((len(column), WAVES))
        basis[[value is not None for value in column]] = np.cos(np.pi * np.outer(ranks(known), waves)) / waves
    else:
        choices = list(dict.fromkeys(column))
        basis = np.array([[value == choice for choice in choices] for value in column], float)
    basis -= basis.mean(0)
    return basis / (np.sqrt((basis**2).sum(1).mean()) or 1)

"""The default sampler: Optuna's TPE proposes candidates, and a regression on all trials picks one of them.

TPE itself asks only whether a trial is among the best tenth, which near an optimum is mostly its seed's luck. A
Gaussian process on the trials' ranks averages that luck out. Its kernel is fixed, so a draw takes milliseconds.
The constants come from the benchmark in docs/search-quality.md.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

GOOD_SHARE = 0.1  # of the trials, around which TPE draws
DRAWS, MIXTURES = 64, 128  # candidates: TPE's own, which are slow to draw, and mixtures of their coordinates
CROWD = 44  # running trials: more than one GPU holds, and fewer than `history` shows
LENGTH = 0.3  # the share of a parameter's range over which its effect changes
SEPARATE, JOINT, NOISE = 3.0, 0.3, 0.4  # variances: of the parameters' own effects, of their interplay, and of luck

Space = dict[str, BaseDistribution]


class GuidedTPESampler(TPESampler):
    """Leaves to TPE alone several objectives, parameters that only some trials have, and three more cases.

    A list of choices often moves the best values of other parameters, which TPE follows better than the regression.
    Under pruning, the regression would home in on whatever leads early. And a cluster, which runs a CROWD of trials at
    once, needs draws at TPE's pace, which is twice this one's.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed=seed, constant_liar=True)
        self._libraries = ThreadpoolController()

    def _sample_relative(self, study: Study, trial: FrozenTrial, search_space: Space) -> dict[str, Any]:
        space, random = search_space, self._rng.rng
        others = [other for other in study._get_trials(deepcopy=False) if space.keys() <= other.params.keys()]
        ended = [other for other in others if other.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        running = [other for other in others if other.state == TrialState.RUNNING]
        numeric = space and not any(isinstance(domain, CategoricalDistribution) for domain in space.values())
        whole = len(study.directions) == 1 and not any(other.intermediate_values for other in ended)
        if not (numeric and whole) or len(ended) < self._n_startup_trials or len(running) >= CROWD:
            return super()._sample_relative(study, trial, space)

        scores = _scores(ended, -1 if study.direction == StudyDirection.MAXIMIZE else 1)
        good = [ended[index] for index in scores.argsort(kind="stable")[: math.ceil(GOOD_SHARE * len(ended))]]
        draws = self._build_parzen_estimator(study, space, good, handle_below=True).sample(random, DRAWS)
        candidates = {name: np.r_[values, random.choice(values, MIXTURES)] for name, values in draws.items()}
        tried = {name: [other.params[name] for other in ended + running] for name in space}
        with self._libraries.limit(limits=1, user_api="blas"):  # its threads would only wait for the workers' cores
            best = _hopes(_points(space, tried), scores, _points(space, candidates)).argmin()
        return {name: domain.to_external_repr(candidates[name][best].item()) for name, domain in space.items()}


def _standing(trial: FrozenTrial, sign: int) -> tuple[float, float]:
    """Sorts by how far constraints are broken, then by score. A trial that diverged has none."""
    excess = sum(max(value, 0) for value in trial.constraints.values())
    return excess, sign * trial.values[0] if trial.state == TrialState.COMPLETE else math.inf


def _scores(trials: list[FrozenTrial], sign: int) -> np.ndarray:
    """Their ranks as quantiles of a normal distribution, the best lowest. Equal trials share one."""
    standings = [_standing(trial, sign) for trial in trials]
    _, groups, sizes = np.unique(standings, axis=0, return_inverse=True, return_counts=True)
    middles = (sizes.cumsum() - (sizes - 1) / 2) / (len(trials) + 1)
    return np.array([*map(NormalDist().inv_cdf, middles)])[groups.ravel()]


def _points(space: dict[str, Any], values: dict[str, Any]) -> np.ndarray:
    """[parameters, points], in units of LENGTH."""
    rows = []
    for name, domain in space.items():
        row = (np.log if domain.log else np.asarray)(np.r_[domain.low, domain.high, values[name]])
        rows.append((row[2:] - row[0]) / (LENGTH * (row[1] - row[0])))
    return np.array(rows, np.float32)


def _hopes(tried: np.ndarray, scores: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Each new point's expected score less its sd. Tried points past the `scores` are running: they lower the sd."""
    # The leading block of this factor is that of the scored points alone.
    whiten = np.linalg.inv(np.linalg.cholesky(_covariance(tried, tried) + NOISE * np.eye(tried.shape[1])))
    weights, scored = _covariance(new, tried) @ whiten.T, len(scores)
    expected = weights[:, :scored] @ (whiten[:scored, :scored] @ scores)
    return expected - np.sqrt(SEPARATE + JOINT - np.square(weights).sum(1))


def _covariance(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    likeness = np.exp(-0.5 * np.square(rows[:, :, None] - columns[:, None]))
    return SEPARATE * likeness.mean(0) + JOINT * likeness.prod(0)

"""The default sampler and pruner. Both act on one `Forecast` of the trials' final scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from paceline.search.sampling.forecast import Beliefs, Evidence, Forecast
from paceline.search.sampling.untried import Point, Untried
from paceline.search.spec import domains
from paceline.search.spec.space import Space

FIRST_TRIALS = 10  # are spread over the space, before there is anything to learn from
CANDIDATES = 64  # drawn near the best trials, and half as many anywhere
REACH, JUMPS = 0.15, 0.2  # the sd of a step from a good trial, and the share of values that are drawn anew instead
HOPE = 0.7  # a candidate is taken to be this many sd better than expected
GOOD = 0.1  # the share of trials near which candidates are drawn
# At a rung, a trial goes on if its forecast is among this share of all: KEPT * (share of training done) ** -STEEPNESS.
KEPT, STEEPNESS = 0.135, 0.72
DOUBT = 0.5  # there, a trial is taken to be this many sd better than expected
REFIT = 1.25  # the beliefs are fitted again when the evidence has grown by this factor
SCORES = 4  # of one trial, at most. A user's pruner has every epoch's
ABSENT = -1.0  # the place of a parameter that does not apply


class Guide:
    """Turns a study's trials into a forecast."""

    def __init__(self, space: Space, untried: Untried) -> None:
        self.space, self.untried = space, untried
        self.choices = np.array([isinstance(d, CategoricalDistribution) for d in space.distributions.values()], bool)
        self.threads = ThreadpoolController()
        self._sign = space.spec.sign(space.spec.objective[0])
        self._places: dict[int, list[float]] = {}  # of the trials in the last forecast, by number
        self._beliefs: Beliefs | None = None
        self._fitted_at = 0  # the newest trial then

    def place(self, point: Point) -> list[float]:
        return [
            domains.share_of(d, point[name]) if name in point else ABSENT
            for name, d in self.space.distributions.items()
        ]

    def forecast(self, trials: Sequence[FrozenTrial]) -> Forecast | None:
        """Its rows are those of the trials that have a score, in order. None if there are fewer than two."""
        scored = [(trial, scores) for trial in trials if (scores := self._scores(trial))]
        if len(scored) < 2 or not len(self.choices):
            return None
        rows = np.array([(row, *score) for row, (_, scores) in enumerate(scored) for score in scores])
        ranks = _ranks(rows, np.array([trial.state.is_finished() for trial, _ in scored]))
        self._places = {t.number: self._places.get(t.number) or self.place(t.params) for t, _ in scored}
        points = np.array([*self._places.values()])
        evidence = Evidence(points, self.choices, rows[:, 0].astype(int), rows[:, 1], ranks)
        newest = max(trial.number for trial, _ in scored)
        if self._beliefs and newest < min(REFIT * self._fitted_at, self._fitted_at + 200):
            return Forecast(evidence, self._beliefs)
        forecast = Forecast.fitted(evidence)
        self._beliefs, self._fitted_at = forecast.beliefs, newest
        return forecast

    def _scores(self, trial: FrozenTrial) -> list[tuple[float, float, float]]:
        """The share of training done, how far the constraints are broken, and the score. Lower is better."""
        if trial.state == TrialState.FAIL or not trial.params or self.untried.ruled_out(trial.params):
            return []
        excess, epochs = sum(max(value, 0) for value in trial.constraints.values()), self.space.epochs_of(trial.params)
        values = {min(epoch / epochs, 0.99): value for epoch, value in sorted(trial.intermediate_values.items())}
        if trial.state == TrialState.COMPLETE:
            values[1.0] = trial.values[0]
        elif trial.state == TrialState.PRUNED and not values:  # it diverged, was too large, or could not be built
            values[1.0] = math.nan
        spaced = [*{_stage(done): done for done in values}.values()][-SCORES:]
        return [(done, excess, self._sign * v if math.isfinite(v := values[done]) else math.inf) for done in spaced]


def _stage(done: float) -> int:
    """Equal for scores that can be compared. Only final scores have stage 1."""
    return 1 if done == 1 else round(2 * math.log2(done))


def _ranks(rows: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Of each score at its stage. `rows` holds a trial's index and one of its `_scores`.

    Trials that were pruned before a stage count as worse than those that reached it, unless those came to grief.
    """
    ranks, stages = np.zeros(len(rows)), np.array([*map(_stage, rows[:, 1].tolist())])
    for stage in np.unique(stages):
        own = rows[stages == stage]
        pruned = ended.sum() - ended[own[:, 0].astype(int)].sum()
        _, group, sizes = np.unique(own[:, 2:], axis=0, return_inverse=True, return_counts=True)
        places = (sizes.cumsum() - (sizes - 1) / 2)[group.ravel()]  # equal scores share one
        ranks[stages == stage] = (places + pruned * ((own[:, 2] > 0) | np.isinf(own[:, 3]))) / (len(own) + pruned + 1)
    return ranks


class GuidedSampler(BaseSampler):
    """Of candidates around the best trials, takes the one that could be best. It keeps away from those that run."""

    def __init__(self, guide: Guide, seed: int) -> None:
        self._guide, self._random = guide, np.random.default_rng(seed)
        self._spread: list[np.ndarray] = []

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._guide.space.distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict) -> dict[str, Any]:
        guide, others = self._guide, study.get_trials(deepcopy=False)
        with guide.threads.limit(limits=1, user_api="blas"):  # more would only wait for the workers' cores
            forecast = guide.forecast(others) if trial.number >= FIRST_TRIALS else None
            if not forecast:
                return self._point(self._spread_out())
            points = [point for row in self._candidates(forecast) if (point := self._point(row)) in guide.untried]
            if not points:
                return {}
            places = np.array([guide.place(point) for point in points])
            mean, sd = forecast.of_settings(places)
        unscored = [
            guide.place(t.params)
            for t in others
            if t.state == TrialState.RUNNING and t.params and not t.intermediate_values
        ]
        if unscored:
            nearness = np.exp(-np.square((places[:, None] - np.array(unscored)) / (2 * REACH)).mean(2))
            sd = sd / np.sqrt(1 + nearness.sum(1))
        return points[(mean - HOPE * sd).argmin()]

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return domains.value_at(param_distribution, self._random.random())

    def _spread_out(self) -> np.ndarray:
        """The next row of a Latin hypercube."""
        if not self._spread:
            strata = np.tile(np.arange(FIRST_TRIALS)[:, None], len(self._guide.choices))
            self._spread = [*(self._random.permuted(strata, axis=0) + self._random.random(strata.shape)) / FIRST_TRIALS]
        return self._spread.pop()

    def _candidates(self, forecast: Forecast) -> np.ndarray:
        random, tried, shape = self._random, forecast.evidence.points, (CANDIDATES, len(self._guide.choices))
        good = tried[forecast.of_trials()[0].argsort()[: max(3, round(GOOD * len(tried)))]]
        starts = good[random.integers(len(good), size=CANDIDATES)]
        near = starts + random.normal(0, REACH, shape) * ~self._guide.choices
        anew = (random.random(shape) < JUMPS) | (starts == ABSENT)
        near = np.where(anew, random.random(shape), 1 - np.abs(1 - np.abs(near)))  # a step past an end bounces back
        return np.r_[near.clip(0, 1), random.random((CANDIDATES // 2, shape[1]))]

    def _point(self, row: np.ndarray) -> dict[str, Any]:
        space = self._guide.space
        shares = dict(zip(space.distributions, row.tolist(), strict=True))
        return space.point(lambda name: domains.value_at(space.distributions[name], shares[name]))


class ForecastPruner(BasePruner):
    """Prunes a trial that is unlikely to end among the best: few at an early rung, and more at each later one."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        guide, others = self._guide, [t for t in study.get_trials(deepcopy=False) if t.number != trial.number]
        with guide.threads.limit(limits=1, user_api="blas"):
            if not (forecast := guide.forecast([*others, trial])):
                return False
            mean, sd = forecast.of_trials()
        hopes, done = mean - DOUBT * sd, (trial.last_step or 1) / guide.space.epochs_of(trial.params)
        return bool((hopes < hopes[-1]).sum() >= max(KEPT * done**-STEEPNESS * len(hopes), 1))

"""The default sampler and pruner. Both act on one `Forecast` of the trials' final scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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

AUTO_RUNGS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # shares of a trial's epochs
FIRST_TRIALS = 10  # are spread over the space, before there is anything to learn from
CANDIDATES = 64  # drawn near the best trials, and half as many anywhere
REACH, JUMPS = 0.15, 0.2  # the sd of a step from a good trial, and the share of values that are drawn anew instead
SAMPLING_OPTIMISM = 0.7  # a candidate is taken to be this many sd better than expected
GOOD = 0.1  # the share of trials near which candidates are drawn
# A rung keeps the share KEPT of all trials, times a factor for each later stage: 1 + WIDENING * (1 - agreement).
KEPT, WIDENING = 0.12, 2.0
PRESUMED, PRESUMED_TRIALS = 0.6, 6  # the agreement between two stages before any trial has shown it, and its weight
PRUNING_OPTIMISM = 0.5  # at a rung, a trial is taken to be this many sd better than expected
REFIT = 1.25  # the beliefs are fitted again when the evidence has grown by this factor
CROWD = 8  # a list of candidates serves one more draw for every this many running trials
SETTLED, MOST_DRAWS = 40, 8  # for a training function it does so for every this many trials too, up to that many
ABSENT = -1.0  # the place of a parameter that does not apply


type Scores = list[tuple[float, float, float]]


class Guide:
    """Turns a study's trials into a forecast."""

    def __init__(self, space: Space, untried: Untried) -> None:
        self.space, self.untried = space, untried
        self.threads = ThreadpoolController()
        self._sign = space.spec.sign(space.spec.objective[0])
        self._known = space.distributions  # an open space replaces them as it grows
        self._places: dict[int, list[float]] = {}  # of the trials in the last forecast, by number
        self._ended: dict[tuple[int, int], Scores] = {}  # likewise, with the space's epochs then
        self._beliefs: Beliefs | None = None
        self._fitted_at = 0  # the newest trial then

    @property
    def choices(self) -> np.ndarray:
        return np.array([isinstance(d, CategoricalDistribution) for d in self.space.distributions.values()], bool)

    def progress(self, trial: FrozenTrial) -> dict[float, float]:
        """Its values at the rungs, by the share of its training that was done."""
        epochs, values = self.space.epochs_of(trial.params), sorted(trial.intermediate_values.items())
        if self.space.spec.train and values:  # it has all of its reports, at steps of its own numbering
            rungs = {max(round(share * epochs), 2) for share in AUTO_RUNGS} | {self.space.spec.grace or 2}
            rungs |= {len(values)} if trial.state == TrialState.PRUNED else set()
            values = [(epoch, values[epoch - 1][1]) for epoch in sorted(rungs) if epoch <= len(values)]
        return {min(epoch / epochs, 0.99): value for epoch, value in values}

    def place(self, point: Point) -> list[float]:
        return [
            domains.share_of(d, point[name]) if name in point else ABSENT
            for name, d in self.space.distributions.items()
        ]

    def forecast(self, trials: Sequence[FrozenTrial]) -> Forecast | None:
        """Its rows are those of the trials that have a score, in order. None if there are fewer than two."""
        scored = [(trial, scores) for trial in trials if (scores := self._scores(trial))]
        epochs = self.space.epochs
        self._ended = {(trial.number, epochs): scores for trial, scores in scored if trial.state.is_finished()}
        if len(scored) < 2 or not len(self.choices):
            return None
        if self._known != self.space.distributions:
            self._known, self._places, self._beliefs = self.space.distributions, {}, None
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

    def _scores(self, trial: FrozenTrial) -> Scores:
        """The share of training done, how far the constraints are broken, and the score. Lower is better."""
        if trial.state == TrialState.FAIL or not trial.params:
            return []
        if not trial.intermediate_values and self.untried.ruled_out(trial.params):
            return []
        if known := self._ended.get((trial.number, self.space.epochs)):
            return known
        excess, values = sum(max(value, 0) for value in trial.constraints.values()), self.progress(trial)
        if trial.state == TrialState.COMPLETE:
            values[1.0] = trial.values[0]
        elif trial.state == TrialState.PRUNED and not values:  # it diverged, was too large, or could not be built
            values[1.0] = math.nan
        spaced = {_stage(done): done for done in values}.values()  # a user's pruner is shown every epoch
        return [(done, excess, self._sign * v if math.isfinite(v := values[done]) else math.inf) for done in spaced]


def _stage(done: float) -> int:
    """Equal for scores that can be compared. Only final scores have stage 1."""
    return 1 if done == 1 else round(math.log2(done))


def _stages(done: np.ndarray) -> np.ndarray:
    return np.where(done == 1, 1, np.log2(done).round())


def _ranks(rows: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Of each score at its stage. `rows` holds a trial's index and one of its `_scores`.

    Trials that were pruned before a stage count as worse than those that reached it, unless those diverged or broke a
    constraint.
    """
    ranks, stages = np.zeros(len(rows)), _stages(rows[:, 1])
    for stage in np.unique(stages):
        own = rows[stages == stage]
        pruned = ended.sum() - ended[own[:, 0].astype(int)].sum()
        keys = own[:, 2:].copy().view(complex).ravel()  # these sort by their first part, then by their second
        order = np.sort(keys)
        places = (order.searchsorted(keys) + order.searchsorted(keys, "right") + 1) / 2  # equal scores share one
        ranks[stages == stage] = (places + pruned * ((own[:, 2] > 0) | np.isinf(own[:, 3]))) / (len(own) + pruned + 1)
    return ranks


@dataclass
class _Offer:
    """Candidates with their forecasts. A cluster needs draws faster than forecasts can be made, so it takes several."""

    points: list[dict[str, Any]]
    places: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    crowding: np.ndarray  # about how many trials without a score are running near each
    draws: int  # that are left

    def avoid(self, place: Sequence[float]) -> None:
        self.crowding += np.exp(-np.square((self.places - place) / (2 * REACH)).mean(1))

    def take(self) -> dict[str, Any]:
        best = (self.mean - SAMPLING_OPTIMISM * self.sd / np.sqrt(1 + self.crowding)).argmin()
        self.mean[best], self.draws = np.inf, self.draws - 1
        self.avoid(self.places[best])
        return self.points[best]


class GuidedSampler(BaseSampler):
    """Of candidates around the best trials, takes the one that could be best. It keeps away from those that run."""

    def __init__(self, guide: Guide, seed: int) -> None:
        self._guide, self._random = guide, np.random.default_rng(seed)
        self._spread: list[np.ndarray] = []
        self._offer: _Offer | None = None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._guide.space.distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict) -> dict[str, Any]:
        if not (self._offer and self._offer.draws):
            others = study.get_trials(deepcopy=False)
            with self._guide.threads.limit(limits=1, user_api="blas"):  # more would only wait for the workers' cores
                forecast = self._guide.forecast(others) if trial.number >= FIRST_TRIALS else None
                if not forecast:
                    return self._point(self._spread_out())
                running = [t for t in others if t.state == TrialState.RUNNING and t.params]
                self._offer = self._make_offer(forecast, running, trial.number)
        return self._offer.take() if self._offer else {}

    def _make_offer(self, forecast: Forecast, running: list[FrozenTrial], number: int) -> _Offer | None:
        guide = self._guide
        if not (
            points := [point for row in self._candidates(forecast) if (point := self._point(row)) in guide.untried]
        ):
            return None
        places = np.array([guide.place(point) for point in points])
        draws = 1 + len(running) // CROWD
        if guide.space.spec.train:  # its trials may take less time than a forecast, which one more changes little
            draws = min(max(draws, min(1 + number // SETTLED, MOST_DRAWS)), len(points))
        offer = _Offer(points, places, *forecast.of_settings(places), np.zeros(len(points)), draws)
        for trial in running:
            if not trial.intermediate_values:
                offer.avoid(guide.place(trial.params))
        return offer

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return domains.value_at(param_distribution, self._random.random())

    def _spread_out(self) -> np.ndarray:
        """The next row of a Latin hypercube."""
        if not self._spread or len(self._spread[0]) != len(self._guide.choices):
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
    """Prunes trials that are unlikely to end among the best. A rung whose scores have held up later prunes more."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        guide, others = self._guide, [t for t in study.get_trials(deepcopy=False) if t.number != trial.number]
        if not any(other.state in (TrialState.COMPLETE, TrialState.RUNNING) for other in others):
            return False  # it is the only one that can still win
        if not (trial.params and (progress := guide.progress(trial))):
            return False
        with guide.threads.limit(limits=1, user_api="blas"):
            if not (forecast := guide.forecast([*others, trial])):
                return False
            mean, sd = forecast.of_trials()
        hopes, done = mean - PRUNING_OPTIMISM * sd, max(progress)
        return bool((hopes < hopes[-1]).sum() >= max(_share_to_keep(forecast.evidence, done) * len(hopes), 1))


def _share_to_keep(evidence: Evidence, done: float) -> float:
    """Agreement is the correlation of the ranks at one stage and the next, over the trials that have reached both."""
    stages, share = _stages(evidence.done), KEPT
    follows = np.r_[evidence.trial[1:] == evidence.trial[:-1], False]  # the next score is the same trial's
    for doubling in range(max(-_stage(done), 1)):
        earlier = np.flatnonzero(follows & (stages == _stage(done) + doubling))
        first, second = (
            evidence.rank[rows] - evidence.rank[rows].sum() / max(len(rows), 1) for rows in (earlier, earlier + 1)
        )
        seen = first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-12)
        weight = max(len(earlier) - 2, 0)
        share *= 1 + WIDENING * (1 - (weight * max(seen, 0) + PRESUMED_TRIALS * PRESUMED) / (weight + PRESUMED_TRIALS))
    return share

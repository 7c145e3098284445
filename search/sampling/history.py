"""What a sampler is shown of a study's past."""

import copy

import numpy as np
from optuna import samplers
from optuna.trial import FrozenTrial, TrialState

from paceline.search.sampling.guided import GuidedSampler

BEST, RECENT, RUNNING = 48, 112, 48
# These learn from any subset of the trials. Others, such as a grid or a population, need them all.
NEED_PART_OF_THE_PAST = (samplers.GPSampler, samplers.CmaEsSampler, samplers.QMCSampler)
LEARN_FROM_PRUNED = (GuidedSampler, samplers.TPESampler)  # and need only part of the past too


class History:
    """The best and the most recent trials, so that a suggestion costs the same however long the study has run.

    For a sampler that cannot learn from pruned trials, a pruned trial stands as complete with its last value,
    and a diverged one with the worst value so far, or it would keep going back to it.
    """

    def __init__(self, sampler: samplers.BaseSampler | None, signs: list[int]) -> None:
        """Without a sampler, it is the past that the default pruner sees."""
        self._keeps_pruned = sampler is None or isinstance(sampler, LEARN_FROM_PRUNED)
        self._bounded = self._keeps_pruned or isinstance(sampler, NEED_PART_OF_THE_PAST)
        self._signs = np.array(signs)
        self._worst = np.full(len(signs), -np.inf)
        self._ended: list[FrozenTrial] = []
        self._best: list[FrozenTrial] = []

    def add(self, trial: FrozenTrial, diverged: bool) -> None:
        if trial.state == TrialState.COMPLETE and all(excess <= 0 for excess in trial.constraints.values()):
            self._best.append(trial)
            if len(self._best) > BEST:
                points = np.array([best.values for best in self._best]) * self._signs
                del self._best[int((points[:, None] >= points).all(2).sum(1).argmax())]  # the most dominated
        if trial.values and not diverged:
            self._worst = np.maximum(self._worst, trial.values * self._signs)
        if trial.state == TrialState.PRUNED:
            trial = copy.copy(trial)
            if diverged:
                trial.intermediate_values, trial.values = {}, None  # however late it was, rank it last
            if not self._keeps_pruned and np.isfinite(self._worst).all():
                trial.state, trial.values = TrialState.COMPLETE, trial.values or (self._worst * self._signs).tolist()
        self._ended.append(trial)
        if self._bounded:
            del self._ended[:-RECENT]

    def shown(self, unfinished: list[FrozenTrial]) -> list[FrozenTrial]:
        if self._keeps_pruned:
            # Its cost grows with the running trials too, and a cluster runs hundreds. The oldest stays, because Optuna
            # learns the joint search space only from trials that are newer than the oldest it has seen running.
            unfinished = unfinished[:1] + unfinished[-RUNNING:]
        trials = {trial.number: trial for trial in (*self._best, *self._ended, *unfinished)}
        return [trials[number] for number in sorted(trials)]

"""Predicts a trial's final score from its settings and from the scores that it has had so far.

It is one Gaussian process over all scores of all trials, by settings and by the share of training done. So it learns
which settings are good from pruned trials too, and from the finished ones how far an early score can be trusted.
Scores enter as ranks, so that it suits any objective. The constants come from the benchmark in docs/search-quality.md.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import ndtri

LENGTH = 0.45  # the share of a parameter's range over which its effect changes
APART = 2.0  # the squared distance between two choices, in units of LENGTH
# Variances: of the parameters' own effects, of their interplay, of one trial's luck, of one score's, and of the
# mean score at one stage of training.
SEPARATE, JOINT, LUCK, NOISE, STAGE = 1.0, 0.8, 0.3, 0.01, 0.5
TRUSTS = (0.9, 0.6, 0.98)  # correlations of the settings' effect with that after twice as much training
LASTING_LUCK = 0.85  # the same for a trial's luck
EVENNESS = 0.3  # how strongly the parameters are presumed to matter alike


@dataclass(frozen=True)
class Evidence:
    points: np.ndarray  # [trials, parameters], each from 0 to 1
    choices: np.ndarray  # [parameters] bool: whether its values have no order
    # One entry for each score:
    trial: np.ndarray  # its row of `points`
    done: np.ndarray  # the share of its training that was done
    rank: np.ndarray  # among the trials at that stage, from 0 for the best to 1


@dataclass(frozen=True)
class Beliefs:
    trust: float
    weights: np.ndarray  # [parameters], how much each matters. Their mean is 1


class Forecast:
    def __init__(self, evidence: Evidence, beliefs: Beliefs, distances: np.ndarray | None = None) -> None:
        self.evidence, self.beliefs = evidence, beliefs
        self._distances = self._distances_to(evidence.points) if distances is None else distances
        self._alike = self._likeness(self._distances)
        trial, count = evidence.trial, len(evidence.trial)
        stages, stage = np.unique(np.log2(evidence.done), return_inverse=True)
        gaps, (first, second) = np.abs(stages[:, None] - stages), np.nonzero(trial[:, None] == trial)
        covariance = self._alike[:, trial][trial] * (beliefs.trust**gaps)[:, stage][stage]
        covariance[first, second] += (LUCK * LASTING_LUCK**gaps)[stage[first], stage[second]]
        covariance += (STAGE * (1 + np.exp(-4 * gaps)))[:, stage][stage]
        covariance.flat[:: count + 1] += NOISE
        self._factor = cholesky(covariance, lower=True, check_finite=False)
        self._scores = self._whiten(ndtri(evidence.rank))
        self._scale = (self._scores @ self._scores + 4) / (count + 4)
        self._to_go = -stages[stage]  # in doublings of the training

    @classmethod
    def fitted(cls, evidence: Evidence) -> Forecast:
        """With the beliefs that explain the evidence best, of those that one pass over them tries."""
        best = cls(evidence, Beliefs(TRUSTS[0], np.ones(evidence.points.shape[1])))

        def better(*rivals: Beliefs) -> Forecast:
            return max([best, *(cls(evidence, one, best._distances) for one in rivals)], key=cls._plausibility)

        for index in np.eye(min(len(best.beliefs.weights), 16), len(best.beliefs.weights)):
            scaled = (best.beliefs.weights * factor**index for factor in (0.3, 3))
            best = better(*(replace(best.beliefs, weights=weights / weights.mean()) for weights in scaled))
        return better(*(replace(best.beliefs, trust=trust) for trust in TRUSTS[1:]))

    def of_trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd of each trial's final score, its own luck included. Lower is better."""
        own = np.arange(len(self._alike))[:, None] == self.evidence.trial
        return self._final(self._alike, own * (LUCK * LASTING_LUCK**self._to_go), LUCK)

    def of_settings(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for new points, without luck."""
        return self._final(self._likeness(self._distances_to(points)), np.zeros(1), 0)

    def _final(self, alike: np.ndarray, luck: np.ndarray, own_variance: float) -> tuple[np.ndarray, np.ndarray]:
        """Less what all final scores have in common, which moves none against another."""
        weights = self._whiten((alike[:, self.evidence.trial] * self.beliefs.trust**self._to_go + luck).T)
        variance = SEPARATE + JOINT + own_variance - np.square(weights).sum(0)
        return self._scores @ weights, np.sqrt(np.maximum(variance, 1e-3) * self._scale)

    def _plausibility(self) -> float:
        """The log of the posterior, less a constant."""
        fit = -len(self._scores) / 2 * math.log(self._scale) - np.log(self._factor.diagonal()).sum()
        return fit - EVENNESS * np.square(np.log(self.beliefs.weights)).sum()

    def _whiten(self, values: np.ndarray) -> np.ndarray:
        return solve_triangular(self._factor, values, lower=True, check_finite=False)

    def _distances_to(self, points: np.ndarray) -> np.ndarray:
        """[parameters, points, trials], squared."""
        steps = (points.T[:, :, None] - self.evidence.points.T[:, None]).astype(np.float32) / LENGTH
        return np.where(self.evidence.choices[:, None, None], np.float32(APART) * (steps != 0), np.square(steps))

    def _likeness(self, distances: np.ndarray) -> np.ndarray:
        weights = self.beliefs.weights.astype(np.float32)
        separate = np.tensordot(weights / len(weights), np.exp(-0.5 * distances), 1)
        return SEPARATE * separate + JOINT * np.exp(-0.25 * np.tensordot(weights, distances, 1))

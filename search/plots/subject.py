"""The study that is plotted, and what all of its plots share."""

import html
import math
from collections.abc import Sequence
from statistics import median_low
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution

from paceline.search.storage.trials import Trial
from paceline.search.studies import Study

POINTS, LINES = 1000, 80  # the most of each that a plot draws
BLUE, GREY, ORANGE, RED = "#2563eb", "#b6bcc6", "#ea580c", "#dc2626"
HUGE = 1e6  # times the median: a score that is this much worse would flatten all others

type Drawing = dict[str, Any]  # a Plotly figure's `data` and `layout`


def text(value: Any) -> str:
    """Plotly reads tags, links among them, in every label."""
    return html.escape(str(value), quote=False)


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


class Subject:
    def __init__(self, study: Study, trials: list[Trial]) -> None:
        self.study, self.spec, self.trials = study, study.spec, trials
        self.objective = self.spec.objective[0]
        self.sign = self.spec.sign(self.objective)
        sizes = [abs(trial.value) for trial in trials if trial.value]
        self._worst = HUGE * median_low(sizes) if sizes else math.inf

    def fits(self, value: float | None) -> bool:
        return value is None or self.sign * value <= self._worst

    def in_percent(self, metric: str) -> bool:
        origin = self.study.record().origin
        return metric == "val_error" and not self.spec.train and not (origin and origin.task == "regression")

    def axis(self, values: Sequence[float | None]) -> dict[str, Any]:
        """For these values of the first objective."""
        shown = [value for value in values if value is not None]
        huge = any(not self.fits(trial.value) for trial in self.trials)
        axis = {
            "title": {"text": text(self.objective) + " (huge values left out)" * huge},
            "type": "log" if 0 < 10 * min(shown) < max(shown) else "linear",
            "exponentformat": "e",
        }
        return axis | ({"tickformat": ".2~%", "hoverformat": ".2%"} if self.in_percent(self.objective) else {})

    def standing(self, trial: Trial) -> tuple[float, ...]:
        """Sorts judged trials: those that can win, then the others by how far they got, then the diverged."""
        if trial.value is None:
            return (3,)
        if trial.state == "complete" and trial.feasible:
            return 0, self.sign * trial.value
        return 2 - trial.feasible, -trial.epochs, self.sign * trial.value

    def judged(self) -> list[Trial]:
        """The trials that say something of their settings, best first."""
        scored = (t for t in self.trials if t.state in ("complete", "pruned") and t.value is not None)
        return sorted(scored, key=self.standing) + [trial for trial in self.trials if trial.state == "diverged"]

    def distributions(self) -> list[dict[str, BaseDistribution]]:
        """By trial, since a training function may draw other parameters each time."""
        return [trial.distributions for trial in self.study.storage.get_all_trials(self.study.study_id, deepcopy=False)]

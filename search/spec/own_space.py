"""The space of a study that names a training function. What the spec does not say is learnt from the trials."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, Trial, TrialState

from paceline.search.spec import domains
from paceline.search.spec.space import Space, flattened
from paceline.search.spec.study_spec import MAX_TRIALS, StudySpec

GROUP = "paceline.train"
FEW = 32  # values, up to which a parameter may decide whether another is suggested
_ABSENT = object()


def installed() -> list[str]:
    """The training functions behind a `paceline.train` entry point: all that the service may run."""
    return sorted(entry_points(group=GROUP).names)


def own_space(spec: StudySpec) -> OwnSpace:
    """Raises `SpecError`. Runs none of the function's code."""
    return OwnSpace(spec) if spec.params else OpenSpace(spec)


class OwnSpace(Space):
    """Of a Tune function. An epoch is one report of the objective, and `epochs` the most that a trial has made."""

    def __init__(self, spec: StudySpec) -> None:
        self.spec, self.epochs = spec, 1
        self._lay_out(dict.fromkeys(spec.params), {})
        self._check_objectives(spec.metrics)
        self._measure()

    def epochs_of(self, searched: Mapping[str, Any]) -> int:
        return self.epochs

    def heads(self, searched: Mapping[str, Any]) -> tuple[str, ...]:
        return ("",)

    def learn(self, trial: FrozenTrial) -> None:
        if trial.state == TrialState.COMPLETE:
            self.epochs = max(self.epochs, len(trial.intermediate_values))

    def _types(self, name: str) -> set[Any]:
        return set()


class OpenSpace(OwnSpace):
    """Of an Optuna objective: every parameter that a trial has suggested, over the widest range that any has asked."""

    open = True

    def __init__(self, spec: StudySpec) -> None:
        super().__init__(spec)
        # By a parameter and an earlier one: the earlier one's values while the first was suggested, and while not.
        self._with: dict[tuple[str, str], set[Any]] = defaultdict(set)
        self._without: dict[tuple[str, str], set[Any]] = defaultdict(set)

    def draw(self, trial: Trial) -> dict[str, Any]:
        return {}

    def restrict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return flattened(values)

    def check_baseline(self) -> None:
        pass

    def learn(self, trial: FrozenTrial) -> None:
        super().learn(trial)
        known = self.distributions
        if changed := {name: new for name, new in trial.distributions.items() if known.get(name) != new}:
            self.distributions = known | {name: _widened(known.get(name, new), new) for name, new in changed.items()}
        if trial.state == TrialState.COMPLETE or trial.intermediate_values:  # others may have ended before a suggestion
            deciding: list[str] = []
            for name, domain in self.distributions.items():
                for other in deciding:
                    seen = self._with if name in trial.params else self._without
                    seen[name, other].add(trial.params.get(other, _ABSENT))
                deciding += [name] * (domains.size(domain) <= FEW)

    def _applies(self, name: str, drawn: Mapping[str, Any]) -> bool:
        """A wrong guess costs little: what the function suggests after all is drawn then."""
        return not any(
            drawn.get(other, _ABSENT) in values and not values & self._with[name, other]
            for other in self.distributions
            if (values := self._without.get((name, other)))
        )

    def _measure(self) -> None:
        self.size, self.most_trials = math.inf, self.spec.budget.trials or MAX_TRIALS


def _widened(known: BaseDistribution, new: BaseDistribution) -> BaseDistribution:
    if not (isinstance(known, IntDistribution | FloatDistribution) and isinstance(new, type(known))):
        return known
    kind: Any = type(known)
    with warnings.catch_warnings(action="ignore"):  # of an end that the step does not reach
        return kind(min(known.low, new.low), max(known.high, new.high), log=known.log, step=known.step)

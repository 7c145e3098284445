"""The search of a training function, which suggests its own parameters and asks when it wants to be judged."""

import copy
import math
from dataclasses import replace
from typing import Any

from optuna.trial import FrozenTrial, Trial

from paceline.search.sampling import algorithms
from paceline.search.stages.searching import Search, number_of
from paceline.search.storage.trials import OUR_ATTRS, THEIRS, their_attrs
from paceline.search.worker.messages import Assignment, Deeds, Report


class OwnSearch(Search):
    def _assignment(self, trial: Trial) -> Assignment:
        spec, key = self._spec, f"trial-{trial.number}"
        work = Assignment(key, "trial", spec.values(trial.params), trial.user_attrs["seed"])
        if self._space.open:
            work = replace(work, offer=self.ledger.offer(trial.number))
        if trial.user_attrs["origin"] in ("baseline", "enqueued") or len(spec.objective) > 1:
            return work
        if self._averaging:  # none until a trial has shown how many epochs there are
            return replace(work, rungs=algorithms.rungs(spec, self._space.epochs))
        return replace(work, eager=self._own_pruner or spec.pruner != "none")

    def _rungs(self, epochs: int) -> frozenset[int]:
        """Only the function can end itself, so it is judged when it asks."""
        return frozenset()

    def report(self, report: Report) -> bool:
        number, deeds = number_of(report.key), report.deeds or Deeds()
        trial = self.ledger.running[number].trial
        try:
            for name, domain in deeds.suggested.items():
                self.ledger.suggest(number, name, domain)
        except ValueError as error:
            report = replace(report, end="failed", reason=f"ValueError: {error}")
        for step, row in zip(deeds.steps, report.curve, strict=False):
            if step is not None and len(self._spec.objective) == 1:
                self.ledger.record(number, step, row.get(self._spec.objective[0], math.nan))
        for name, value in deeds.attrs.items():
            trial.set_user_attr(THEIRS * (name in OUR_ATTRS or name.startswith(THEIRS)) + name, value)
        for name in deeds.constraints.keys() - trial.constraints.keys():
            trial.set_constraint(name, deeds.constraints[name])
        if deeds.stops_study:
            self.ledger.stop()
        return super().report(report)

    def answer(self, key: str, question: tuple[Any, ...]) -> Any:
        """An error is for the function to meet."""
        number = number_of(key)
        try:
            match question:
                case "suggest", name, domain:
                    return self.ledger.suggest(number, name, domain)
                case "prune", step:
                    ripe = len(self.ledger.running[number].curve) >= (self._spec.grace or 1)
                    return ripe and self.ledger.should_prune(number, step)
                case "trials", first:
                    return [*map(_as_theirs, self.ledger.trials(first))]
        except ValueError as error:
            return error
        raise AssertionError(question)


def _as_theirs(trial: FrozenTrial) -> FrozenTrial:
    shown = copy.copy(trial)
    shown.user_attrs = their_attrs(trial)
    return shown

"""The first stage of a study: which trial starts next, which is pruned, and when the budget is spent."""

import math
import zlib
from collections import Counter
from typing import Any

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from paceline.search.errors import StudyFailed, redact
from paceline.search.sampling import algorithms
from paceline.search.sampling.ledger import Ledger
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import MAX_TRIALS
from paceline.search.storage.record import finite
from paceline.search.storage.trials import ranked
from paceline.search.studies import Study
from paceline.search.worker.messages import Assignment, Report

FIRST_FAILURES, LATER_FAILURES = 5, 50  # failures in a row that end the study, before and after any trial has trained
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.PRUNED,  # samplers ignore a failed trial, and would keep going back
    "failed": TrialState.FAIL,
}


def derive_seed(study_seed: int, purpose: str) -> int:
    return zlib.crc32(f"{study_seed}/{purpose}".encode()) % 2**31


class Search:
    phase = "search"

    def __init__(
        self, study: Study, space: Space, sampler: BaseSampler | None = None, pruner: BasePruner | None = None
    ) -> None:
        self._space, self._spec = space, space.spec
        spec, trials = space.spec, study.trials()
        if sampler and trials:
            sampler.reseed_rng()
        self.ledger = Ledger(
            study,
            space,
            sampler or algorithms.make_sampler(spec, len(trials)),
            pruner or algorithms.make_pruner(spec, space.epochs),
        )
        # We cannot know where a user's own pruner looks, so it sees every epoch.
        self._rungs = frozenset(range(1, space.epochs)) if pruner else algorithms.rungs(spec, space.epochs)
        if len(spec.objective) > 1:
            self._rungs = frozenset()
        starters = [("baseline", space.restrict(spec.baseline) if spec.baseline else None)]
        starters += [("enqueued", values) for values in spec.enqueue]
        starters += [("warm_start", values) for values in study.record().warm_start or ()]
        self._starters = [(origin, values) for origin, values in starters if values is not None]
        self._most = min(spec.budget.trials or MAX_TRIALS, space.grid_size or MAX_TRIALS)

        self.seconds = 0.0  # of searching; the driver keeps it
        retried = {trial.retry_of for trial in trials} - {None}
        self._retries = [trial for trial in trials if trial.retry and trial.number not in retried]
        self._retried = len(retried)  # these are outside the budget
        self._counts: Counter[str] = Counter(trial.state for trial in trials if trial.finished)
        self._ended_epochs = sum(trial.epochs for trial in trials if trial.finished)
        self._failures_in_a_row = 0
        self._on_target = any(self._reaches_target(trial.value) for trial in ranked(trials, spec)[:1])

    @property
    def backlog(self) -> int:
        """Assignments that `next` could still give."""
        out_of_time = self._spec.budget.time is not None and self.seconds >= self._spec.budget.time
        spent = out_of_time or self._on_target or self.ledger.exhausted
        unstarted = 0 if spent else max(self._most + self._retried - self.ledger.started, 0)
        return len(self.ledger.waiting) + len(self._retries) + unstarted

    @property
    def ended(self) -> int:
        return self._counts.total()

    @property
    def done(self) -> bool:
        return not self.backlog and not self.ledger.running

    def next(self) -> Assignment:
        if self.ledger.waiting:
            trial = self.ledger.resume()
        elif self._retries:
            failed, self._retried = self._retries.pop(0), self._retried + 1
            attrs = {"seed": failed.seed, "origin": "retry", "retry_of": failed.number}
            trial = self.ledger.start(failed.params, lambda _: attrs)
        else:
            started, seed = self.ledger.started - self._retried, self._spec.seed
            origin, fixed = self._starters[started] if started < len(self._starters) else ("sampler", None)
            trial = self.ledger.start(fixed, lambda n: {"seed": derive_seed(seed, f"trial/{n}"), "origin": origin})
        values = self._spec.values(trial.params)
        return Assignment(f"trial-{trial.number}", "trial", values, trial.user_attrs["seed"], self._rungs)

    def release(self, key: str) -> None:
        """The trial lost its worker."""
        self.ledger.suspend(_number(key))

    def report(self, report: Report) -> bool:
        """Returns whether the trial has ended."""
        number = _number(report.key)
        curve = self.ledger.running[number].curve
        curve[report.start :] = report.curve
        if report.end:
            self._judge(number, report.start, len(curve) - 1)  # too late to prune, but its rivals must meet it
            self._finish(number, report.end, report.reason, report.retry)
            return True
        # A network's size is known at once, and one that cannot win must not crowd others off the rungs.
        oversized = self._excess(curve[-1] if curve else {}).get("parameters", 0) > 0 and curve
        if oversized or self._judge(number, report.start, len(curve)):
            self._finish(number, "pruned")
            return True
        return False

    def running(self) -> dict[int, tuple[int, float | None]]:
        objective = self._spec.objective[0]
        curves = {number: running.curve for number, running in self.ledger.running.items()}
        return {n: (len(curve), finite(curve[-1].get(objective)) if curve else None) for n, curve in curves.items()}

    def epochs_left(self, rate: float) -> float:
        """An estimate, from the epochs that trials have taken so far."""
        usual = (self._ended_epochs + self._space.epochs) / (self.ended + 1)
        unstarted = self.backlog * usual
        if self._spec.budget.time is not None:
            unstarted = min(unstarted, max(self._spec.budget.time - self.seconds, 0) * rate)
        trained = [len(running.curve) for running in self.ledger.running.values()]
        return unstarted + sum((usual if done < usual else self._space.epochs) - done for done in trained)

    def _judge(self, number: int, after: int, until: int) -> bool:
        """Shows the pruner the rungs among these epochs, and returns whether it prunes the trial."""
        running, objective = self.ledger.running[number], self._spec.objective[0]
        protected = running.trial.user_attrs.get("origin") in ("baseline", "enqueued")
        return any(
            self.ledger.prunes(number, epoch, running.curve[epoch - 1].get(objective, math.nan)) and not protected
            for epoch in range(after + 1, until + 1)
            if epoch in self._rungs
        )

    def _finish(self, number: int, state: str, reason: str | None = None, retry: bool = False) -> None:
        """The one way in which a trial ends."""
        curve = self.ledger.running[number].curve
        last = curve[-1] if curve else {}
        values = [last.get(name, math.nan) for name in self._spec.objective]
        if state == "complete" and not all(map(math.isfinite, values)):
            state, reason = "failed", f"the objective is not a finite number: {values}"
        outcome: dict[str, Any] = {"curve": {name: [finite(row.get(name)) for row in curve] for name in last}}
        if "parameters" in last:
            outcome["curve"]["parameters"] = [last["parameters"]]
        if state == "diverged":
            outcome["diverged"] = True
        if reason:
            outcome["reason"] = redact(reason)[:2000]
        if retry:
            outcome["retry"] = True
        excess = self._excess(last)
        self.ledger.finish(number, _STATES[state], values if state == "complete" else None, excess, outcome)

        self._counts[state] += 1
        self._ended_epochs += len(curve)
        if state == "complete" and all(value <= 0 for value in excess.values()):
            self._on_target |= self._reaches_target(values[0])
        self._failures_in_a_row = self._failures_in_a_row + 1 if state == "failed" else 0
        trained = self._counts.total() > self._counts["failed"]
        if self._failures_in_a_row >= (LATER_FAILURES if trained else FIRST_FAILURES):
            which = "last" if trained else "first"
            raise StudyFailed(f"the {which} {self._failures_in_a_row} trials all failed. Trial {number}: {reason}")

    def _excess(self, metrics: dict[str, float]) -> dict[str, float]:
        return {
            name: limit.excess(metrics[name]) if math.isfinite(metrics.get(name, math.nan)) else 1.0
            for name, limit in self._spec.constraints.items()
        }

    def _reaches_target(self, value: float | None) -> bool:
        target, sign = self._spec.budget.target, self._spec.sign(self._spec.objective[0])
        return target is not None and value is not None and sign * value <= sign * target


def _number(key: str) -> int:
    return int(key.removeprefix("trial-"))

"""The first stage of a study: which trial starts next, which is pruned, and when the budget is spent."""

import math
import zlib
from collections import Counter
from typing import Any

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import Trial, TrialState

from paceline.search.errors import StudyFailed, redact
from paceline.search.sampling import algorithms
from paceline.search.sampling.ledger import Ledger
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import MAX_TRIALS
from paceline.search.stages.clock import Clock
from paceline.search.storage.record import finite
from paceline.search.storage.trials import ranked
from paceline.search.studies import Study
from paceline.search.worker import curves
from paceline.search.worker.messages import Assignment, Report

MAX_SKIPS = 500  # in a row, after which the space counts as used up
WAVE, LEAST_WAVE = 1 / 3, 8  # this share of the budget, or this many trials, may start before any has a score
FIRST_FAILURES, LATER_FAILURES = 5, 50  # failures in a row that end the study, before and after any trial has trained
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.PRUNED,  # samplers ignore a failed trial, and would keep going back
    "skipped": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


def derive_seed(study_seed: int, purpose: str) -> int:
    return zlib.crc32(f"{study_seed}/{purpose}".encode()) % 2**31


class Search:
    phase = "search"

    def __init__(
        self, study: Study, space: Space, clock: Clock, sampler: BaseSampler | None, pruner: BasePruner | None
    ) -> None:
        self._space, self._spec, self._clock = space, space.spec, clock
        spec, trials = space.spec, study.trials()
        self.ledger = Ledger(study, space, sampler, pruner)
        self._own_pruner, self._averaging = pruner is not None, pruner is None and spec.pruner == "auto"
        starters = [("baseline", space.restrict(spec.baseline) if spec.baseline else None)]
        starters += [("enqueued", values) for values in spec.enqueue]
        starters += [("warm_start", values) for values in study.record().warm_start or ()]
        begun = sum(trial.origin in ("baseline", "enqueued", "warm_start") for trial in trials)
        self._starters = [(origin, values) for origin, values in starters if values is not None][begun:]
        if any(trial.origin == "sampler" and trial.seed is not None for trial in trials):
            self._starters = []
        self._most = spec.budget.trials or MAX_TRIALS
        if spec.sampler == "grid" and study.record().allows_repeats:  # else the ledger knows when it is used up
            self._most = space.most_trials
        staggered = self.ledger.guided and self._averaging and self._rungs(space.epochs)
        self._wave = max(math.ceil(WAVE * space.most_trials), LEAST_WAVE) if staggered else math.inf

        retried = {trial.retry_of for trial in trials} - {None}
        self._retries = [trial for trial in trials if trial.retry and trial.number not in retried]
        self._retried = len(retried)  # these are outside the budget
        self._counts: Counter[str] = Counter(trial.state for trial in trials if trial.finished)
        self._ended_epochs = sum(trial.epochs for trial in trials if trial.finished)
        self._failures_in_a_row = self._skips_in_a_row = 0
        self._scored = any(trial.rungs or trial.curve for trial in trials)
        self._on_target = any(self._reaches_target(trial.value) for trial in ranked(trials, spec)[:1])

    @property
    def backlog(self) -> int:
        """Assignments that `next` could give now. The sampler gets its chance to learn before most trials start."""
        unstarted = self._unstarted()
        if not self._scored:
            unstarted = int(min(unstarted, max(self._wave - len(self.ledger.running), 0)))
        return len(self.ledger.waiting) + len(self._retries) + unstarted

    def _unstarted(self) -> int:
        if self._on_target or self.ledger.exhausted or self._skips_in_a_row >= MAX_SKIPS:
            return 0
        left = max(self._most + self._retried + self._counts["skipped"] - self.ledger.started, 0)
        return left if left and self._clock.starts_trials() else 0

    @property
    def ended(self) -> int:
        return self._counts.total() - self._counts["skipped"]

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
            while (
                self._starters and self._starters[0][0] == "warm_start" and self.ledger.has_tried(self._starters[0][1])
            ):
                del self._starters[0]
            origin, fixed = self._starters.pop(0) if self._starters else ("sampler", None)
            seed = self._spec.seed
            trial = self.ledger.start(fixed, lambda n: {"seed": derive_seed(seed, f"trial/{n}"), "origin": origin})
        return self._assignment(trial)

    def _assignment(self, trial: Trial) -> Assignment:
        values = self._spec.values(trial.params)
        rungs, seed = self._rungs(self._space.epochs_of(trial.params)), trial.user_attrs["seed"]
        return Assignment(
            f"trial-{trial.number}", "trial", values, seed, rungs, rungs if self._averaging else frozenset()
        )

    def release(self, key: str) -> None:
        """The trial lost its worker."""
        self.ledger.suspend(number_of(key))

    def report(self, report: Report) -> bool:
        """Returns whether the trial has ended."""
        number = number_of(report.key)
        running = self.ledger.running[number]
        curve, running.pace = running.curve, report.pace or running.pace
        curve[report.start :] = report.curve
        if report.end:
            self._judge(number, report.start, len(curve) - 1, ended=True)
            self._finish(number, report.end, report.reason, report.retry)
            return True
        # A network's size is known at once, and one that cannot win must not crowd others off the rungs.
        oversized = self._excess(curve[-1] if curve else {}).get("parameters", 0) > 0 and curve
        if oversized or self._judge(number, report.start, len(curve)):
            self._finish(number, "pruned")
            return True
        if self._counts["complete"] and self._clock.includes_confirmation and self._clock.left_to_search() < 0:
            self._finish(number, "pruned", "the rest of budget.time was needed to confirm the winner")
            return True
        return False

    def running(self) -> dict[int, tuple[int, float | None]]:
        objective = self._spec.objective[0]
        curves = {number: running.curve for number, running in self.ledger.running.items()}
        return {n: (len(curve), finite(curve[-1].get(objective)) if curve else None) for n, curve in curves.items()}

    def epochs_left(self, rate: float) -> float:
        """An estimate, from the epochs that trials have taken so far."""
        usual = (self._ended_epochs + self._space.epochs) / (self.ended + 1)
        new = min(self._unstarted(), max(self._space.size - self.ledger.started, 1))
        unstarted = (new + len(self.ledger.waiting) + len(self._retries)) * usual
        if self._spec.budget.time is not None:
            unstarted = min(unstarted, max(self._clock.left_to_search(), 0) * rate)
        trained = [len(running.curve) for running in self.ledger.running.values()]
        return unstarted + sum(max((usual if done < usual else self._space.epochs) - done, 0) for done in trained)

    def _rungs(self, epochs: int) -> frozenset[int]:
        """Of a trial with that many epochs."""
        if self._own_pruner and len(self._spec.objective) == 1:  # we cannot know where it looks
            return frozenset(range(1, epochs))
        return algorithms.rungs(self._spec, epochs if self._averaging else self._space.epochs)

    def _judge(self, number: int, after: int, until: int, ended: bool = False) -> bool:
        """Records the rungs among these epochs, and returns whether the trial is pruned. One that has ended is not."""
        running, objective = self.ledger.running[number], self._spec.objective[0]
        protected = ended or running.trial.user_attrs.get("origin") in ("baseline", "enqueued")
        rungs = self._rungs(self._space.epochs_of(running.trial.params))
        for epoch in sorted(rung for rung in rungs if after < rung <= until):
            self._scored = True
            row = curves.promise(self._spec, running.curve[:epoch]) if self._averaging else running.curve[epoch - 1]
            if self.ledger.prunes(number, epoch, row.get(objective, math.nan)) and not protected:
                return True
        return False

    def _finish(self, number: int, state: str, reason: str | None = None, retry: bool = False) -> None:
        """The one way in which a trial ends."""
        running = self.ledger.running[number]
        curve = [*map(curves.plain, running.curve)]
        best = curves.best_epoch(self._spec, curve) if state == "complete" and self._spec.scored_at == "best" else None
        last = curve[:best][-1] if curve else {}
        values = [last.get(name, math.nan) for name in self._spec.objective]
        if state == "complete" and not all(map(math.isfinite, values)):
            state, reason = "failed", f"the objective is not a finite number: {values}"
        outcome: dict[str, Any] = {"curve": {name: [finite(row.get(name)) for row in curve] for name in last}}
        for name, column in outcome["curve"].items():  # one value, for a constant or one that came only at the end
            if name == "parameters" or (name not in self._spec.objective and all(name not in r for r in curve[:-1])):
                del column[:-1]
        if state in ("diverged", "skipped"):
            outcome[state] = True
        if best and state == "complete":
            outcome["best_epoch"] = best
        if running.pace:
            outcome["seconds"] = round(running.pace * len(curve), 3)
        if reason:
            outcome["reason"] = redact(reason)[:2000]
        if retry:
            outcome["retry"] = True
        excess = self._excess(last) | running.trial.constraints
        self.ledger.finish(number, _STATES[state], values if state == "complete" else None, excess, outcome)

        self._counts[state] += 1
        self._ended_epochs += len(curve)
        if state == "complete" and all(value <= 0 for value in excess.values()):
            self._on_target |= self._reaches_target(values[0])
            self._clock.note(values[0], outcome.get("seconds"))
        self._scored |= bool(curve)
        self._skips_in_a_row = self._skips_in_a_row + 1 if state == "skipped" else 0
        if state == "skipped":
            return
        self._failures_in_a_row = self._failures_in_a_row + 1 if state == "failed" else 0
        trained = self.ended > self._counts["failed"]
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


def number_of(key: str) -> int:
    """Of a trial's key, or that of one of its confirmations."""
    return int(key.split("-")[1])

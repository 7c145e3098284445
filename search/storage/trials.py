"""A stored trial as users see it, and how trials rank."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from optuna.trial import FrozenTrial, TrialState

from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.record import finite

TrialStateName = Literal["waiting", "running", "complete", "pruned", "diverged", "skipped", "failed"]
STATES: tuple[TrialStateName, ...] = ("complete", "pruned", "diverged", "skipped", "failed", "running", "waiting")
_NAMES: dict[TrialState, TrialStateName] = {
    TrialState.WAITING: "waiting",
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}
OUR_ATTRS = ("seed", "origin", "retry_of", "outcome")  # a function's own of such a name is stored after THEIRS
THEIRS = "user/"


@dataclass(frozen=True)
class Trial:
    """Plain values, all valid in JSON."""

    number: int
    state: TrialStateName
    params: dict[str, Any]  # the searched ones
    seed: int | None
    value: float | None  # of the first objective, among `metrics`
    metrics: dict[str, float | None]  # at `best_epoch` or else the last, once the trial has ended
    epochs: int
    best_epoch: int | None  # of a complete trial, unless the study scores the last
    seconds: float | None  # that it trained for
    curve: dict[str, list[float | None]]  # by metric, from epoch 1, once the trial has ended
    rungs: dict[int, float | None]  # the first objective, by epoch, where the pruner looked
    feasible: bool
    origin: str  # sampler, baseline, enqueued, warm_start or retry
    reason: str | None  # why it failed, was skipped or ran out of time
    retry: bool  # it failed, but perhaps through no fault of its own
    retry_of: int | None  # the failed trial whose place it takes
    started: float | None  # Unix time
    ended: float | None
    attrs: dict[str, Any] = field(default_factory=dict)  # that its Optuna objective set

    @classmethod
    def of(cls, trial: FrozenTrial, spec: StudySpec) -> Trial:
        outcome = trial.user_attrs.get("outcome", {}) if trial.state.is_finished() else {}
        curve = outcome.get("curve", {})
        # The values are all that is left if the outcome's line is damaged.
        metrics = dict(zip(spec.objective, trial.values if trial.state == TrialState.COMPLETE else (), strict=False))
        best = outcome.get("best_epoch")
        metrics |= {name: values[:best][-1] for name, values in curve.items()}
        rungs = {epoch: finite(value) for epoch, value in sorted(at_rungs(trial).items())}
        state: TrialStateName = _NAMES[trial.state]
        state = "diverged" if outcome.get("diverged") else "skipped" if outcome.get("skipped") else state
        value = metrics.get(spec.objective[0], rungs.get(max(rungs, default=0)))
        return cls(
            number=trial.number,
            state=state,
            params=trial.params,
            seed=trial.user_attrs.get("seed"),
            value=None if state in ("diverged", "failed") else value,
            metrics=metrics,
            epochs=max(map(len, curve.values()), default=max(rungs, default=0)),
            best_epoch=best,
            seconds=outcome.get("seconds"),
            curve=curve,
            rungs=rungs,
            feasible=all(excess <= 0 for excess in trial.constraints.values()),
            origin=trial.user_attrs.get("origin", "sampler"),
            reason=outcome.get("reason"),
            retry=outcome.get("retry", (outcome.get("reason") or "").startswith(("its worker died", "out of memory"))),
            retry_of=trial.user_attrs.get("retry_of"),
            started=trial.datetime_start.timestamp() if trial.datetime_start else None,
            ended=trial.datetime_complete.timestamp() if trial.datetime_complete else None,
            attrs=their_attrs(trial),
        )

    @property
    def finished(self) -> bool:
        return self.state not in ("waiting", "running")


def at_rungs(trial: FrozenTrial) -> dict[int, float]:
    """What the pruner was shown. Once a model's trial has ended, its intermediate values are its whole curve."""
    rungs = trial.user_attrs.get("outcome", {}).get("rungs")
    return trial.intermediate_values if rungs is None else {e: math.nan if v is None else v for e, v in rungs}


def their_attrs(trial: FrozenTrial) -> dict[str, Any]:
    return {name.removeprefix(THEIRS): value for name, value in trial.user_attrs.items() if name not in OUR_ATTRS}


def ranked(trials: Iterable[Trial], spec: StudySpec) -> list[Trial]:
    """The trials that can win, best first: the complete ones within the constraints."""
    signs = {name: spec.sign(name) for name in spec.objective}
    able = (trial for trial in trials if trial.state == "complete" and trial.feasible)
    return sorted(able, key=lambda trial: [sign * (trial.metrics[name] or 0) for name, sign in signs.items()])


def pareto_front(best_first: list[Trial], spec: StudySpec) -> list[Trial]:
    """Of `ranked` trials, those that no other matches in every objective."""
    front: list[tuple[list[float], Trial]] = []
    for trial in best_first:
        point = [spec.sign(name) * (trial.metrics[name] or 0) for name in spec.objective]
        if not any(all(a <= b for a, b in zip(other, point, strict=True)) for other, _ in reversed(front)):
            front.append((point, trial))
    return [trial for _, trial in front]

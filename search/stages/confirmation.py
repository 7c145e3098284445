"""The stages after the search: the leaders again over fresh seeds, then the winner's refit.

Only validation scores are known here. Each member's result is stored as it arrives, so neither a resumed nor an
extended study trains it again.
"""

import math
from collections import Counter
from statistics import fmean, stdev

from paceline.models.checksums import intact
from paceline.search.errors import StudyFailed
from paceline.search.spec.space import Space
from paceline.search.stages.searching import derive_seed
from paceline.search.storage.record import MEMBER, Leader, MemberResult, RunnerUp, Selection, Spread, finite
from paceline.search.storage.trials import Trial, ranked
from paceline.search.studies import Study
from paceline.search.worker.messages import Assignment, Report


class Members:
    """A stage that trains a fixed list of networks."""

    def __init__(self, study: Study, space: Space, phase: str, assignments: list[Assignment]) -> None:
        self.phase, self._study, self._epochs = phase, study, space.epochs
        stored = study.record().members
        self._assignments = {assignment.key: assignment for assignment in assignments}
        self.results = {key: stored[key] for key in self._assignments if key in stored}
        if phase == "refit":  # one whose weights are damaged trains again
            refits = study.store / "refits"
            self.results = {key: end for key, end in self.results.items() if end.diverged or intact(refits.get(key))}
        self._waiting = [key for key in self._assignments if key not in self.results]
        self._progress: dict[str, int] = {}

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    @property
    def done(self) -> bool:
        return len(self.results) == len(self._assignments)

    def next(self) -> Assignment:
        return self._assignments[self._waiting.pop(0)]

    def release(self, key: str) -> None:
        self._waiting.append(key)

    def report(self, report: Report) -> bool:
        self._progress[report.key] = report.start + len(report.curve)
        if report.end == "failed":
            raise StudyFailed(f"{report.key} failed: {report.reason}")
        if report.end:
            self.results[report.key] = report.result()
            self._study.set(MEMBER + report.key, self.results[report.key])
        return report.end is not None

    def running(self) -> dict[int, tuple[int, float | None]]:
        return {}

    def epochs_left(self, rate: float) -> float:
        return sum(self._epochs - self._progress.get(key, 0) for key in self._assignments if key not in self.results)


def leaders(study: Study, space: Space) -> list[Trial]:
    trials = study.trials()
    if best := ranked(trials, space.spec):
        return best[: space.spec.confirm.top if space.spec.confirm else 1]
    counts = Counter(trial.state for trial in trials)
    if counts["complete"] or not all(trial.feasible or trial.state != "pruned" for trial in trials):
        raise StudyFailed("no complete trial meets the constraints")
    tally = ", ".join(f"{count} {state}" for state, count in counts.items())
    cause = next((f". Trial {trial.number}: {trial.reason}" for trial in trials if trial.reason), "")
    raise StudyFailed(f"no trial completed ({tally or 'none started'}){cause}")


def confirm(study: Study, space: Space, trials: list[Trial]) -> Members:
    """The search's own seeds are left out: a leader's score there holds the luck that made it lead."""
    spec = space.spec
    assignments = [
        Assignment(f"confirm-{trial.number}-{index}", "confirm", spec.values(trial.params), seed)
        for trial in trials
        for index, seed in enumerate(_seeds(space, "confirm"))
    ]
    return Members(study, space, "confirm", assignments)


def refit(study: Study, space: Space, winner: Trial, head: str) -> Members:
    values = space.spec.values(winner.params)
    assignments = [
        Assignment(key := f"refit-{winner.number}-{index}", "refit", values, seed, exports={key: head})
        for index, seed in enumerate(_seeds(space, "refit"))
    ]
    return Members(study, space, "refit", assignments)


def _seeds(space: Space, purpose: str) -> list[int]:
    assert space.spec.confirm
    return [derive_seed(space.spec.seed, f"{purpose}/{index}") for index in range(space.spec.confirm.seeds)]


def choose(space: Space, trials: list[Trial], results: dict[str, MemberResult]) -> tuple[Trial, Selection]:
    """Leaders rank by seeds that diverged, then by whether their means meet the constraints, then by mean score."""
    spec, objective = space.spec, space.spec.objective[0]
    standings = []
    for trial in trials:
        members = [result for key, result in results.items() if key.startswith(f"confirm-{trial.number}-")]
        sound = [m for m in members if not m.diverged and m.metrics.get(objective) is not None]
        if not sound:
            continue
        scores, metrics = [member.metrics[objective] or 0 for member in sound], [member.metrics for member in sound]
        breaks = any(limit.excess(_mean(metrics, name)) > 0 for name, limit in spec.constraints.items())
        spread = Spread(mean=fmean(scores), sd=stdev(scores) if len(scores) > 1 else None, seeds=len(scores))
        standings.append(((-len(sound), breaks, spec.sign(objective) * spread.mean), trial, spread, sound))
    if not standings:
        raise StudyFailed("every leading trial diverged under every fresh seed; lower the range of eta")
    standings.sort(key=lambda standing: standing[0])
    _, winner, confirmed, sound = standings[0]
    table = [Leader(number=trial.number, **dict(spread)) for _, trial, spread, _ in standings]
    names = space.model.heads(space.params(winner.params))
    heads = {name: _mean([member.heads for member in sound], name) for name in names} if len(names) > 1 else {}
    return winner, Selection(
        confirmed=confirmed,
        head=min(names, key=lambda name: round(heads.get(name, 0), 9)),
        heads={name: finite(error) for name, error in heads.items()},
        leaders=table,
        runner_up=RunnerUp(**dict(table[1]), within_noise=_within_noise(*table[:2])) if len(table) > 1 else None,
    )


def _mean(rows: list[dict[str, float | None]], name: str) -> float:
    return fmean(math.inf if (value := row.get(name)) is None else value for row in rows)


def _within_noise(first: Spread, second: Spread) -> bool:
    """Whether a two-sided t-test at the 5% level cannot tell the two means apart. One seed tells nothing."""
    from scipy.special import stdtrit

    if first.sd is None or second.sd is None:
        return True
    error = math.sqrt(first.sd**2 / first.seeds + second.sd**2 / second.seeds)
    return bool(abs(first.mean - second.mean) <= stdtrit(first.seeds + second.seeds - 2, 0.975) * error)

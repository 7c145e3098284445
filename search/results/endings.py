"""Why a study's search is over."""

from typing import Literal

from paceline.search.spec.study_spec import MAX_TRIALS, StudySpec
from paceline.search.storage.record import StudyRecord
from paceline.search.storage.trials import Trial, ranked

Limit = Literal["target", "time", "trials"]
Ending = Limit | Literal["space"]


def limit_reached(spec: StudySpec, record: StudyRecord, trials: list[Trial]) -> Limit | None:
    """The part of this spec's budget that lets no further trial start."""
    budget, sign = spec.budget, spec.sign(spec.objective[0])
    if budget.target is not None and any(sign * (t.value or 0) <= sign * budget.target for t in ranked(trials, spec)):
        return "target"
    if counted(trials) >= (budget.trials or MAX_TRIALS):
        return "trials"
    searched = record.status.searched if record.status else 0
    late = budget.time is not None and (record.out_of_time.get("search") == budget.time or searched >= budget.time)
    return "time" if late else None


def counted(trials: list[Trial]) -> int:
    """The ended trials that count against `budget.trials`."""
    replaced = {trial.retry_of for trial in trials}
    return sum(trial.finished and trial.state != "skipped" and trial.number not in replaced for trial in trials)


def divergence(spec: StudySpec, trials: list[Trial]) -> str | None:
    """The likely cause and its remedy, if no trial is left to end, none is complete, and most have diverged."""
    tried = [trial for trial in trials if trial.state != "skipped"]
    diverged = [trial for trial in tried if trial.state == "diverged"]
    if 2 * len(diverged) <= len(tried) or any(trial.state == "complete" or not trial.finished for trial in tried):
        return None
    which = "every trial" if len(diverged) == len(tried) else f"{len(diverged)} of {len(tried)} trials"
    etas = [eta for trial in diverged if isinstance(eta := spec.values(trial.params).get("eta"), int | float)]
    if not etas and spec.train:
        return f"{which} diverged. A learning rate that is too high is the usual cause: lower it, under a new name"
    at = f", {'even ' * (min(etas) < max(etas))}with eta at {min(etas):.3g}" if etas else ""
    return f"{which} diverged{at}. The learning rate is probably too high: lower params.eta, under a new name"

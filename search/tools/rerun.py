"""Trains one stored trial again, in this process, from its recorded settings and seed. Nothing is stored."""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from paceline.models.device import gpu_obstacle, prepare
from paceline.models.errors import InputError
from paceline.models.training.selection import GpuUnfit
from paceline.search.checks.own_problem import OwnProblem
from paceline.search.cluster.placement import asked_device
from paceline.search.driver.running import check
from paceline.search.errors import StudyFailed
from paceline.search.storage.record import Origin
from paceline.search.storage.trials import Trial
from paceline.search.studies import Study
from paceline.search.worker import curves
from paceline.search.worker.messages import Assignment, Report
from paceline.search.worker.own.training import OwnTraining
from paceline.search.worker.training import Training


def find_trial(study: Study, number: int) -> Trial:
    trials = study.trials()
    if not 0 <= number < len(trials) or trials[number].seed is None:
        raise InputError(f"study {study.name} has no trial {number}; it has {len(trials)}, numbered from 0")
    return trials[number]


def rerun(study: Study, trial: Trial) -> Iterator[dict[str, float]]:
    """Yields each epoch's metrics, to its end even if the trial was pruned."""
    spec = study.spec
    problem = check(spec, Path((study.record().origin or Origin()).folder))
    assert trial.seed is not None
    unhurried = spec.model_copy(update={"budget": spec.budget.model_copy(update={"trial_time": None})})
    if isinstance(problem, OwnProblem):
        work = [Assignment(f"confirm-{trial.number}-0", "confirm", spec.values(trial.params), trial.seed)]
        gpu = asked_device(spec) != "cpu"
        with closing(OwnTraining(unhurried, problem.function, None, gpu, spec.resources.threads)) as own:
            yield from _rows(own.finish(work))
        return
    work = [Assignment("rerun", "trial", spec.values(trial.params), trial.seed)]
    for gpu in (spec.resources.device != "cpu" and not gpu_obstacle(), False):
        with suppress(GpuUnfit):  # which shows before the first epoch
            device = prepare(gpu, spec.resources.threads)
            yield from _rows(Training(unhurried, problem.space.model, problem.dataset, device, None).finish(work))
            return


def _rows(reports: Iterator[Report]) -> Iterator[dict[str, float]]:
    shown = 0
    for report in reports:
        yield from map(curves.plain, report.curve[max(shown - report.start, 0) :])
        shown = max(shown, report.start + len(report.curve))
        if report.end in ("failed", "skipped"):
            raise StudyFailed(report.reason)

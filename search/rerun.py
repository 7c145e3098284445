"""Trains one stored trial again, in this process, from its recorded settings and seed. Nothing is stored."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from paceline.models.device import gpu_obstacle, prepare
from paceline.models.errors import InputError
from paceline.models.selection import GpuUnfit
from paceline.search.messages import Assignment, Reply, StudyFailed
from paceline.search.problem import Problem
from paceline.search.running import check_origin
from paceline.search.studies import Study
from paceline.search.training import Training
from paceline.search.trials import Trial


def find_trial(study: Study, number: int) -> Trial:
    trials = [trial for trial in study.trials() if trial.seed is not None]
    if not 0 <= number < len(trials):
        raise InputError(f"study {study.name} has no trial {number}; it has {len(trials)}, numbered from 0")
    return trials[number]


def rerun(study: Study, trial: Trial) -> Iterator[dict[str, float]]:
    """Yields each epoch's metrics, to the last epoch even if the trial was pruned."""
    spec = study.spec
    problem = Problem.of(spec, Path(study.attrs()["origin"]["folder"]))
    check_origin(study, problem.origin())
    assert trial.seed is not None
    work = Reply(assignments=[Assignment("rerun", "trial", spec.values(trial.params), trial.seed)])
    for gpu in (spec.resources.device != "cpu" and not gpu_obstacle(), False):
        with suppress(GpuUnfit):
            training = Training(spec, problem.space.model, problem.dataset, prepare(gpu, spec.resources.threads), None)
            training.apply(work)
            break
    while True:
        training.train_epoch()
        for report in training.request("").reports:
            yield from report.curve
            if report.end == "failed":
                raise StudyFailed(report.reason)
            if report.end:
                return

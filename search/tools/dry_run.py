"""`paceline run --dry-run`: checks a study, and times its networks on the workers that it would get. Stores nothing."""

import math
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import ray
from optuna import create_study, samplers

from paceline.models.data.dataset import Dataset
from paceline.models.errors import InputError
from paceline.models.home import restore_home
from paceline.models.model import Model
from paceline.search.checks.own_problem import OwnProblem
from paceline.search.checks.user_process import UserProcess
from paceline.search.cluster import connection
from paceline.search.cluster.nodes import await_node
from paceline.search.cluster.placement import Placement, asked_device
from paceline.search.driver.estimate import Pace, estimate, warning
from paceline.search.driver.running import check
from paceline.search.errors import StudyFailed
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import MAX_TRIALS, StudySpec
from paceline.search.storage.record import DataReading
from paceline.search.studies import Studies, UnknownStudy

SAMPLES = 6  # settings drawn from the space. Those of one shape are timed once
SECONDS = 3.0  # of timing, shared among the shapes
PLACING_SECONDS = 600  # for the workers to be placed, and to compile their kernels
ENDING_SECONDS = 4.0  # for the test, the export and MLflow


@dataclass(frozen=True)
class Forecast:
    name: str
    task: str | None = None
    data: DataReading | None = None
    device: str = ""
    workers: int = 0
    engine: str = ""
    notes: list[str] = field(default_factory=list)
    seconds: float | None = None  # from the command to the registered model. A training function is not timed
    search_seconds: float = 0.0
    confirmation_seconds: float = 0.0
    bounded: bool = True  # false if only a target ends the search, which then takes that long at most


@dataclass(frozen=True)
class _Timing:
    pace: Pace
    engines: set[str]
    notes: set[str]
    started: float  # Unix time at which a study's worker would have begun to train


def dry_run(spec: StudySpec, folder: Path) -> Forecast:
    with closing(UserProcess()) as process:
        problem, done, searched = check(spec, folder, process), 0, 0.0
    if isinstance(problem, OwnProblem):
        return Forecast(spec.name, notes=problem.notes)
    with suppress(UnknownStudy):
        study = Studies().get(spec.name)
        done, searched = sum(trial.finished for trial in study.trials()), study.status().searched
    space, spec, notes = problem.space, problem.space.spec, [*problem.notes]
    with connection.connect() as private:
        arguments = spec, space.model, ray.put(problem.dataset), draw_settings(space)
        for cpu_only in (False, True):
            placement = await_node(spec, private, threading.Event(), lambda _: None, cpu_only)
            assert placement
            results = _on_every_worker(placement, arguments)
            if timings := [result for result in results if isinstance(result, _Timing)]:
                break
            if asked_device(spec) != "auto":
                raise StudyFailed(results[0])
            notes.append(f"training on the CPU, because {results[0]}")
    assert placement
    pace = Pace(*(fmean(getattr(timing.pace, name) for timing in timings) for name in Pace.__dataclass_fields__))
    workers = placement.present - len(results) + len(timings)
    estimated = estimate(space, pace, workers, done, searched)
    notes += sorted({note for timing in timings for note in timing.notes})
    starting = min(timing.started for timing in timings) - psutil.Process().create_time()
    return Forecast(
        spec.name,
        problem.dataset.schema.task,
        problem.origin().reading,
        "gpu" if placement.gpu else "cpu",
        workers,
        ", ".join(sorted({name for timing in timings for name in timing.engines})),
        [*notes, *filter(None, [warning(space, placement, estimated)])],
        round(starting + estimated.total + ENDING_SECONDS, 1),
        round(estimated.search, 1),
        round(estimated.confirmation, 1),
        estimated.bounded,
    )


def draw_settings(space: Space) -> list[Any]:
    study, drawn = create_study(sampler=samplers.RandomSampler(space.spec.seed)), []
    for _ in range(SAMPLES):
        with suppress(InputError):
            drawn.append(dict(space.params(space.draw(study.ask()))))
    return drawn or [dict(space.corners[0])]


def _on_every_worker(placement: Placement, arguments: tuple[Any, ...]) -> list[_Timing | str]:
    """All at once, since they share caches and memory as they will in the study."""
    task = ray.remote(num_cpus=placement.threads, num_gpus=int(placement.gpu), max_calls=1)(time_networks)
    pending = [task.remote(placement, *arguments) for _ in range(placement.present)]
    if not ray.wait(pending, timeout=PLACING_SECONDS)[0]:
        raise StudyFailed(f"{placement.describe()} did not come free within {PLACING_SECONDS} seconds")
    try:
        return ray.get(ray.wait(pending, num_returns=len(pending), timeout=10 * SECONDS)[0])
    except ray.exceptions.RayError as error:
        raise StudyFailed(f"its network failed to train: {str(error).strip().splitlines()[-1]}") from error


def time_networks(
    placement: Placement, spec: StudySpec, model: Model[Any], dataset: Dataset, drawn: list[Any]
) -> _Timing | str:
    """Or else why the GPU cannot be used."""
    restore_home()
    from paceline.models import device
    from paceline.models.training import timing
    from paceline.models.training.cohort import Member
    from paceline.models.training.selection import GpuUnfit, Selector
    from paceline.models.training.subsets import DeviceData, Rows

    if placement.gpu and (obstacle := device.gpu_obstacle()):
        return obstacle
    data = DeviceData(dataset, model.scaling, device.prepare(placement.gpu, placement.threads))
    drawn = [model.params(**values) for values in drawn]
    selector, shapes = Selector(model, data), [model.shape(params, data.schema) for params in drawn]
    paces, started = {}, math.inf
    engines: set[str] = set()
    notes: set[str] = set()
    for shape, params in dict(zip(shapes, drawn, strict=True)).items():
        member = Member(params, 0, Rows(spec.folds))
        try:
            selection = selector.select(member)
        except GpuUnfit as error:
            return str(error)
        # A worker's slots are shared among the shapes that are in flight.
        most = math.ceil((spec.budget.trials or MAX_TRIALS) * spec.folds / placement.present)
        slots = max(min(spec.resources.cohort or selection.option.slots(), most) // len(set(shapes)), 1)
        cohort = timing.fill(selector.cohort(member, slots), member)
        started = min(started, time.time())
        epoch = timing.epoch_seconds(cohort, SECONDS / len(set(shapes))) / slots
        heads = timing.head_seconds(cohort) / slots if spec.confirm else 0
        paces[shape] = epoch, heads, epoch * model.pretraining(params, data.schema, len(cohort.subset(0).train))
        engines, notes = engines | {cohort.engine.name}, notes | {*selection.notes}
    return _Timing(Pace(*map(fmean, zip(*(paces[shape] for shape in shapes), strict=True))), engines, notes, started)

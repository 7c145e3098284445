"""How long a study would take on the service's own machine, from a few seconds of training in another process."""

import os
import threading
from contextlib import closing
from functools import lru_cache

from paceline.api.http.admission import examine
from paceline.api.http.service import Service
from paceline.models.home import data_dir
from paceline.search.checks.problem import Problem
from paceline.search.checks.user_process import UserProcess
from paceline.search.cluster.placement import place
from paceline.search.driver.estimate import estimate
from paceline.search.spec.study_spec import StudySpec

STARTING_SECONDS = 12.0  # for its job, its driver and its workers

_TIMING = threading.Lock()


def expected_seconds(spec: StudySpec, service: Service) -> float | None:
    """None where this machine's idle cores say nothing: studies train elsewhere or on a GPU, or one is training now."""
    spec = examine(spec, service).spec
    if spec.train or not service.trains_here or any(study.status().driven for study in service.studies.all()):
        return None
    with _TIMING:
        return _remembered(spec.model_copy(update={"name": "any"}).model_dump_json())


@lru_cache(16)
def _remembered(spec: str) -> float | None:
    with closing(UserProcess()) as process:
        return process.call(_measure, StudySpec.model_validate_json(spec))


def _measure(spec: StudySpec) -> float | None:
    import torch

    from paceline.search.tools import dry_run

    node = {"CPU": os.process_cpu_count() or 1, "GPU": torch.cuda.device_count()}
    if (placement := place(spec, [node], gpus_may_come=False, fixed=True)).gpu or not placement.present:
        return None
    problem = Problem.of(spec, data_dir())
    space = problem.space
    timing = dry_run.time_networks(placement, spec, space.model, problem.dataset, dry_run.draw_settings(space))
    if isinstance(timing, str) or not (estimated := estimate(space, timing.pace, placement.present)).bounded:
        return None
    return round(STARTING_SECONDS + estimated.total + dry_run.ENDING_SECONDS)

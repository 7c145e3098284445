"""`run`: the one path that every study takes, from the command line, from Python and from the service."""

import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from paceline.models.custom.code import same_code
from paceline.models.errors import InputError
from paceline.models.home import restore_home
from paceline.search.checks.given import NOTHING, Given, with_objects
from paceline.search.checks.own_problem import OwnProblem
from paceline.search.checks.problem import Problem
from paceline.search.checks.user_process import UserProcess
from paceline.search.cluster.connection import check_address
from paceline.search.driver.lease import await_vacancy
from paceline.search.driver.main_loop import Driver
from paceline.search.errors import Conflict
from paceline.search.results import notebook
from paceline.search.results.result import Result
from paceline.search.results.summary import summarise
from paceline.search.spec.changes import check_kinds, continued, extends
from paceline.search.spec.parsing import read_content
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.record import Origin
from paceline.search.storage.trials import ranked
from paceline.search.studies import Studies, Study, UnknownStudy

WARM_START_TRIALS = 8


def run(
    spec: StudySpec | Mapping[str, Any] | str | Path,
    *,
    model: Any = None,
    data: Any = None,
    train: Any = None,
    sampler: BaseSampler | None = None,
    pruner: BasePruner | None = None,
    folder: Path | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Runs, resumes or extends a study, given as a spec, a preset's name or a file.

    `model`, `data`, `train`, `sampler` and `pruner` replace the spec's with objects. Relative paths are looked for in
    `folder`. Setting `stop` ends the study early; without one, SIGINT and SIGTERM do, and then take their usual effect.

    Bad input raises `InputError` before Ray starts. A study that fails later is returned with its state and reason.
    """
    restore_home()
    if isinstance(spec, str | Path):
        spec, own_folder = read_content(spec)
        folder = folder or own_folder
    folder = Path(folder or Path.cwd())
    spec, given = with_objects(spec, folder, model, data, train)
    import_ray = partial(import_module, "paceline.search.cluster.fleet")  # a training function may do without it
    with closing(UserProcess(stop) if spec.train else UserProcess(stop, import_ray)) as process:
        problem, studies = check(spec, folder, process, given), Studies()
        with suppress(UnknownStudy):
            await_vacancy(studies.get(spec.name))
        study = studies.admit(problem.space.spec)
        if not _has_trained(study):
            study.set("origin", problem.origin())
        if spec.warm_start and study.record().warm_start is None:
            study.set("warm_start", _best_settings(studies.get(spec.warm_start), problem))
        with _stopping(stop) as event, notebook.live(spec.name):
            state, reason = Driver(study, problem, event).drive(sampler, pruner)
    return Result(summarise(study).model_copy(update={"state": state, "reason": reason}), study)


def check(
    spec: StudySpec, folder: Path, process: UserProcess | None = None, given: Given = NOTHING
) -> Problem | OwnProblem:
    """Raises `InputError` unless the spec suits its model, its data and any stored study of its name."""
    if sys.platform != "linux":
        raise InputError("studies run on Linux only. Use the Docker image, or submit the study to a Linux machine")
    check_address()

    def pose(spec: StudySpec, legacy: bool = False) -> Problem | OwnProblem:
        if spec.train:
            return OwnProblem.of(spec, folder, process, given.function)
        return Problem.of(spec, folder, legacy, process, given)

    try:
        stored = Studies().get(spec.name)
    except UnknownStudy:
        return pose(spec)
    if stored.is_void() and stored.spec != spec:
        return pose(spec)
    extends(stored.spec, spec)  # refuses a changed spec before the data is read
    origin = stored.record().origin
    legacy = origin is not None and origin.from_first_release and _has_trained(stored)
    problem = pose(continued(stored.spec, spec), legacy)
    check_origin(stored, problem.origin())
    if not spec.train:
        check_kinds(stored.spec, problem.space.spec, problem.space.model)
    return problem


def check_origin(study: Study, origin: Origin) -> None:
    """Scores from other data or other code cannot be compared with the stored ones."""
    stored = study.record().origin or origin
    source = "code or data in its function" if study.spec.train else "model's source"
    for then, now, what in ((stored.data, origin.data, "data"), (stored.code, origin.code, source)):
        if not same_code(then, now) and _has_trained(study):
            raise Conflict(
                f"study {study.name} began with other {what} (fingerprint {then:.12}, now {now:.12}). "
                "Restore it, or use a new name"
            )


def _has_trained(study: Study) -> bool:
    return any(trial.state != "failed" for trial in study.trials() if trial.finished or trial.rungs) or any(
        (study.store / "checkpoints").names()
    )


def _best_settings(earlier: Study, problem: Problem | OwnProblem) -> list[dict[str, Any]]:
    """The earlier study's best settings that lie in this study's space."""
    spec = earlier.spec
    fitting = (problem.space.restrict(spec.values(trial.params)) for trial in ranked(earlier.trials(), spec))
    distinct = {tuple(values.items()): values for values in fitting if values}
    return list(distinct.values())[:WARM_START_TRIALS]


@contextmanager
def _stopping(stop: threading.Event | None) -> Iterator[threading.Event]:
    if stop is not None or threading.current_thread() is not threading.main_thread():
        yield stop or threading.Event()
        return
    with catch_signals() as (event, received):
        yield event
    if received:
        signal.raise_signal(received[0])


@contextmanager
def catch_signals() -> Iterator[tuple[threading.Event, list[int]]]:
    """SIGINT and SIGTERM set the event, and are listed."""
    event, received = threading.Event(), []

    def note(number: int, frame: object) -> None:
        received.append(number)
        event.set()

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield event, received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Calls a Tune function or steps a Trainable class, and keeps its checkpoints.

Ray's private names are used here as well as in `cluster/ray_internals.py`: Tune has no public way to receive a report.
"""

import inspect
import io
import json
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.train._internal import session as ray_session
from ray.tune.registry import _ParameterRegistry
from ray.tune.result import AUTO_RESULT_KEYS

from paceline.search.worker.own.session import Ended, Session, numbers

CHECKPOINT = "checkpoint"  # the latest one's folder, within the trial's
STATE = ".paceline.json"  # beside its files in the store
CHECKPOINT_SHARE = 0.1  # of the time, at most, goes to storing them
CLASS_SECONDS = 3.0  # between the checkpoints of a class that does not ask for any
_NO_METRICS = {*AUTO_RESULT_KEYS, "config", "done", "should_checkpoint", "perf"}


def call(trainable: Any, session: Session, stop: Mapping[str, float]) -> None:
    trial = ray_session._session = _TuneSession(session, stop)  # type: ignore[assignment]
    try:
        (_step if inspect.isclass(trainable) else _call)(trainable, trial)
    finally:
        ray_session._session = None


def dumps(function: Any) -> bytes:
    """Pickles it for a process that has no Ray, with the values that `tune.with_parameters` has put in this one's."""

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, _ParameterRegistry):
                return super().reducer_override(value)
            held = {name: ray.get(reference) for name, reference in value.references.items()}
            return _ParameterRegistry, (), {"to_flush": held | value.to_flush}

    Pickler(content := io.BytesIO()).dump(function)
    return content.getvalue()


def _call(function: Callable[..., Any], trial: _TuneSession) -> None:
    output = function(trial.config)
    if inspect.isgenerator(output):
        for each in output:
            trial.report(trial.session.named(each))
    elif trial.session.curve:
        trial.session.note(trial.session.named(output))
    else:
        trial.session.report(trial.session.named(output))


def _step(kind: type[tune.Trainable], trial: _TuneSession) -> None:
    def use_folder(self: Any) -> None:
        self._logdir = trial.trial_dir

    about = {name: getattr(trial, name) for name in ("trial_id", "trial_name", "trial_resources")}
    trainable = type(kind.__name__, (kind,), about | {"_setup_logdir": use_folder})(trial.config)
    saves, saved = kind.save_checkpoint is not tune.Trainable.save_checkpoint, time.monotonic()
    try:
        if trial.loaded_checkpoint:
            trainable.restore(trial.loaded_checkpoint)
            trainable._iteration = trial.iteration
        while True:
            result = trainable.train()
            due = result.get("should_checkpoint") or time.monotonic() - saved > CLASS_SECONDS
            if saves and (due or trial.is_last(result, trial.iteration + 1)):
                with tempfile.TemporaryDirectory() as folder:
                    trial.report(result, trainable.save(folder).checkpoint)
                saved = time.monotonic()
            else:
                trial.report(result)
    finally:
        trainable.stop()


class _TuneSession:
    """What `tune.report`, `tune.get_checkpoint` and `tune.get_context` turn to."""

    world_rank = local_rank = node_rank = world_size = local_world_size = None

    def __init__(self, session: Session, stop: Mapping[str, float]) -> None:
        job = session.job
        self.session, self.config, self._stop = session, job.config, stop
        self.experiment_name, self.trial_id, self.trial_name = job.study, job.key, f"{job.study}_{job.key}"
        self.trial_dir, self.trial_resources = str(job.folder), tune.PlacementGroupFactory([job.resources])
        self.iteration, self._started, self._next_save = 0, time.monotonic(), 0.0
        self._folder = job.folder / CHECKPOINT
        self.loaded_checkpoint = self._restore()

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
        session, self.iteration = self.session, self.iteration + 1
        named = (*session.job.signs, *session.job.constrained)
        counted = self._counters(self.iteration) | dict(metrics)
        session.report({name: value for name, value in counted.items() if name not in _NO_METRICS or name in named})
        if checkpoint:
            self._keep(checkpoint)
        if self.is_last(metrics, self.iteration):
            raise Ended("complete")
        if session.should_prune():
            raise Ended("pruned")

    def is_last(self, metrics: Mapping[str, Any], iteration: int) -> bool:
        values = dict(numbers(self._counters(iteration) | dict(metrics)))
        return bool(values.get("done")) or any(
            name in values and values[name] >= end for name, end in self._stop.items()
        )

    def _counters(self, iteration: int) -> dict[str, float]:
        return {"training_iteration": iteration, "time_total_s": time.monotonic() - self._started}

    def _keep(self, checkpoint: Any) -> None:
        job = self.session.job
        with checkpoint.as_directory() as source:
            if Path(source).resolve() != self._folder.resolve():
                copy = job.folder.with_name(CHECKPOINT + ".partial")
                shutil.copytree(source, copy, ignore=self._links, dirs_exist_ok=True)
                self._clear()
                copy.rename(self._folder)
        self.loaded_checkpoint = tune.Checkpoint.from_directory(self._folder)
        if job.checkpoints and (start := time.monotonic()) >= self._next_save:
            content = io.BytesIO()
            with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
                archive.writestr(STATE, json.dumps({"iteration": self.iteration, "curve": self.session.curve}))
                for path in self._folder.rglob("*"):
                    archive.write(path, path.relative_to(self._folder))
            job.checkpoints.put(job.key, content.getvalue())
            self._next_save = start + (time.monotonic() - start) / CHECKPOINT_SHARE

    def _links(self, folder: str, names: list[str]) -> list[str]:
        """A function may give its whole folder as the checkpoint."""
        whole = Path(folder).resolve() == self._folder.parent.resolve()
        return [name for name in names if whole and (name == CHECKPOINT or Path(folder, name).is_symlink())]

    def _clear(self) -> None:
        if self._folder.is_symlink():  # to a folder of that name in the user's project
            self._folder.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _restore(self) -> Any:
        job = self.session.job
        if not (job.checkpoints and (content := job.checkpoints.get(job.key))):
            return None
        self._clear()
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                state = json.loads(archive.read(STATE))
                archive.extractall(self._folder, [name for name in archive.namelist() if name != STATE])
        except zipfile.BadZipFile, KeyError:
            print("paceline: the checkpoint is damaged, so the trial starts again")
            self._clear()
            return None
        self._folder.mkdir(exist_ok=True)
        self.iteration = state["iteration"]
        self.session.restore(state["curve"])
        return tune.Checkpoint.from_directory(self._folder)

"""The studies in a storage: finding, admitting, reading, stopping and deleting them. Imports neither torch nor Ray."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from uuid import uuid4

import optuna
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from paceline.models.errors import InputError, nearest
from paceline.search.errors import Conflict
from paceline.search.spec.changes import continued, extends, from_storage
from paceline.search.spec.study_spec import StudySpec, problems
from paceline.search.storage.backends import open_storage, storage_location
from paceline.search.storage.file_store import Store
from paceline.search.storage.record import FORMAT, Identity, StudyRecord
from paceline.search.storage.status import Status
from paceline.search.storage.trials import Trial

INTERRUPTED = "interrupted: its driver died. Run it again to go on"
LIVE_CURVES = "live-curves.json"

type Curve = dict[str, list[float | None]]  # by metric, from epoch 1


class UnknownStudy(InputError):
    pass


class Study:
    """A handle on a stored study. Every call reads the storage as it is now."""

    def __init__(self, studies: Studies, name: str, key: int) -> None:
        self.name, self._key, self._studies = name, key, studies
        self._ended: dict[int, Trial] = {}
        self._read: tuple[Mapping[str, Any], StudyRecord] | None = None

    @cached_property
    def _opened(self) -> tuple[BaseStorage, int]:
        self.attrs()
        return self._studies.catalogue.open(self._key)

    @property
    def storage(self) -> BaseStorage:
        """With `study_id`, for the trials. Opening it reads them all."""
        return self._opened[0]

    @property
    def study_id(self) -> int:
        return self._opened[1]

    @property
    def revision(self) -> int | None:
        return self._studies.catalogue.revision(self._key)

    def record(self) -> StudyRecord:
        attrs, read = self.attrs(), self._read
        if not read or read[0] != attrs:
            read = self._read = attrs, self._parse(StudyRecord, "record", StudyRecord.of, attrs)
        return read[1]

    def attrs(self) -> Mapping[str, Any]:
        """The record as the storage holds it."""
        try:
            attrs = self._studies.catalogue.attrs(self._key)
        except KeyError:
            raise UnknownStudy(f"study {self.name} was deleted") from None
        if attrs.get("format", FORMAT) > FORMAT:
            raise Conflict(f"study {self.name} has format {attrs['format']}; upgrade paceline, which reads {FORMAT}")
        return attrs

    def set(self, key: str, value: Any) -> None:
        """Writes one field of the record."""
        plain = value.model_dump(mode="json") if isinstance(value, BaseModel) else value
        self._studies.catalogue.set(self._key, key, plain)

    def sync(self) -> None:
        self._studies.catalogue.sync()

    @property
    def spec(self) -> StudySpec:
        return self._parse(StudySpec, "spec", from_storage, self.record().spec)

    def _parse[M: BaseModel](self, kind: type[M], name: str, parse: Callable[[Any], M], content: Any) -> M:
        try:
            return parse(content)
        except ValidationError as error:
            field, cause = problems(error, kind)[0]
            raise Conflict(
                f"study {self.name} has a {name} that this paceline cannot read ({field}: {cause})"
            ) from None

    @property
    def store(self) -> Store:
        return self._studies.store / "studies" / self.record().identity.id

    @property
    def model_store(self) -> Store | None:
        """The folder of the winner, as `Predictor.save` wrote it."""
        result = self.record().result
        return self.store / result.model if result and result.model else None

    def status(self) -> Status:
        status = self.record().status or Status()
        return status.ended("failed", INTERRUPTED) if status.driver and not status.driven else status

    def set_status(self, status: Status) -> None:
        self.set("status", _stamped(status))

    def beat(self, status: Status) -> None:
        """For a driver that has called `set_status`: its progress since, of which no history is kept."""
        self._studies.catalogue.beat(self._key, _stamped(status))

    def trials(self) -> list[Trial]:
        """All trials by number. A trial that has ended is the same object in every call."""
        spec, status = self.spec, self.status()
        trials = []
        for frozen in self.storage.get_all_trials(self.study_id, deepcopy=False):
            trial = self._ended.get(frozen.number) or Trial.of(frozen, spec)
            if frozen.state.is_finished():
                self._ended[frozen.number] = trial
            elif not status.driven:
                trial = replace(trial, state="waiting")
            elif live := status.running.get(trial.number):
                trial = replace(trial, epochs=live[0], value=live[1])
            trials.append(trial)
        return trials

    def live_curves(self) -> dict[int, Curve]:
        """Of the trials that were running a few seconds ago, or when the last driver ended."""
        try:
            return {int(number): curve for number, curve in json.loads(self.store.get(LIVE_CURVES) or b"").items()}
        except ValueError:
            return {}

    def set_live_curves(self, curves: Mapping[int, Curve]) -> None:
        self.store.put(LIVE_CURVES, to_json(curves, inf_nan_mode="null"))

    def is_void(self) -> bool:
        """Whether it failed before it had learnt anything, so that another spec may take its name."""
        return self.status().state == "failed" and all(t.state in ("failed", "skipped") for t in self.trials())

    def optuna(self) -> optuna.Study:
        return optuna.load_study(study_name=self.name, storage=self.storage)

    def request_stop(self) -> None:
        """Its driver, wherever it runs, stops within a heartbeat."""
        status = self.status()
        if status.driver:
            self.set("stop", status.driver.token)
        elif status.state == "queued":
            self.set_status(status.ended("stopped"))

    def check_unneeded(self) -> None:
        """Raises while another study has yet to read its warm start from this one."""
        for other in self._studies.all():
            try:
                record, failed = other.record(), other.status().state == "failed"
            except InputError:  # deleted meanwhile, or of a newer format
                continue
            if record.spec.get("warm_start") == self.name and record.warm_start is None and not failed:
                raise Conflict(
                    f"study {other.name} warm-starts from {self.name}, and has yet to read it. "
                    f"Let {other.name} start, or delete it first"
                )

    def delete(self) -> None:
        if self.status().driven:
            raise Conflict(f"study {self.name} is running; stop it first")
        self.check_unneeded()
        self._erase()

    def _erase(self) -> None:
        store = self.store
        self._studies.catalogue.delete(self._key)
        store.clear()


def _stamped(status: Status) -> dict[str, Any]:
    return status.model_dump(mode="json", exclude_defaults=True) | {"beat": time.time()}


class Studies:
    def __init__(self, location: str | None = None, store: Store | None = None) -> None:
        self.catalogue = open_storage(location or storage_location())
        self.store = store or Store.configured()
        self._handles: dict[tuple[int, str], Study] = {}

    def all(self) -> list[Study]:
        """Oldest first. Optuna studies that paceline did not make are left out."""
        return [study for name, key in self.catalogue.names().items() if (study := self._handle(name, key))]

    def get(self, name: str) -> Study:
        with suppress(KeyError):
            if study := self._handle(name, self.catalogue.find(name)):
                return study
        names = [study.name for study in self.all()]
        raise UnknownStudy(f"no study is named {name!r}; {nearest(name, names) if names else 'there are none yet'}")

    def admit(self, spec: StudySpec) -> Study:
        """Creates the study, or finds it again and extends it. Any other change is a `Conflict`, unless it is void."""
        void = None
        with suppress(UnknownStudy):
            study = self.get(spec.name)
            if study.is_void() and study.spec != spec:
                void = study
            else:
                if extends(study.spec, spec):
                    if study.status().driven:
                        raise Conflict(f"study {spec.name} is running; stop it before extending it")
                    study.set("spec", continued(study.spec, spec))
                return study
        if spec.warm_start:
            try:
                self.get(spec.warm_start)
            except UnknownStudy as error:
                raise InputError(f"warm_start: {error}") from None
        if void:
            void._erase()
        directions = [StudyDirection.MAXIMIZE if spec.sign(n) < 0 else StudyDirection.MINIMIZE for n in spec.objective]
        self.catalogue.create(spec.name, directions)
        study = Study(self, spec.name, self.catalogue.find(spec.name))
        # One that was there is another program's, or ours from a creation that was cut short.
        storage, study_id = study.storage, study.study_id
        if storage.get_n_trials(study_id) or storage.get_study_directions(study_id) != directions:
            raise Conflict(f"name: another Optuna study in this storage is named {spec.name}")
        study.set("format", FORMAT)
        study.set("identity", Identity(id=f"{spec.name}-{uuid4().hex[:12]}", created=time.time()))
        study.set("spec", spec)  # last: it marks the study as whole
        study.sync()
        return self.get(spec.name)

    def _handle(self, name: str, key: int) -> Study | None:
        try:
            attrs = self.catalogue.attrs(key)
            identity = attrs["spec"] and attrs["identity"]["id"]
        except KeyError:
            return None
        return self._handles.setdefault((key, identity), Study(self, name, key))

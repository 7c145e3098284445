"""Opens Optuna's storage, which holds the truth about every study: a database, or a journal file."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.study import StudyDirection

from paceline.models.home import home
from paceline.search.storage import journal
from paceline.search.storage.file_store import Store
from paceline.search.storage.journal import Journal
from paceline.search.storage.writing import study_ids


def storage_location() -> str:
    return os.environ.get("PACELINE_STORAGE") or str(home() / "optuna.log")


class Database:
    """The studies of any Optuna storage, by their ids. An id or a name that is not there raises `KeyError`."""

    def __init__(self, storage: BaseStorage) -> None:
        self._storage = storage

    def names(self) -> dict[str, int]:
        return study_ids(self._storage)

    def find(self, name: str) -> int:
        return self._storage.get_study_id_from_name(name)

    def attrs(self, study: int) -> Mapping[str, Any]:
        return self._storage.get_study_user_attrs(study)

    def set(self, study: int, key: str, value: Any) -> None:
        self._storage.set_study_user_attr(study, key, value)

    def beat(self, study: int, status: dict[str, Any]) -> None:
        """Replaces the attribute `status` of a study whose driver stays the same, and keeps no history of it."""
        self.set(study, "status", status)

    def open(self, study: int) -> tuple[BaseStorage, int]:
        """A storage that holds the study's trials, and the study's id in it."""
        return self._storage, study

    def revision(self, study: int) -> int | None:
        """Changes with any trial of the study, where that can be told without reading them."""
        return None

    def create(self, name: str, directions: Sequence[StudyDirection]) -> None:
        """Unless there is one of that name."""
        with suppress(optuna.exceptions.DuplicatedStudyError):
            self._storage.create_new_study(directions, name)

    def delete(self, study: int) -> None:
        self._storage.delete_study(study)

    def sync(self) -> None:
        pass


class JournalFile(Database):
    """A journal only grows, so a driver's heartbeat goes to a file of its own, in a folder beside the journal."""

    def __init__(self, path: Path) -> None:
        self._journal, self._beats = _journal(path), Store(f"{path}.live")

    def names(self) -> dict[str, int]:
        return self._journal.names()

    def find(self, name: str) -> int:
        return self.names()[name]

    def attrs(self, study: int) -> Mapping[str, Any]:
        attrs = self._journal.attrs(study)
        if not (token := _driver(attrs)):
            return attrs
        try:
            return attrs | {"status": json.loads(self._beats.get(token) or b"")}
        except ValueError:  # the driver has yet to beat, or has ended since the journal was read
            return self._journal.attrs(study)

    def set(self, study: int, key: str, value: Any) -> None:
        before = self._journal.attrs(study)
        self._write(journal.SET_ATTR, study_id=study, user_attr={key: value})
        if key == "status":
            self._forget_beat(before)

    def beat(self, study: int, status: dict[str, Any]) -> None:
        self._beats.put(status["driver"]["token"], json.dumps(status).encode())

    def open(self, study: int) -> tuple[BaseStorage, int]:
        return JournalStorage(_StudyLines(self._journal, study, self._entry(study).creator)), 0

    def revision(self, study: int) -> int:
        return self._entry(study).revision

    def create(self, name: str, directions: Sequence[StudyDirection]) -> None:
        if name not in self.names():
            self._write(journal.CREATE_STUDY, uuid4(), study_name=name, directions=directions)

    def delete(self, study: int) -> None:
        self._forget_beat(self._journal.attrs(study))
        self._write(journal.DELETE_STUDY, study_id=study)
        with suppress(OSError):  # such as a disk with no room for the copy. The next deletion tries again
            self._journal.compact()

    def sync(self) -> None:
        self._journal.sync()

    def _forget_beat(self, attrs: Mapping[str, Any]) -> None:
        if token := _driver(attrs):
            self._beats.delete(token)

    def _entry(self, study: int) -> journal.Entry:
        if not (entry := self._journal.entry(study)):
            raise KeyError(study)
        return entry

    def _write(self, operation: int, writer: object = "", **fields: Any) -> None:
        self._journal.append([{"op_code": operation, "worker_id": str(writer), **fields}])


def _driver(attrs: Mapping[str, Any]) -> str | None:
    """The token of the driver that wrote the study's status."""
    return (attrs.get("status", {}).get("driver") or {}).get("token")


class _StudyLines(BaseJournalBackend):
    """One study of a journal, as a journal of its own."""

    def __init__(self, whole: Journal, study: int, creator: str) -> None:
        self._journal, self._study, self._creator = whole, study, creator

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        return self._journal.records(self._study, self._creator, log_number_from)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        if not (entry := self._journal.entry(self._study, self._creator)):
            raise KeyError("the study was deleted")
        ids = {"study_id": [self._study], "trial_id": entry.trials}
        self._journal.append([log | {key: ids[key][log[key]] for key in ids.keys() & log.keys()} for log in logs])


_journal = lru_cache(4)(Journal)  # so that a process indexes a file once


def open_storage(location: str) -> Database:
    """A database for a URL, else a journal file."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if "://" not in location:
        return JournalFile(Path(location).expanduser().resolve())
    url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", location)
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.startswith("sqlite"):
        options = {"connect_args": {"timeout": 60}}
    database = RDBStorage(url, engine_kwargs=options)
    if url.startswith("sqlite"):
        with database.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # so that no reader can lock the study out
    return Database(optuna.storages.get_storage(database))

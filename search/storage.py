"""Opens Optuna's storage, which holds the truth about every study."""

import fcntl
import json
import os
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from paceline.models.home import home


def redact(text: str) -> str:
    """Hides the passwords of any addresses in a text that may be shown or stored."""
    text = re.sub(r"(://[^/\s:@]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)\b(password|token|secret)=[^\s&'\"]+", r"\1=***", text)


def storage_location() -> str:
    return os.environ.get("PACELINE_STORAGE") or str(home() / "optuna.log")


class Journal(JournalFileBackend):
    """Optuna's journal file, made safe to kill.

    The kernel holds the writers' lock, so it ends with its holder. A line that a kill or a full disk cut short is
    removed before the next is written. Readers take no lock.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(str(path))
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode()
        with self._path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # until it is closed
            whole = size = file.seek(0, os.SEEK_END)
            while whole and b"\n" not in (tail := os.pread(file.fileno(), min(whole, 4096), max(whole - 4096, 0))):
                whole -= len(tail)
            if whole:
                whole -= len(tail) - tail.rindex(b"\n") - 1
            if whole < size:
                file.truncate(whole)
                file.seek(whole)
            file.write(lines)

    def read_logs(self, log_number_from: int) -> Generator[dict[str, Any]]:
        if self._log_number_offset.get(log_number_from) != self._path.stat().st_size:
            yield from super().read_logs(log_number_from)

    def sync(self) -> None:
        """Makes what was written outlive the machine. Appending alone outlives any process."""
        with self._path.open("rb") as file:
            os.fsync(file.fileno())


def open_storage(location: str) -> BaseStorage:
    """A database for a URL, else a journal file."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if "://" not in location:
        return JournalStorage(Journal(Path(location).expanduser().absolute()))
    url = re.sub(r"^postgres(ql)?://", "postgresql+psycopg://", location)
    options: dict[str, Any] = {"pool_pre_ping": True}
    if url.startswith("sqlite"):
        options = {"connect_args": {"timeout": 60}}
    database = RDBStorage(url, engine_kwargs=options)
    if url.startswith("sqlite"):
        with database.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # so that no reader can lock the study out
    return optuna.storages.get_storage(database)


def sync(storage: BaseStorage) -> None:
    if isinstance(storage, JournalStorage) and isinstance(storage._backend, Journal):
        storage._backend.sync()

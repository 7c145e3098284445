"""A server in a process of its own, which outlives a service that is killed so that the next one can adopt it.

A resident records its process and address in `serve/NAME.json` under the home folder. It ends on SIGTERM, or once it
has been idle for a while with no service holding `serve/lock`.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from paceline.models.home import home

LOOK_EVERY, LINGER, START_LIMIT = 5.0, 60.0, 300.0  # seconds


class StartError(Exception):
    pass


def folder() -> Path:
    path = home() / "serve"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def service_lock() -> FileLock:
    return FileLock(folder() / "lock")


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def await_end(processes: Iterable[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        while is_alive(process) and time.monotonic() < deadline:
            time.sleep(0.05)


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    await_end(processes, 5)


class Resident:
    """The service's handle on `python -m paceline.api.embedded.NAME`. The caller holds the service lock."""

    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self.log, self._record = folder() / f"{name}.log", folder() / f"{name}.json"
        self._child: subprocess.Popen[bytes] | None = None
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            record = json.loads(self._record.read_text())
            self._process = psutil.Process(record["pid"])
            if abs(self._process.create_time() - record["born"]) < 2 and self.alive:
                return
        self._record.unlink(missing_ok=True)
        with self.log.open("wb") as log:
            # In its own session, so that Ctrl-C reaches the service alone, which first stops the studies.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.{name}"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._process = psutil.Process(self._child.pid)

    @property
    def alive(self) -> bool:
        return is_alive(self._process)

    def address(self) -> str:
        """Waits until the resident has one."""
        deadline = time.monotonic() + START_LIMIT
        while not self._record.exists():
            if not self.alive or time.monotonic() > deadline:
                raise StartError(f"{self._record.stem} did not start; see {self.log}")
            time.sleep(0.1)
        return json.loads(self._record.read_text())["address"]

    def end(self) -> None:
        with suppress(psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
            self._process.terminate()
            await_end([self._process], 20)
            kill(family)
        if self._child:
            self._child.wait()
        self._record.unlink(missing_ok=True)


def reside(name: str, address: str, ending: threading.Event, is_busy: Callable[[], bool] = lambda: False) -> None:
    """The resident's side: announces itself, and returns when it should end."""
    record, draft = folder() / f"{name}.json", folder() / f"{name}.draft"
    draft.write_text(json.dumps({"pid": os.getpid(), "born": psutil.Process().create_time(), "address": address}))
    draft.replace(record)
    lock, needed = service_lock(), time.monotonic()
    while not ending.wait(LOOK_EVERY) and record.exists():
        try:
            lock.acquire(timeout=0)
            lock.release()
            if is_busy():  # asked only once the service has gone
                needed = time.monotonic()
            with lock.acquire(timeout=0):
                if time.monotonic() - needed > LINGER:
                    record.unlink()  # under the lock, so that no service adopts a resident that is leaving
                    return
        except Timeout:
            needed = time.monotonic()

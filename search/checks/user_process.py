"""Runs functions that call a user's code in a process of their own, so that its crashes and hangs spare the driver."""

import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from paceline.models.activity import doing
from paceline.models.errors import InputError, one_line
from paceline.search.errors import StudyFailed
from paceline.search.imports import collect_seldom
from paceline.search.worker.watchdog import FIRST, Watchdog, post_mortem, stall_seconds

POLL = 0.1  # seconds


class Died(InputError):
    """The message is how."""


class UserProcess:
    """It starts at the first call, and again after it has died. Setting `stop` raises `KeyboardInterrupt` in a call.

    This process runs `meanwhile` during each call. The first takes seconds, for its imports.
    """

    def __init__(self, stop: threading.Event | None = None, meanwhile: Callable[[], object] = lambda: None) -> None:
        self._stop, self._stall, self._meanwhile = stop or threading.Event(), stall_seconds(), meanwhile
        self._child: tuple[subprocess.Popen[bytes], Connection, Path] | None = None

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        if self._child and self._child[0].poll() is not None:
            self.close()
        child, line, record = self._child = self._child or self._start()
        try:
            line.send((function, arguments))
            self._meanwhile()
            held = 0.0  # seconds for which its watchdog has been unable to run
            while not line.poll(POLL) and child.poll() is None and held < FIRST * self._stall:
                if self._stop.is_set():
                    self.close()
                    raise KeyboardInterrupt
                held = held + POLL if (trace := record.with_suffix(".trace")).exists() and trace.stat().st_size else 0
            if not line.poll():
                raise EOFError
            failed, value = line.recv()
        except EOFError, ConnectionError:
            child.kill()
            code, fault = child.wait(), post_mortem(record).fault
            self.close()
            ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise Died(fault or f"its process {ending}") from None
        if failed:
            raise value
        return value

    def close(self) -> None:
        if self._child:
            (child, line, record), self._child = self._child, None
            with child, line:
                child.kill()
            shutil.rmtree(record.parent, ignore_errors=True)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection, Path]:
        record = Path(tempfile.mkdtemp(prefix="paceline-"), "user")
        ours, theirs = socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(record)],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output may be JSON
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the driver's to answer
            )
        return child, Connection(ours.detach()), record


def _serve(line: Connection, record: Path) -> None:
    driver = os.dup(0)  # the end of this pipe says that the driver is gone
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def leave_with_the_driver() -> None:
        if select.select([driver], [], [], 0)[0]:
            shutil.rmtree(record.parent, ignore_errors=True)
            os._exit(0)

    Watchdog(record, stall_seconds(), leave_with_the_driver)
    for number in count():
        try:
            request = line.recv_bytes()
        except EOFError, ConnectionError:
            threading.Event().wait()
        try:
            with doing(f"call {number}"):
                function, arguments = pickle.loads(request)  # which loads a model's source
                line.send((False, function(*arguments)))
        except Exception as error:
            known = isinstance(error, InputError | StudyFailed | OSError)
            line.send((True, error if known else InputError(f"model: {one_line(error)}")))


if __name__ == "__main__":
    collect_seldom()
    _serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))

"""The worker's handle on the process in which a training function runs."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from paceline.search.worker.own.function import Function
from paceline.search.worker.watchdog import FRAMES, IDLE_LOAD


class FunctionProcess:
    def __init__(self, function: Function, tuned: bool, output: Path, variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs, output.open("ab") as file:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", str(__package__), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                pass_fds=[theirs.fileno()],
                env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **os.environ, **variables, "PYTHONPATH": paths},
                start_new_session=True,
            )
        self._line, self.ready = Connection(ours.detach()), False
        self._used, self._looked, self._idle = 0.0, time.monotonic(), 0.0
        self.send((function, tuned))

    def send(self, message: Any) -> None:
        self._idle = 0.0
        with suppress(ConnectionError):  # `receive` tells of its death
            self._line.send(message)

    def receive(self, timeout: float) -> tuple[Any, ...] | None:
        """Raises `EOFError` once it has died."""
        try:
            if self._line.poll(timeout):
                self._idle = 0.0
                return self._line.recv()
        except OSError:
            raise EOFError from None
        if self._child.poll() is not None:  # a process that it forked still holds the line
            raise EOFError
        return None

    def idle_seconds(self) -> float:
        """For which it has said nothing, and neither it nor any child of it has computed."""
        if (passed := time.monotonic() - self._looked) >= 1:
            before, self._used, self._looked = self._used, 0.0, time.monotonic()
            with suppress(psutil.Error):
                first = psutil.Process(self._child.pid)
                self._used = sum(sum(each.cpu_times()[:4]) for each in (first, *first.children(recursive=True)))
            self._idle = self._idle + min(passed, 2) if abs(self._used - before) < IDLE_LOAD * passed / 2 else 0.0
        return self._idle

    def dump_stack(self) -> None:
        """To its output."""
        self._child.send_signal(signal.SIGUSR1)
        time.sleep(0.1)

    def end(self) -> str:
        """Returns how it ended."""
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        with self._child, self._line:
            code = self._child.wait()
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


def last_stack(output: bytes) -> str:
    """The end of a sentence: where faulthandler last found the process, if it did."""
    _, found, text = output.decode(errors="replace").rpartition("Stack (most recent call first):")
    frames = re.findall(r'File "(.+)", line (\d+) in (.+)', text) if found else []
    places = [f"{Path(file).name}, line {n}, in {name}" for file, n, name in frames if not _is_plumbing(file)]
    return f", at {' < '.join(places[:FRAMES])}" if places else ""


def _is_plumbing(file: str) -> bool:
    return any(part in file for part in ("/worker/own/", "/torch/nn/modules/module", "<frozen"))

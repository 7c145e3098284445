"""The driver's handle on a study's mirror.

The mirror has a process of its own, so that MLflow's slow import, its outages and its global state never touch the
search. A line on its standard input asks it to finish by that Unix time, and the end of that input ends it. Once asked,
it answers with lines: PROGRESS any number of times, then DONE or the reason why MLflow is behind.
"""

import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from paceline.models.home import home

PROGRESS, DONE, LATE = ".", "done", "the mirror ran out of time"
STALL = 120.0  # seconds without progress after which even an unlimited wait ends
GRACE = 2.0  # seconds that a stop leaves for closing the runs: `ray job stop` kills after 3

_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # repeating a request that may have arrived would make a second run
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",  # it would copy files of the working directory into the model
    "OMP_NUM_THREADS": "1",
}


class MirrorProcess:
    """Starts following the study `name`, in the storage and the MLflow that the environment names."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._environment = _DEFAULTS | dict(os.environ) | _SETTINGS | {"PACELINE_HOME": str(home())}
        self._process, self._finishing = self._start(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _start(self) -> subprocess.Popen[bytes]:
        # Ctrl-C and `ray job stop` signal the driver's children too, and the mirror must outlast them to close its
        # runs. A child inherits the signal mask, which protects it from its first instruction on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "paceline.search.tracking", self._name, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                bufsize=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _revive(self) -> None:
        if self._process.poll() is not None:
            with self._process:
                self._process = self._start()

    def _watch(self) -> None:
        while not self._finishing.wait(1):
            if (self._process.poll() or 0) < 0:  # killed, as for want of memory
                self._revive()

    def finish(self, timeout: float | None, stop: threading.Event | None = None) -> str | None:
        """Lets the mirror catch up, then ends it. Call it once, after the study's final status is stored.

        Waits at most `timeout` seconds, or with None for as long as the mirror makes progress. Setting `stop`
        meanwhile leaves it two more. Returns None, or one line that says why MLflow is behind.
        """
        heard = time.time()
        deadline, told = heard + (math.inf if timeout is None else timeout), None
        self._finishing.set()
        self._watcher.join()
        self._revive()
        with self._process as process:
            assert process.stdin and process.stdout
            answers = select.poll()
            answers.register(process.stdout, select.POLLIN)
            try:
                while (left := min(deadline, heard + STALL) - time.time()) > 0:
                    if stop and stop.is_set():
                        deadline = min(deadline, time.time() + GRACE)
                    if told != deadline:
                        with suppress(BrokenPipeError):
                            process.stdin.write(f"{(told := deadline)}\n".encode())
                    if answers.poll(1000 * min(left, 0.1)):
                        answer, heard = process.stdout.readline().decode().strip(), time.time()
                        if answer != PROGRESS:
                            return None if answer == DONE else answer or "the mirror's process died"
                return LATE
            finally:
                process.kill()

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
import time
from contextlib import suppress

from paceline.models.home import home

PROGRESS, DONE, LATE = ".", "done", "the mirror ran out of time"
STALL = 120.0  # seconds without progress after which even an unlimited wait ends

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
        self._process = self._start()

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

    def finish(self, timeout: float | None) -> str | None:
        """Lets the mirror catch up, then ends it. Call it once, after the study's final status is stored.

        Waits at most `timeout` seconds, or with None for as long as the mirror makes progress. Returns None, or one
        line that says why MLflow is behind.
        """
        deadline = time.time() + (math.inf if timeout is None else timeout)
        if self._process.poll() is not None:  # something killed it on the way
            with self._process:
                self._process = self._start()
        with self._process as process:
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(f"{deadline}\n".encode())
                answers = select.poll()
                answers.register(process.stdout, select.POLLIN)
                while answers.poll(1000 * max(0, min(STALL, deadline - time.time()))):
                    answer = process.stdout.readline().decode().strip()
                    if answer != PROGRESS:
                        return None if answer == DONE else answer or "the mirror's process died"
                return LATE
            finally:
                process.kill()

"""A training function's workers on this machine's cores alone.

Each function has a process of its own anyway, so here Ray would add only the seconds that it takes to start.
"""

import os
import queue
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

from paceline.search.checks.own_problem import OwnProblem
from paceline.search.cluster.events import EventSource
from paceline.search.cluster.placement import asked_device, place
from paceline.search.errors import StudyFailed
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store
from paceline.search.worker.messages import IDLE_SECONDS, REPORT_SECONDS, Reply
from paceline.search.worker.own.training import OwnTraining

GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def suffices(spec: StudySpec) -> bool:
    """Whether there is neither a cluster nor a GPU for Ray to share out."""
    cluster = os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    device = asked_device(spec)
    return not (cluster or device == "gpu" or (device == "auto" and any(Path(gpu).exists() for gpu in GPU_DEVICES)))


class LocalFleet(EventSource):
    """As `Fleet`, with a thread for each worker."""

    def __init__(self, problem: OwnProblem, store: Store) -> None:
        from joblib import cpu_count  # it heeds a container's quota

        super().__init__()
        self._problem, self._store, self._closing = problem, store, threading.Event()
        placement = place(problem.space.spec, [{"CPU": cpu_count()}], gpus_may_come=False, fixed=True)
        if not placement.present:
            raise StudyFailed(f"a worker needs {placement.describe()}, which this machine does not have")
        self._events.put(placement)
        self._replies: dict[str, queue.SimpleQueue[Reply | None]] = {
            f"local-{index}/0": queue.SimpleQueue() for index in range(placement.workers)
        }
        self._threads = [
            threading.Thread(target=self._work, args=(name, placement.threads), daemon=True, name=name)
            for name in self._replies
        ]
        for thread in self._threads:
            thread.start()

    def answer(self, replies: dict[str, Reply]) -> None:
        for name, reply in replies.items():
            self._replies[name].put(reply)

    def close(self) -> None:
        self._closing.set()
        for replies in self._replies.values():
            replies.put(None)

    def leave_gpus(self) -> None:
        raise AssertionError("it has none")

    def wait(self, timeout: float) -> None:
        end = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(end - time.monotonic(), 0))

    def _work(self, name: str, threads: int) -> None:
        problem, asked = self._problem, 0.0
        try:
            with closing(OwnTraining(problem.space.spec, problem.function, self._store, False, threads)) as training:
                while not self._closing.is_set():
                    training.train_epoch()
                    if not training.busy or time.monotonic() - asked > REPORT_SECONDS:
                        self._events.put(training.request(name))
                        training.apply(self._replies[name].get() or Reply())
                        asked = time.monotonic()
                        self._closing.wait(0 if training.busy else IDLE_SECONDS)
        except Exception as error:
            self._events.put(error)

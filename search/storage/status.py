"""What a study's driver last said of it, and whether that driver still lives."""

import os
import socket
import time
from functools import cache
from typing import Literal

import psutil
from pydantic import BaseModel

HEARTBEAT, LEASE = 1.0, 20.0  # seconds

StudyState = Literal["queued", "running", "stopped", "finished", "failed"]


@cache
def _machine() -> str:
    """Equal only where process ids mean the same: containers can share a host name."""
    namespace = os.readlink("/proc/self/ns/pid") if psutil.LINUX else ""  # noqa: PTH115
    return f"{socket.gethostname()} {namespace}"


class DriverProcess(BaseModel):
    token: str
    machine: str
    pid: int

    @classmethod
    def this_process(cls, token: str) -> DriverProcess:
        return cls(token=token, machine=_machine(), pid=os.getpid())

    def known_dead(self) -> bool:
        try:
            return self.machine == _machine() and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


class Status(BaseModel):
    state: StudyState = "queued"
    reason: str | None = None  # why it waits, stopped or failed
    phase: Literal["search", "confirm", "refit", "test"] | None = None
    driver: DriverProcess | None = None
    beat: float = 0.0  # Unix time of writing
    elapsed: float = 0.0  # seconds spent running, over all of its drivers
    searched: float = 0.0  # the part of them that counts against a time budget
    epochs: int = 0  # trial-epochs trained
    rate: float = 0.0  # trial-epochs a second, lately
    progress: float = 0.0  # 0 to 1
    time_left: float | None = None  # seconds
    workers: int = 0
    running: dict[int, tuple[int, float | None]] = {}  # by trial: epochs done, and the objective after them
    engine: str | None = None
    notes: list[str] = []

    @property
    def driven(self) -> bool:
        """Whether a live driver holds the study."""
        if self.state not in ("queued", "running") or self.driver is None:
            return False
        return time.time() - self.beat < LEASE and not self.driver.known_dead()

    def ended(self, state: StudyState, reason: str | None = None) -> Status:
        idle: dict[str, object] = {
            "phase": None,
            "driver": None,
            "rate": 0.0,
            "time_left": None,
            "workers": 0,
            "running": {},
        }
        return self.model_copy(update=idle | {"state": state, "reason": reason})

"""What a study's driver last said of it, and whether that driver still lives."""

import os
import socket
import time
from functools import cache
from typing import Literal

import psutil
from pydantic import BaseModel, Field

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


class Activity(BaseModel):
    """What users are shown of a study's progress."""

    state: StudyState = "queued"
    reason: str | None = Field(None, description="Why it waits, stopped or failed")
    phase: Literal["search", "confirm", "refit", "test"] | None = None
    elapsed: float = Field(0.0, description="Seconds spent running, over all of its drivers")
    epochs: int = Field(0, description="Trial-epochs trained")
    rate: float = Field(0.0, description="Trial-epochs a second, lately", examples=[61.5])
    progress: float = Field(0.0, description="From 0 to 1", examples=[0.4])
    time_left: float | None = Field(None, description="Seconds", examples=[240.0])
    workers: int = 0
    engine: str | None = Field(None, examples=["fused"])
    notes: list[str] = Field([], description="What to know about its data, its parameters and its engines")


class Status(Activity):
    driver: DriverProcess | None = None
    beat: float = 0.0  # Unix time of writing
    searched: float = 0.0  # the part of `elapsed` that counts against a time budget
    width: int = 1  # networks that its workers train at once
    running: dict[int, tuple[int, float | None]] = {}  # by trial: epochs done, and the objective after them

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

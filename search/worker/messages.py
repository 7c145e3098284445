"""What the coordinator and its workers say to each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from paceline.search.storage.record import MemberResult, finite
from paceline.search.worker.curves import plain

REPORT_SECONDS = 0.5  # between the requests of a worker, when nothing is urgent
IDLE_SECONDS = 0.2  # and when it has nothing to do
OUTPUTS = "outputs"  # the study's folder of networks' validation outputs, each at its best epoch


@dataclass(frozen=True)
class Assignment:
    """One network to train (a trial, a seed of a leading trial, or a member of the refit), or an ensemble to pick."""

    key: str  # unique in the study; also names its checkpoint
    kind: Literal["trial", "confirm", "ensemble", "refit"]
    values: dict[str, Any]
    seed: int
    rungs: frozenset[int] = frozenset()  # epochs after which it may be pruned
    averaged: frozenset[int] = frozenset()  # epochs whose mean weights are scored; in a refit, exported
    until: int | None = None  # the epoch after which it ends, if not the last of its schedule
    exports: dict[str, str] = field(default_factory=dict)  # files in the store to save it as, each with its head
    apart: bool = False  # it was training as its worker died, and gets a cohort of its own
    # For a training function:
    eager: bool = False  # it may be pruned after any epoch
    offer: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # distributions, each with the value drawn for it


@dataclass
class Deeds:
    """What a training function has done since its last report, besides scoring."""

    steps: list[int | None] = field(default_factory=list)  # of the report's rows. None for a value that it returned
    suggested: dict[str, Any] = field(default_factory=dict)  # distributions
    question: tuple[Any, ...] | None = None  # that it waits on: a case of `OwnSearch.answer`
    # With its end:
    attrs: dict[str, Any] = field(default_factory=dict)
    constraints: dict[str, float] = field(default_factory=dict)
    stops_study: bool = False


@dataclass
class Report:
    key: str
    start: int  # epochs before the first of `curve`. It goes back to 0 when training restarts from a checkpoint
    curve: list[dict[str, float]] = field(default_factory=list)
    end: Literal["complete", "pruned", "diverged", "skipped", "failed"] | None = None
    reason: str | None = None
    retry: bool = False  # it failed, but perhaps through no fault of its own
    pace: float | None = field(default=None, compare=False)  # mean seconds an epoch, beside the worker's other networks
    heads: dict[str, float] = field(default_factory=dict)  # validation error by head, of a confirmation
    picks: list[str] = field(default_factory=list)  # the keys of an ensemble's trials
    deeds: Deeds | None = None

    def result(self) -> MemberResult:
        """For the last report of a network that did not fail."""
        return MemberResult(
            diverged=self.end == "diverged",
            metrics={name: finite(value) for name, value in plain(self.curve[-1] if self.curve else {}).items()},
            heads={name: finite(error) for name, error in self.heads.items()},
            picks=self.picks,
        )


@dataclass(frozen=True)
class Request:
    worker: str
    holding: list[str]  # whatever else the worker was given goes back to waiting
    capacity: int  # how many assignments it wants to hold
    reports: list[Report] = field(default_factory=list)
    epochs: int = 0  # trained since its last request
    engines: frozenset[str] = frozenset()
    notes: frozenset[str] = frozenset()
    pace: float | None = None  # on a CPU, about how many seconds a network's epoch takes
    slots: int | None = None  # how many of its assignments train at once, when it knows
    fatal: str | None = None


@dataclass(frozen=True)
class Reply:
    stop: list[str] = field(default_factory=list)  # ended for good
    forget: list[str] = field(default_factory=list)  # now another worker's
    assignments: list[Assignment] = field(default_factory=list)
    answers: dict[str, Any] = field(default_factory=dict)  # to questions, by key


@dataclass(frozen=True)
class Lost:
    """The worker whose name begins with `actor` died."""

    actor: str
    cause: str
    keys: tuple[str, ...] = ()  # of the networks whose code it was running
    fault: str | None = None  # the crash or the stall, with its stack trace, unless it was killed from outside


@dataclass(frozen=True)
class Pulse:
    """A worker's watchdog is alive. It gets no reply."""

    worker: str
    actor: bytes  # its pickled handle. To open that, the relay would have to import Tune
    node: str
    record: Path  # where on that node the watchdog leaves word
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Unusable:
    """The worker cannot train on its GPU, and takes no more work. It gets no reply."""

    worker: str
    reason: str

"""Passes what a study's fleet reports on to its coordinator."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from paceline.search.cluster.events import Event
from paceline.search.cluster.placement import Placement, asked_device
from paceline.search.driver.estimate import Pace, estimate, warning
from paceline.search.errors import StudyFailed, redact
from paceline.search.stages.coordinator import Coordinator
from paceline.search.storage.status import StudyState
from paceline.search.worker.messages import Lost, Reply, Request, Unusable

MAX_FAILED_STARTS = 6  # times in a row that one Tune actor's process may die before its first request
ARRIVAL_SECONDS = 10.0  # after the first worker, work is kept back this long for those still starting


log = logging.getLogger("paceline")


class Workers:
    """`leave_gpus` is called once no GPU is left that the study can use, unless it has asked for GPUs."""

    def __init__(self, coordinator: Coordinator, leave_gpus: Callable[[], None] = lambda: None) -> None:
        self._coordinator, self._leave_gpus = coordinator, leave_gpus
        self._placement: Placement | None = None
        self._unusable: set[str] = set()  # actors
        self._leaving = False  # the workers on GPUs are being dismissed
        self._timed = False
        self._waiting = "starting"
        self._first_worker: float | None = None  # when it came
        self._failed_starts: Counter[str] = Counter()  # by actor
        self._dead: set[str] = set()

    @property
    def state(self) -> StudyState:
        return "queued" if self._first_worker is None else "running"

    @property
    def reason(self) -> str | None:
        return None if self._coordinator.held else self._waiting

    def serve(self, events: list[Event]) -> dict[str, Reply]:
        """The replies by worker. All that they rest on has been saved."""
        coordinator, replies = self._coordinator, {}
        for event in events:
            match event:
                case Exception():
                    raise event
                case Placement():
                    self._waiting, coordinator.expected_workers = f"waiting for {event.describe()}", event.present
                    self._placement, self._leaving = event, False
                case _ if self._leaving:
                    pass
                case Unusable():
                    self._retire(event)
                case Request() if event.worker not in self._dead:  # news of a death can overtake its last request
                    replies[event.worker] = self._exchange(event)
                case Lost():
                    self._lose(event)
        if self._first_worker and time.monotonic() - self._first_worker > ARRIVAL_SECONDS:
            coordinator.expected_workers = 1
        coordinator.advance()
        coordinator.save()
        return replies

    def _exchange(self, request: Request) -> Reply:
        actor = request.worker.partition("/")[0]
        if request.worker not in self._coordinator.held:
            for earlier in self._processes_of(actor):  # its first request came after the news of its death
                self._coordinator.release(earlier)
        self._first_worker = self._first_worker or time.monotonic()
        if request.epochs:
            del self._failed_starts[actor]
        if request.pace and not self._timed:
            self._timed = True
            self._warn_if_long(request.pace)
        return self._coordinator.exchange(request)

    def _warn_if_long(self, epoch_seconds: float) -> None:
        assert self._placement
        search, space = self._coordinator.search, self._coordinator.space
        estimated = estimate(
            space, Pace(epoch_seconds), self._placement.present, search.ended, self._coordinator.clock.searched
        )
        if text := warning(space, self._placement, estimated):
            self._note(text)

    def _retire(self, event: Unusable) -> None:
        assert self._placement
        self._coordinator.release(event.worker)
        self._unusable.add(event.worker.partition("/")[0])
        if self._coordinator.held or len(self._unusable) < self._placement.present:
            self._note(f"a GPU is left out, because {event.reason}")
        elif asked_device(self._coordinator.space.spec) == "gpu":
            raise StudyFailed(f"{event.reason}. With `device: auto` the study would train on the CPU")
        else:
            self._coordinator.notes.clear()
            self._note(f"training on the CPU, because {event.reason}")
            self._leaving = True
            self._leave_gpus()

    def _note(self, text: str) -> None:
        if text not in self._coordinator.notes:
            log.warning("Note: %s.", text)
            self._coordinator.notes.add(text)

    def _lose(self, event: Lost) -> None:
        log.warning("A worker died, and is being replaced: %s", redact(event.fault or event.cause))
        lost = self._processes_of(event.actor)
        for worker in lost:
            self._coordinator.lose(worker, event)
        self._dead.update(lost)
        self._failed_starts[event.actor] += not lost
        if self._failed_starts[event.actor] >= MAX_FAILED_STARTS:
            raise StudyFailed(f"workers keep dying as they start: {event.fault or event.cause}")

    def _processes_of(self, actor: str) -> list[str]:
        return [worker for worker in self._coordinator.held if worker.startswith(f"{actor}/")]

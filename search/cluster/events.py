"""All that the driver can hear from its cluster."""

import queue
from contextlib import suppress

from paceline.search.cluster.placement import Placement
from paceline.search.worker.messages import Lost, Request, Unusable

type Event = Request | Unusable | Lost | Placement | Exception


class EventSource:
    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def events(self, timeout: float) -> list[Event]:
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(timeout=timeout))
            while True:
                events.append(self._events.get_nowait())
        return events

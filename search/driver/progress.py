"""Turns the coordinator's counters into the figures of a `Status`, and hands on the running trials' curves."""

import time
from collections import deque
from typing import Any

from paceline.search.stages.coordinator import Coordinator
from paceline.search.storage.status import Status

RATE_SAMPLES = 40  # the rate is taken over this many of the latest changes


class Progress:
    """The clock runs only while a worker is up: neither waiting in a queue nor being stopped uses a time budget."""

    def __init__(self, coordinator: Coordinator, before: Status) -> None:
        self._coordinator, self._earlier_epochs, self._clock = coordinator, before.epochs, coordinator.clock
        self._last, self._working = time.monotonic(), False
        self._samples = deque([(self._clock.elapsed, 0)], maxlen=RATE_SAMPLES)

    def figures(self) -> dict[str, Any]:
        coordinator, now = self._coordinator, time.monotonic()
        if self._working:
            self._clock.elapsed += now - self._last
            if coordinator.stage is coordinator.search:
                self._clock.searched += now - self._last
        self._last, self._working = now, bool(coordinator.held)
        if coordinator.epochs != self._samples[-1][1] and self._clock.elapsed - self._samples[-1][0] > 0.5:
            self._samples.append((self._clock.elapsed, coordinator.epochs))
        (start, first), (end, last) = self._samples[0], self._samples[-1]
        rate = (last - first) / (end - start) if end > start else 0.0
        epochs, left = self._earlier_epochs + coordinator.epochs, coordinator.epochs_left(rate)
        figures = {
            "phase": coordinator.stage.phase,
            "elapsed": round(self._clock.elapsed, 2),
            "searched": round(self._clock.searched, 2),
            "width": self._clock.width,
            "epochs": epochs,
            "rate": float(f"{rate:.3g}"),
            "progress": round(epochs / max(epochs + left, 1), 3),
            "time_left": round(left / rate, 1) if rate else None,
            "workers": len(coordinator.held),
            "running": coordinator.stage.running(),
            "curves": {number: trial.curve for number, trial in coordinator.search.ledger.running.items()},
        }
        if coordinator.engines:
            figures["engine"] = ", ".join(sorted(coordinator.engines))
        if coordinator.engines or coordinator.notes:
            figures["notes"] = sorted(coordinator.notes)
        return figures

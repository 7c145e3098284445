"""Decides, from the deaths of workers, which networks must train apart and which have failed."""

from collections import Counter
from collections.abc import Collection

from paceline.search.worker.messages import Lost, Report

FATAL_FAULTS = 3  # crashes, or stalls, in one network's own code. Fewer may have had another cause, such as a slow disk
# A worker that is killed from outside shows no fault. Each such death counts 2 against what it was training, or where
# that is not known, 1 against all that it held.
APART_KILLS, FATAL_KILLS = 4, 10


class Blame:
    """Every count starts again when its network reaches a new epoch."""

    def __init__(self) -> None:
        self.apart: set[str] = set()  # each gets a cohort of its own, so that the next death names one of them
        self._crashes: Counter[str] = Counter()
        self._stalls: Counter[str] = Counter()
        self._kills: Counter[str] = Counter()
        self._furthest: dict[str, int] = {}

    def progress(self, key: str, epochs: int) -> None:
        if epochs > self._furthest.get(key, 0):
            self._furthest[key] = epochs
            del self._crashes[key], self._stalls[key], self._kills[key]

    def forget(self, key: str) -> None:
        self._furthest.pop(key, None)
        self.apart.discard(key)

    def failures(self, held: Collection[str], lost: Lost) -> list[Report]:
        running = sorted(set(held) & set(lost.keys))
        if len(running) == 1 and lost.fault:
            faults = self._stalls if lost.fault.startswith("it stalled") else self._crashes
            faults.update(running)
            return [Report(key, 0, end="failed", reason=lost.fault) for key in running if faults[key] >= FATAL_FAULTS]
        self._kills.update(dict.fromkeys(running, 2) if running else dict.fromkeys(held, 1))
        if len(running) > 1:
            if lost.fault or any(self._kills[key] >= APART_KILLS for key in running):
                self.apart.update(running)
                self._kills.subtract({key: self._kills[key] for key in running})
            return []
        reason = f"its worker died again and again, perhaps for lack of memory: {lost.fault or lost.cause}"
        doomed = [key for key in running or sorted(held) if self._kills[key] >= FATAL_KILLS]
        return [Report(key, 0, end="failed", reason=reason, retry=True) for key in doomed]

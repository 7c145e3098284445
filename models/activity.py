"""What this process is working on, for a watchdog that must know whom to blame when it crashes or stalls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Activity:
    what: str
    keys: tuple[str, ...]  # of the networks whose code runs


class Monitor:
    current: Activity | None = None
    beats = 0  # rises with every sign of progress
    on_change: Callable[[Activity | None], None] | None = None


MONITOR = Monitor()


def beat() -> None:
    MONITOR.beats += 1


@contextmanager
def doing(what: str, keys: Iterable[str] = ()) -> Iterator[None]:
    outer = MONITOR.current
    _begin(Activity(what, tuple(keys)))
    try:
        yield
    finally:
        _begin(outer)


def _begin(activity: Activity | None) -> None:
    MONITOR.current = activity
    beat()
    if MONITOR.on_change:
        MONITOR.on_change(activity)

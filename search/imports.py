"""Importing a large library makes many objects and no garbage, so the collector's passes over them are wasted."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Whatever exists at its end is never collected as a cycle, so this is for paceline's own processes alone."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_seldom() -> None:
    """For a process of paceline's own whose imports are spread over its work. They take about a fifth less."""
    gc.set_threshold(20_000)

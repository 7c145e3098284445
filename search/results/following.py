"""Watches a study while this process drives it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.search.results.summary import Summary, summarise
from paceline.search.studies import Studies, Study


@contextmanager
def following(name: str, show: Callable[[Study, Summary], None], seconds: float) -> Iterator[None]:
    """Another thread calls `show` as soon as the study is under way, and then every so many seconds."""
    done, since = threading.Event(), time.time()

    def follow() -> None:
        studies, pause = None, 1.0
        while not done.wait(pause):
            try:
                studies = studies or Studies()
                study = studies.get(name)
                if (status := study.status()).beat < since or not status.driven:
                    continue
                summary = summarise(study)
            except Exception:  # not stored yet, or a fault that the driver meets and reports
                continue
            show(study, summary)
            pause = seconds

    thread = threading.Thread(target=follow, daemon=True, name="progress")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(2)

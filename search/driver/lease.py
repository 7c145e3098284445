"""One driver at a time. The lease fences out an older driver, and its heartbeat tells readers that this one lives."""

import threading
import time
from contextlib import suppress
from typing import Any
from uuid import uuid4

from paceline.models.errors import InputError
from paceline.search.errors import Conflict, redact
from paceline.search.storage.status import HEARTBEAT, LEASE, DriverProcess, Status, StudyState
from paceline.search.studies import Curve, Study
from paceline.search.worker.curves import Row, plain

CURVES_EVERY = 2.0  # seconds


class LeaseLost(Conflict):
    pass


def await_vacancy(study: Study) -> None:
    """Raises if another driver shows a sign of life. One that died elsewhere takes a whole lease to tell."""
    first = study.status()
    while (status := study.status()).driver:
        if status.beat != first.beat:
            where = f"process {status.driver.pid} on {status.driver.machine.split()[0]}"
            raise Conflict(f"study {study.name} is already running, as {where}")
        time.sleep(0.2)


def _by_metric(rows: list[Row]) -> Curve:
    return {name: [row.get(name) for row in rows] for name in plain(rows[-1]) if name != "parameters"}


class Lease:
    def __init__(self, study: Study, stop: threading.Event) -> None:
        self._study, self._stop, self._token = study, stop, uuid4().hex
        before = study.status()
        kept = before.model_dump(include={"elapsed", "searched", "width", "epochs", "engine", "notes", "progress"})
        self.status = Status(**kept, reason="starting", driver=DriverProcess.this_process(self._token))
        # The last to write wins: of two drivers that start at once, the other finds out before it writes a trial.
        study.set("lease", self._token)
        study.set_status(self.status)
        self._written = time.time()
        self._verified = 0.0
        self._error: Exception | None = None
        self._ending = threading.Event()
        self._curves: dict[int, list[Row]] = {}
        self._thread = threading.Thread(target=self._beat, daemon=True, name="heartbeat")
        self._thread.start()
        # Apart from the heartbeat, which a store that is out of reach must not hold up.
        threading.Thread(target=self._publish, daemon=True, name="live curves").start()

    def update(self, curves: dict[int, list[Row]] | None = None, **changes: Any) -> None:
        """`curves` are the running trials' own lists. Copying and storing them is left to another thread."""
        self._curves = self._curves if curves is None else curves
        self.status = self.status.model_copy(update=changes)

    def check(self) -> None:
        """Call before writing. A driver that was frozen for long may have been replaced meanwhile."""
        if self._error:
            raise self._error
        if time.time() - self._verified > LEASE / 4:
            self._verify()

    def end(self, state: StudyState, reason: str | None = None) -> None:
        self._ending.set()
        self._thread.join()
        self._verify()
        self._study.set_status(self.status.ended(state, reason and redact(reason)))
        self._study.sync()

    def abandon(self) -> None:
        self._ending.set()

    def _verify(self) -> None:
        record = self._study.record()
        if record.lease != self._token:
            raise LeaseLost(f"study {self._study.name} is already running: another driver took it over")
        self._verified = time.time()
        if record.stop == self._token:
            self._stop.set()

    def _publish(self) -> None:
        published: dict[int, int] = {}
        while not self._ending.wait(CURVES_EVERY) and not self._error:
            curves = {number: rows[:] for number, rows in self._curves.items() if rows}
            if (lengths := {number: len(rows) for number, rows in curves.items()}) != published:
                with suppress(Exception):  # of the store or the storage. The trials' ends will hold their curves
                    self._study.set_live_curves({number: _by_metric(rows) for number, rows in curves.items()})
                    published = lengths

    def _beat(self) -> None:
        while not self._ending.wait(HEARTBEAT / 2):
            try:
                self._verify()
                now = time.time()
                if now - self._written >= HEARTBEAT:
                    self._study.beat(self.status)
                    self._written = now
            except InputError as error:  # taken over, or deleted
                self._error = error
                return
            except Exception:  # the storage may be restarting; if it stays away, `check` meets the same error
                continue

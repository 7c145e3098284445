"""One call of a training function, as its own process sees it: what it is told, and what it tells its worker."""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from paceline.models.errors import InputError, nearest
from paceline.search.storage.file_store import Store


@dataclass(frozen=True)
class Job:
    study: str
    signs: dict[str, int]  # by objective
    constrained: tuple[str, ...]  # metrics
    resources: dict[str, float]
    checkpoints: Store | None
    key: str
    number: int  # of its trial
    seed: int
    config: dict[str, Any] | None  # of a Tune function
    fixed: dict[str, Any] | None  # the parameters of an Optuna objective that repeats a trial
    offer: dict[str, tuple[Any, Any]]
    rungs: frozenset[int]
    eager: bool
    seconds: float  # after which it is to end
    folder: Path


class Ended(BaseException):
    """Unwinds the function from within its report."""

    def __init__(self, state: str) -> None:
        self.state = state


class Session:
    def __init__(self, line: Connection, job: Job) -> None:
        self.job, self.objective = job, next(iter(job.signs))
        self.latest: dict[str, float] = {}  # of every metric
        self.curve: list[dict[str, float]] = []
        self._line, self._lock, self._started = line, threading.Lock(), time.monotonic()
        self._step = self._judged = 0
        self._doomed = False

    def tell(self, *message: Any) -> None:
        with self._lock:
            self._line.send(message)

    def ask(self, *question: Any) -> Any:
        with self._lock:
            self._line.send(("ask", question))
            answer = self._line.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def report(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """It is an epoch if it holds the objective. Other metrics are carried on to the next one."""
        found = dict(numbers(metrics))
        self.latest |= found
        if self.objective in found:
            self.curve.append(dict(self.latest))
            self._step = len(self.curve) if step is None else step
            self.tell("row", len(self.curve) - 1, self._step, self.curve[-1])

    def note(self, metrics: Mapping[str, Any]) -> None:
        """For the end of the curve."""
        self.latest |= dict(numbers(metrics))

    def restore(self, curve: list[dict[str, float]]) -> None:
        self.curve, self.latest, self._step, self._judged = curve, dict(curve[-1] if curve else {}), *[len(curve)] * 2
        self.tell("restored", curve)

    def should_prune(self) -> bool:
        job, before, self._judged = self.job, self._judged, len(self.curve)
        if time.monotonic() - self._started > job.seconds:
            self.tell("late")
            return True
        if before < self._judged and (job.eager or any(before < rung <= self._judged for rung in job.rungs)):
            self._doomed = self.ask("prune", self._step)
        return self._doomed

    def conclude(self) -> str:
        """Ends the curve with the metrics that the trial is scored by, and returns its state."""
        for name in [*self.job.signs, *self.job.constrained]:
            if name not in self.latest:
                given = f"it gave {', '.join(self.latest):.300}; {nearest(name, self.latest)}"
                raise InputError(f"the function gave no number for {name}: {given if self.latest else 'it gave none'}")
        reported, final = (self.curve or [{}])[-1].get(self.objective), self.latest[self.objective]
        if reported is None or not (math.isclose(reported, final, rel_tol=1e-6) or repr(reported) == repr(final)):
            self.tell("row", len(self.curve), None, self.latest)
        elif self.curve[-1] != self.latest:
            self.tell("row", len(self.curve) - 1, self._step, self.latest)
        return "complete" if all(math.isfinite(self.latest[name]) for name in self.job.signs) else "diverged"

    def named(self, output: Any) -> Mapping[str, Any]:
        """What the function returned, as metrics."""
        if output is None or isinstance(output, Mapping):
            return output or {}
        values = list(output) if isinstance(output, list | tuple) or math.prod(_shape(output)) > 1 else [output]
        if len(values) != len(self.job.signs):
            raise InputError(f"the function returned {len(values)} values, and `objective` names {len(self.job.signs)}")
        named = dict(zip(self.job.signs, values, strict=True))
        if dict(numbers(named)).keys() != named.keys():
            raise InputError(f"the function returned {output!r:.80}, where a number or a dict of them is expected")
        return named


def numbers(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Those values that are one number, be it a tensor. Nested names are joined as Tune joins them."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from numbers(value, f"{prefix}{name}/")
        elif not isinstance(value, str | bytes) and math.prod(_shape(value)) == 1:
            with suppress(TypeError, ValueError, OverflowError):
                yield f"{prefix}{name}", float(value.item() if hasattr(value, "item") else value)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))

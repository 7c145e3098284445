"""A worker's side of a study: trains its assignments in a pool, checkpoints them and writes their reports."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.torch import save

from paceline.models import heads
from paceline.models.cohort import Cohort, Member, Metrics, diverged
from paceline.models.data.dataset import Dataset
from paceline.models.errors import InputError
from paceline.models.model import Model
from paceline.models.pool import Evicted, Failure, Pool
from paceline.models.subsets import DeviceData, Rows
from paceline.search import checkpoints
from paceline.search.messages import Assignment, Reply, Report, Request
from paceline.search.spec import StudySpec
from paceline.search.store import Store

CHECKPOINT_SECONDS = 3.0  # at the least; more if writing them would take over CHECKPOINT_SHARE of the time
CHECKPOINT_SHARE = 0.02


@dataclass
class _Run:
    assignment: Assignment
    members: list[Member]
    size: int
    curve: list[Metrics] = field(default_factory=list)
    saved_at: float = field(default_factory=time.monotonic)


class Training:
    """Without a `store`, nothing is checkpointed."""

    def __init__(
        self, spec: StudySpec, model: Model[Any], dataset: Dataset, device: torch.device, store: Store | None
    ) -> None:
        self._spec, self._model, self._schema, self._store = spec, model, dataset.schema, store
        self._checkpoints = store and store / "checkpoints"
        data = DeviceData(dataset, model.scaling, device, store and store / "shared")
        self._pool = Pool(model, data, spec.resources.cohort)
        self._queue: dict[str, _Run] = {}
        self._active: dict[str, _Run] = {}
        self._reports: dict[str, Report] = {}
        self._latest: list[Member] = []
        self._epochs = 0
        self._checkpoint_cost = 0.0  # seconds for one network
        self.urgent = True  # whether an answer from the coordinator could change what trains next

    @property
    def busy(self) -> bool:
        return bool(self._active or self._queue)

    def request(self, worker: str) -> Request:
        """Asks for a quarter more than fits, so that a slot that empties never waits for the coordinator."""
        fits = len(self._active) + self._pool.room(self._latest) if self._latest else 1
        reports, epochs, self._reports, self._epochs = self._reports, self._epochs, {}, 0
        self.urgent = False
        holding = list({*self._queue, *self._active, *reports})
        engines, notes = frozenset(self._pool.engines), frozenset(self._pool.notes)
        return Request(worker, holding, fits + fits // 4, list(reports.values()), epochs, engines, notes)

    def apply(self, reply: Reply) -> None:
        for key in (*reply.stop, *reply.forget):
            self._queue.pop(key, None)
            self._reports.pop(key, None)
            if self._active.pop(key, None):
                self._pool.remove(key)
        if self._checkpoints:
            for key in reply.stop:
                self._checkpoints.delete(key)
        first = not self._latest
        for assignment in reply.assignments:
            try:
                run = self._queue[assignment.key] = self._prepare(assignment)
                self._latest = run.members
            except (ValidationError, InputError) as error:
                self._reports[assignment.key] = Report(assignment.key, 0, end="failed", reason=str(error))
        self.urgent |= first  # only now is the cohort's size known

    def train_epoch(self) -> None:
        self._fill()
        ended = []
        for key, outcome in self._pool.train_epoch().items():
            run = self._active[key]
            if isinstance(outcome, Evicted):
                self._queue = {key: self._active.pop(key)} | self._queue
                continue
            report = self._reports.setdefault(key, Report(key, len(run.curve)))
            if isinstance(outcome, Failure):
                report.end, report.reason, self.urgent = "failed", outcome.reason, True
                del self._active[key]
                continue
            # Seven digits are all that float32 holds, and keep the stored curves short.
            run.curve.append(
                {name: float(f"{value:.7g}") for name, value in outcome.items()} | {"parameters": run.size}
            )
            report.curve.append(run.curve[-1])
            self._epochs += 1
            self.urgent |= len(run.curve) in run.assignment.rungs
            if diverged(outcome) or len(run.curve) == run.members[0].params.epochs:
                report.end, self.urgent = "diverged" if diverged(outcome) else "complete", True
                ended.append(key)
        self._conclude([key for key in ended if self._reports[key].end == "complete"])
        for key in ended:
            del self._active[key]
            self._pool.remove(key)
        self._checkpoint()

    def _prepare(self, assignment: Assignment) -> _Run:
        params, folds = self._model.params(**assignment.values), self._spec.folds
        rows = [Rows(refit=True)] if assignment.kind == "refit" else [Rows(folds, fold) for fold in range(folds)]
        members = [Member(params, assignment.seed, part) for part in rows]
        try:
            self._pool.room(members)  # a user's code runs here for the first time with these values
            return _Run(assignment, members, self._model.size(params, self._schema))
        except Exception as error:
            raise InputError(f"{type(error).__name__}: {error}") from error

    def _fill(self) -> None:
        """In order of arrival, so that a large network is not passed over for ever."""
        for key, run in list(self._queue.items()):
            if not self._pool.room(run.members):
                break
            states, run.curve = checkpoints.unpack(self._checkpoints.get(key) if self._checkpoints else None)
            self._pool.add(key, run.members, states, len(run.curve))
            self._active[key], run.saved_at = self._queue.pop(key), time.monotonic()
            self._reports[key] = Report(key, 0, list(run.curve))

    def _conclude(self, keys: list[str]) -> None:
        """Fits the heads of confirmed and refitted members, together for all that share a cohort."""
        batches: dict[tuple[Cohort, str, tuple[str, ...]], dict[str, list[int]]] = defaultdict(dict)
        for key in keys:
            run, (cohort, slots) = self._active[key], self._pool.place(key)
            kind: str = run.assignment.kind
            names = (run.assignment.head,) if kind == "refit" else self._model.heads(run.members[0].params)
            if kind == "refit" or (kind == "confirm" and len(names) > 1 and not self._schema.regression):
                batches[cohort, kind, names][key] = slots
        for (cohort, kind, names), places in batches.items():
            slots = [slot for own in places.values() for slot in own]
            if kind == "refit":
                assert self._store
                for key, state in zip(places, heads.export_members(cohort, slots, names[0]), strict=True):
                    (self._store / "refits").put(key, save(state))
                continue
            errors = dict(zip(slots, heads.score_heads(cohort, slots, names), strict=True))
            for key, own in places.items():
                self._reports[key].heads = {name: fmean(errors[slot][name] for slot in own) for name in names}

    def _checkpoint(self) -> None:
        interval = max(CHECKPOINT_SECONDS, self._checkpoint_cost * len(self._active) / CHECKPOINT_SHARE)
        for key, run in self._active.items():
            start = time.monotonic()
            if self._checkpoints and start - run.saved_at >= interval:
                cohort, slots = self._pool.place(key)
                self._checkpoints.put(key, checkpoints.pack([cohort.engine.state(slot) for slot in slots], run.curve))
                run.saved_at = time.monotonic()
                self._checkpoint_cost = run.saved_at - start

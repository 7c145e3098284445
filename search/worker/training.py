"""A worker's side of a study: trains its assignments in a pool, checkpoints them and writes their reports."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

import torch
from pydantic import ValidationError
from torch import Tensor

from paceline.models import checksums
from paceline.models.activity import doing
from paceline.models.data.dataset import Dataset
from paceline.models.errors import InputError, Unbuildable
from paceline.models.model import Model
from paceline.models.training import heads, timing
from paceline.models.training.cohort import Cohort, Member, Metrics, diverged
from paceline.models.training.pool import Evicted, Failure, Pool
from paceline.models.training.selection import GpuUnfit
from paceline.models.training.subsets import DeviceData, Rows
from paceline.search.spec.study_spec import Range, StudySpec
from paceline.search.storage.file_store import Store
from paceline.search.worker import curves
from paceline.search.worker.blending import Blending
from paceline.search.worker.checkpoints import Checkpoint
from paceline.search.worker.messages import OUTPUTS, Assignment, Reply, Report, Request

CHECKPOINT_SECONDS = 3.0  # at the least; more if writing them would take over CHECKPOINT_SHARE of the time
CHECKPOINT_SHARE = 0.02


@dataclass
class _Run:
    assignment: Assignment
    members: list[Member]
    size: int
    curve: list[Metrics] = field(default_factory=list)
    saved_at: float = field(default_factory=time.monotonic)
    started: float = field(default_factory=time.monotonic)
    first_epoch: int = 0  # the epochs that it had at that time
    outputs: Tensor | None = None  # on the validation rows, at its best epoch so far

    @property
    def epochs(self) -> int:
        return self.assignment.until or self.members[0].params.epochs


class Training:
    """Without a `store`, nothing is checkpointed. A worker has the same `name` as those that it replaces."""

    def __init__(
        self,
        spec: StudySpec,
        model: Model[Any],
        dataset: Dataset,
        device: torch.device,
        store: Store | None,
        name: str = "",
    ) -> None:
        self._spec, self._model, self._schema, self._store = spec, model, dataset.schema, store
        model.expect_ranges((name for name, domain in spec.params.items() if isinstance(domain, Range)), device)
        self._checkpoints = store and store / "checkpoints"
        data = DeviceData(dataset, model.scaling, device, store and store / "shared")
        self._pool = Pool(
            model, data, spec.resources.cohort, store and store / "shared" / f"deaths-{name}", spec.metrics
        )
        blends = spec.confirm is not None and spec.confirm.ensemble
        self._blending = Blending(spec, model, data, store) if store and blends else None
        self._timing = device.type == "cpu"
        self._pace: float | None = None
        self._queue: dict[str, _Run] = {}
        self._active: dict[str, _Run] = {}
        self._reports: dict[str, Report] = {}
        self._latest: list[Member] = []
        self._latest_key = ""
        self._epochs = 0
        self._checkpoint_cost = 0.0  # seconds for one network
        self.urgent = True  # whether an answer from the coordinator could change what trains next

    @property
    def busy(self) -> bool:
        return bool(self._active or self._queue)

    @property
    def notes(self) -> frozenset[str]:
        return frozenset(self._pool.notes)

    def request(self, worker: str) -> Request:
        """Asks for a quarter more than fits, so that a slot that empties never waits for the coordinator."""
        fits = len(self._active) + self._pool.room(self._latest) if self._latest else 1
        reports, epochs, self._reports, self._epochs = self._reports, self._epochs, {}, 0
        self.urgent = False
        holding = list({*self._queue, *self._active, *reports})
        engines, notes = frozenset(self._pool.engines), self.notes
        return Request(
            worker,
            holding,
            fits + fits // 4,
            list(reports.values()),
            epochs,
            engines,
            notes,
            self._pace,
            fits if self._latest else None,
        )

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
            if assignment.kind == "ensemble":
                assert self._blending
                with doing("picking an ensemble", [assignment.key]):
                    self._reports[assignment.key], self.urgent = self._blending.choose(assignment), True
                continue
            try:
                with doing("building", [assignment.key]):
                    run = self._queue[assignment.key] = self._prepare(assignment)
                self._latest, self._latest_key = run.members, assignment.key
            except (ValidationError, InputError) as error:
                retry = "ModuleNotFoundError" in str(error)  # this node lacks a package that the driver's has
                impossible = isinstance(error, ValidationError | Unbuildable) and assignment.kind == "trial"
                end: Any = "skipped" if impossible and not retry else "failed"
                self._reports[assignment.key] = Report(assignment.key, 0, end=end, reason=str(error), retry=retry)
                self.urgent = True
        self.urgent |= first  # only now is the cohort's size known

    def finish(self, assignments: list[Assignment]) -> Iterator[Report]:
        """Trains them to their ends with no coordinator, and yields each one's news after each epoch."""
        self.apply(Reply(assignments=assignments))
        while self.busy or self._reports:
            self.train_epoch()
            yield from self.request("").reports

    def time_epoch(self) -> None:
        """On a CPU, times a few steps before the first epoch, so that a long study can say so at its start."""
        if self._timing and self._latest:
            self._timing, member = False, self._latest[0]
            with suppress(Exception), doing("timing", [self._latest_key]):  # the trial meets it again, and reports it
                slots = self._pool.room(self._latest)
                cohort = timing.fill(self._pool.selector.cohort(member, slots), member)
                self._pace = timing.step_seconds(cohort, 0.02) * cohort.steps / slots

    def train_epoch(self) -> None:
        self._fill()
        complete, limit = [], self._spec.budget.trial_time
        averaged = {
            key
            for key, run in self._active.items()
            if len(run.curve) + 1 in run.assignment.averaged or curves.needs_check(self._spec, run.curve, run.epochs)
        }
        for key, outcome in self._pool.train_epoch(averaged).items():
            if isinstance(outcome, Evicted | Failure):
                self._drop(key, outcome)
                continue
            run = self._active[key]
            report = self._reports.setdefault(key, Report(key, len(run.curve)))
            # Seven digits are all that float32 holds, and keep the stored curves short.
            run.curve.append(
                {name: float(f"{value:.7g}") for name, value in outcome.items()} | {"parameters": run.size}
            )
            report.curve.append(run.curve[-1])
            report.pace = (time.monotonic() - run.started) / (len(run.curve) - run.first_epoch)
            self._epochs += 1
            self.urgent |= len(run.curve) in run.assignment.rungs
            if self._blending and "val_loss" in outcome and curves.is_scored(self._spec, run.curve, run.epochs):
                run.outputs = self._blending.outputs(*self._pool.place(key))
            if diverged(outcome):
                self._end(key, "diverged")
            elif len(run.curve) == run.epochs or curves.overfitted(self._spec, run.curve):
                complete.append(key)
            elif limit and run.assignment.kind == "trial" and time.monotonic() - run.started > limit:
                report.reason = f"it ran past budget.trial_time, {limit:g} seconds"
                self._end(key, "pruned")
        self._conclude(complete)
        for key in complete:
            if key in self._active:
                if self._blending and (outputs := self._active[key].outputs) is not None:
                    self._blending.keep(key, outputs)
                self._end(key, "complete")
        self._checkpoint()

    def _end(self, key: str, end: Literal["complete", "pruned", "diverged"]) -> None:
        self._reports[key].end, self.urgent = end, True
        del self._active[key]
        self._pool.remove(key)

    def _drop(self, key: str, outcome: Evicted | Failure) -> None:
        """The run has left the pool before its end."""
        run = self._active.pop(key)
        if isinstance(outcome, Evicted):
            self._queue = {key: run} | self._queue
        else:
            report = self._reports.setdefault(key, Report(key, len(run.curve)))
            report.end, report.reason, report.retry, self.urgent = "failed", outcome.reason, outcome.retry, True

    def _prepare(self, assignment: Assignment) -> _Run:
        params, folds = self._model.params(**assignment.values), self._spec.folds
        rows = [Rows(refit=True)] if assignment.kind == "refit" else [Rows(folds, fold) for fold in range(folds)]
        members = [Member(params, assignment.seed, part) for part in rows]
        try:
            size = self._model.size(params, self._schema)  # a user's code first meets these values here
            self._pool.room(members)
            return _Run(assignment, members, size)
        except Unbuildable, GpuUnfit, OSError, torch.AcceleratorError:
            raise
        except Exception as error:
            raise InputError(f"{type(error).__name__}: {error}") from error

    def _fill(self) -> None:
        """In order of arrival, so that a large network is not passed over for ever."""
        for key, run in list(self._queue.items()):
            if not self._pool.room(run.members):
                break
            saved = self._checkpoints.get(key) if self._checkpoints else None
            checkpoint = Checkpoint.unpack(saved)
            states, run.curve = (checkpoint.states, checkpoint.curve) if checkpoint else ([], [])
            run.outputs = states[0].pop(OUTPUTS, None) if states else None
            if saved is not None and not checkpoint:  # from its seed, it comes to the same result
                self._pool.notes.add("a damaged checkpoint was passed over, and its network trained from the start")
            if run.assignment.apart:
                self._pool.keep_apart(key)
            self._pool.add(key, run.members, states, len(run.curve))
            self._active[key] = self._queue.pop(key)
            run.saved_at = run.started = time.monotonic()
            run.first_epoch = len(run.curve)
            self._reports[key] = Report(key, 0, list(run.curve))

    def _conclude(self, keys: list[str]) -> None:
        """Fits the heads of confirmed and refitted members, together for all that share a cohort."""
        batches: dict[tuple[Cohort, tuple[str, ...], tuple[str, ...], bool], dict[str, list[int]]] = defaultdict(dict)
        for key in keys:
            run, (cohort, slots) = self._active[key], self._pool.place(key)
            names, exported = self._model.heads(run.members[0].params), tuple(run.assignment.exports.values())
            choosing = run.assignment.kind == "confirm" and len(names) > 1 and self._schema.task == "classification"
            if choosing or exported:
                mean = run.assignment.kind == "refit" and bool(run.assignment.averaged)
                batches[cohort, names if choosing else (), exported, mean][key] = slots
        for (cohort, scored, exported, mean), places in batches.items():
            if not places.keys() <= self._active.keys():  # an earlier batch has taken their cohort with it
                continue
            try:
                with doing("fitting heads", places), cohort.mean_weights() if mean else nullcontext():
                    self._fit_heads(cohort, scored, exported, places)
            except Exception as error:
                for key, outcome in self._pool.abandon(next(iter(places)), error).items():
                    self._drop(key, outcome)

    def _fit_heads(
        self, cohort: Cohort, scored: tuple[str, ...], exported: tuple[str, ...], places: dict[str, list[int]]
    ) -> None:
        slots = [slot for own in places.values() for slot in own]
        fitted = heads.fit(cohort, slots, scored + exported)
        if scored:
            errors = dict(zip(slots, heads.score_heads(cohort, slots, scored, fitted), strict=True))
            for key, own in places.items():
                self._reports[key].heads = {name: fmean(errors[slot][name] for slot in own) for name in scored}
        for index, head in enumerate(exported):
            assert self._store
            for key, state in zip(places, heads.export_members(cohort, slots, head, fitted), strict=True):
                (self._store / "refits").put([*self._active[key].assignment.exports][index], checksums.dumps(state))

    def _checkpoint(self) -> None:
        interval = max(CHECKPOINT_SECONDS, self._checkpoint_cost * len(self._active) / CHECKPOINT_SHARE)
        for key, run in self._active.items():
            start = time.monotonic()
            if self._checkpoints and start - run.saved_at >= interval:
                cohort, slots = self._pool.place(key)
                states = [cohort.engine.state(slot) for slot in slots]
                states[0] |= {} if run.outputs is None else {OUTPUTS: run.outputs}
                self._checkpoints.put(key, Checkpoint(states, run.curve).pack())
                run.saved_at = time.monotonic()
                self._checkpoint_cost = run.saved_at - start

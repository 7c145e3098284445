"""All that one device trains: a cohort for each shape in use, sized to the demand and to the memory there is."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from statistics import fmean
from typing import Any

import torch

from paceline.models.activity import doing
from paceline.models.device import out_of_memory
from paceline.models.engine import State
from paceline.models.errors import one_line
from paceline.models.model import Model
from paceline.models.training.cohort import Cohort, Member, Metrics
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData, Shelf

PATIENCE = 2  # epochs for which a cohort may stay half empty before it is rebuilt smaller


@dataclass(frozen=True)
class Failure:
    reason: str
    retry: bool = False  # the cause may lie with the machine, so a later run should try again


@dataclass(frozen=True)
class Evicted:
    """The job lost its place through no known fault of its own, and should be added again."""


@dataclass
class _Job:
    members: Sequence[Member]
    states: Sequence[State | None]  # while it has no slots
    epoch: int
    slots: list[int] = field(default_factory=list)


@dataclass
class _Group:
    shape: Hashable
    jobs: dict[str, _Job] = field(default_factory=dict)
    cohort: Cohort | None = None
    slack_epochs: int = 0

    @property
    def size(self) -> int:
        return sum(len(job.members) for job in self.jobs.values())


class Pool:
    """A job is one member, or one for each fold. Every job trains an epoch in every round, so none can starve."""

    def __init__(
        self,
        model: Model[Any],
        data: DeviceData,
        slots: int | None = None,
        deaths: Shelf | None = None,
        metrics: Collection[str] = (),
    ) -> None:
        self._model, self._data, self._slots = model, data, slots
        self._metrics = metrics
        self.selector = Selector(model, data, deaths)
        self._groups: dict[Hashable, _Group] = {}
        self._group_of: dict[str, _Group] = {}
        self._limits: dict[Hashable, int] = {}  # the members of a shape that fill the device
        self._suspects: set[str] = set()  # jobs whose cohort raised; each now gets one of its own
        self._demoted: dict[str, str] = {}  # and with a note, those that raised alone too: they get the plain module
        self.engines: set[str] = set()
        self.notes: set[str] = set()

    def room(self, members: Sequence[Member]) -> int:
        """How many more jobs like this one the device has use for. For a new shape, it first checks the engines."""
        free = 1 - sum(Fraction(group.size, self._limits[group.shape]) for group in self._groups.values())
        return max(int(free * self._limits[self._shape(members[0])] / len(members)), 0 if self._group_of else 1)

    def add(self, key: str, members: Sequence[Member], states: Sequence[State] | None = None, epoch: int = 0) -> None:
        shape = self._shape(members[0])
        group = self._groups.setdefault((shape, key) if key in self._suspects else shape, _Group(shape))
        group.jobs[key] = _Job(members, states or [None] * len(members), epoch)
        self._group_of[key] = group

    def keep_apart(self, key: str) -> None:
        """From when it is next added, the job has a cohort of its own."""
        self._suspects.add(key)

    def remove(self, key: str) -> None:
        group = self._group_of.pop(key)
        for slot in group.jobs.pop(key).slots:
            assert group.cohort
            group.cohort.remove(slot)

    def place(self, key: str) -> tuple[Cohort, list[int]]:
        """Where a job that has trained an epoch sits."""
        group = self._group_of[key]
        assert group.cohort
        return group.cohort, group.jobs[key].slots

    def train_epoch(self, averaged: Collection[str] = ()) -> dict[str, Metrics | Failure | Evicted]:
        """Each job's metrics, averaged over its folds. A job that failed or was evicted has left the pool.

        The jobs in `averaged` also get the metrics of the epoch's mean weights.
        """
        self._groups = {name: group for name, group in self._groups.items() if group.jobs}
        outcomes: dict[str, Metrics | Failure | Evicted] = {}
        for group in list(self._groups.values()):
            try:
                with doing("training", group.jobs):
                    cohort = self._seat(group)
                    metrics = cohort.train_epoch(
                        [s for key, job in group.jobs.items() if key in averaged for s in job.slots]
                    )
            except Exception as error:
                outcomes |= self._disband(group, error)
                continue
            self.notes.update(self._demoted[key] for key in group.jobs.keys() & self._demoted.keys())
            self.notes |= cohort.engine.notes
            for key, job in group.jobs.items():
                job.epoch += 1
                folds = [metrics[slot] for slot in job.slots]
                outcomes[key] = {name: _mean([fold.get(name, torch.nan) for fold in folds]) for name in folds[0]}
        return outcomes

    def abandon(self, key: str, error: Exception) -> dict[str, Failure | Evicted]:
        """Deals with an error that came from other work on a job's cohort as with one from training."""
        return self._disband(self._group_of[key], error)

    def _shape(self, member: Member) -> Hashable:
        params, schema = member.params, self._data.schema
        shape = self._model.shape(params, schema), member.rows.folds, member.rows.refit
        if shape not in self._limits:
            self._limits[shape] = self._slots or self.selector.select(member).option.slots()
        return shape

    def _seat(self, group: _Group) -> Cohort:
        """Gives every job of the group its slots, in a new cohort if the old one is too small or too large."""
        needed, slots = group.size, group.cohort.slots if group.cohort else 0
        group.slack_epochs = group.slack_epochs + 1 if 2 * needed <= slots else 0
        if needed > slots or group.slack_epochs > PATIENCE:
            self._vacate(group)
        if group.cohort is None:
            # Exactly what is needed at first; doubling after that, so that a growing cohort is seldom rebuilt.
            slots = max(needed, min(2 * slots, self._limits[group.shape])) if needed > slots else needed
            key, like = next((key, job.members[0]) for key, job in group.jobs.items())
            selection = self.selector.select(like)
            self.notes.update(selection.notes)
            option = self.selector.options(like)[-1] if key in self._demoted else selection.option
            group.cohort = self.selector.cohort(like, slots, option)
            group.cohort.metrics = self._metrics
        for job in group.jobs.values():
            if not job.slots:
                starts = zip(job.members, job.states, strict=True)
                job.slots, job.states = [group.cohort.add(member, state, job.epoch) for member, state in starts], []
        self.engines.add(group.cohort.engine.name)
        return group.cohort

    def _vacate(self, group: _Group) -> None:
        for job in group.jobs.values():
            if group.cohort and job.slots:
                job.states, job.slots = [group.cohort.engine.state(slot) for slot in job.slots], []
        group.cohort, group.slack_epochs = None, 0

    def _disband(self, group: _Group, error: Exception) -> dict[str, Failure | Evicted]:
        """An epoch cut short leaves the weights unusable, so all of the cohort's jobs leave."""
        if isinstance(error, OSError | torch.AcceleratorError) and not out_of_memory(error):
            raise error  # the disk or the device is at fault, and no trial is
        engine = group.cohort and group.cohort.engine
        keys, size, alone = list(group.jobs), group.size, len(group.jobs) == len(self._group_of) == 1
        oversized = group.cohort is not None and group.cohort.slots > size
        group.jobs, group.cohort = {}, None
        for key in keys:
            del self._group_of[key]
        cause = f"{type(error).__name__}: {error}"
        if out_of_memory(error):
            if alone and not oversized:
                return {keys[0]: Failure(f"out of memory: the trial is too large to run alone ({cause})", retry=True)}
            self._limits[group.shape] = max(1, size // 2)
            self.notes.add("the device ran out of memory, so the cohort was made smaller")
        elif len(keys) > 1:
            self._suspects.update(keys)
        elif keys[0] in self._demoted or (engine and engine.kind is self._model.plain_engine()):
            return {keys[0]: Failure(cause, retry=isinstance(error, ImportError))}
        else:
            self._suspects.add(keys[0])
            self._demoted[keys[0]] = f"a trial went on as the plain module, since its engine failed: {one_line(error)}"
        return dict.fromkeys(keys, Evicted())


def _mean(values: list[float]) -> float:
    return fmean(values) if all(abs(value) < torch.inf for value in values) else torch.nan

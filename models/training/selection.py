"""Picks the fastest engine that works on this device and agrees with the plain module, once for each shape."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from paceline.models.activity import doing
from paceline.models.device import out_of_memory
from paceline.models.engine import Engine, Option, Unavailable
from paceline.models.engines.padding import Padded, shapes_of
from paceline.models.errors import one_line
from paceline.models.model import Model
from paceline.models.params import Params
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.parity import Mismatch, Reference
from paceline.models.training.subsets import DeviceData, Shelf

MAX_DEATHS = 2  # of a worker during one engine's check. A single one may have been a kill from outside


class GpuUnfit(Exception):
    """The plain module trains on the CPU, but not on this GPU."""


@dataclass(frozen=True)
class Selection:
    option: Option
    notes: tuple[str, ...] = ()  # why each faster engine is not used


class Selector:
    """`deaths` outlives this process. With it, an engine that crashes the process in its check is passed over too."""

    def __init__(self, model: Model[Any], data: DeviceData, deaths: Shelf | None = None) -> None:
        self.model, self.data, self._deaths = model, data, deaths
        self._selections: dict[Hashable, Selection] = {}

    def select(self, member: Member) -> Selection:
        shape, settings = self.model.shape(member.params, self.data.schema), repr(member.params)
        if known := self._selections.get(shape) or self._selections.get(settings):
            return known
        notes: list[str] = []
        try:
            for option, obstacle in self.survey(member):
                if not obstacle:
                    return self._selections.setdefault(shape, Selection(option, tuple(notes)))
                notes.append(obstacle)
        except _NoReference:
            # The fault may lie in this trial's own settings, so the next trial of the shape is asked again.
            return self._selections.setdefault(settings, Selection(self.options(member)[len(notes)], tuple(notes)))
        raise AssertionError("the plain engine has no obstacle")

    def cohort(self, member: Member, slots: int, option: Option | None = None) -> Cohort:
        engine = (option or self.select(member).option).build(slots)
        return Cohort(self.model, member, self.data, slots, engine)

    def options(self, member: Member) -> list[Option]:
        """The fastest first, and the plain module last."""
        model, schema = self.model, self.data.schema
        if not (wider := model.padded(member.params, schema)):
            return self._options(member.params)
        shapes, widen = shapes_of(model.random_state(wider, 0, schema)), partial(model.padded, schema=schema)

        def padded(option: Option) -> Option:
            return Option(lambda slots: Padded(option.build(slots), shapes, widen), option.slots)

        return [*map(padded, self._options(wider))]

    def _options(self, params: Params) -> list[Option]:
        model, schema, device = self.model, self.data.schema, self.data.device
        return [
            Option(
                lambda slots: model.engine(params, schema, slots, device), lambda: model.slots(params, schema, device)
            ),
            *model.fallbacks(params, schema, device),
            Option(lambda slots: model.plain_engine()(model, params, schema, slots, device)),
        ]

    def survey(self, member: Member) -> Iterator[tuple[Option, str | None]]:
        """Checks each option as it is asked for. Yields it with the reason why it cannot be used, if there is one."""
        *faster, plain = self.options(member)
        reference = None
        for number, option in enumerate(faster):
            try:
                slots = min(option.slots(), 2)
                engine = option.build(slots)
            except Exception as error:
                yield option, str(error) if isinstance(error, Unavailable) else f"an engine failed: {one_line(error)}"
                continue
            if engine.kind is self.model.plain_engine():
                plain = option
                break
            reference = reference or self._reference(member)
            label, failure = engine.label, self._check(number, reference, engine, slots)
            del engine
            yield option, failure and f"the {label} engine failed its check: {failure}"
        if self.data.device.type == "cuda" and not reference:
            self._reference(member)
        yield plain, None

    def _check(self, number: int, reference: Reference, engine: Engine, slots: int) -> str | None:
        name, failure = f"engine-{number}", None
        deaths = ((self._deaths and self._deaths.get(name)) or b"").count(b"+")
        if deaths >= MAX_DEATHS:
            return f"it crashed the worker {deaths} times"
        self._record(name, deaths + 1)
        try:
            with doing(f"checking {name}"):  # no trial is to blame for what happens here
                reference.check(engine, slots)
        except Exception as error:
            failure = str(error) if isinstance(error, Mismatch) else one_line(error)
        if self.data.device.type == "cuda":
            torch.cuda.synchronize()  # raises if a kernel has left CUDA unusable, which ends this worker
        self._record(name, 0)
        return failure

    def _reference(self, member: Member) -> Reference:
        try:
            return Reference(self.model, member, self.data)
        except Exception as error:
            if out_of_memory(error) or self.data.device.type == "cpu":
                raise _NoReference from error
            cause = one_line(error)
        try:
            Reference(self.model, member, self.data.on(torch.device("cpu")))
        except Exception as error:
            raise _NoReference from error
        raise GpuUnfit(f"{self.model.name} trains on the CPU, but fails on the GPU ({cause})")

    def _record(self, name: str, deaths: int) -> None:
        if self._deaths:
            self._deaths.put(name, b"+" * deaths)


class _NoReference(Exception):
    """The plain module cannot take the step, so there is nothing to compare an engine with."""

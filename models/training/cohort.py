"""K members trained in lock-step, an epoch at a time. Between epochs any slot can be emptied or refilled."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.models import masks
from paceline.models.activity import beat
from paceline.models.device import without_denormals
from paceline.models.engine import Batch, Engine, State
from paceline.models.engines.graphs import Graph
from paceline.models.model import AVERAGED, Model
from paceline.models.params import Params, balances
from paceline.models.tape import Tape
from paceline.models.training import augment
from paceline.models.training.averaging import Average
from paceline.models.training.schedule import learning_rates
from paceline.models.training.subsets import DeviceData, Rows, Scaling, Subset

Metrics = dict[str, float]
EVALUATION_ROWS = {"cpu": 256, "cuda": 512}


@dataclass(frozen=True)
class Member:
    params: Params
    seed: int  # below 2**31
    rows: Rows = field(default_factory=Rows)


def diverged(metrics: Metrics) -> bool:
    return not all(math.isfinite(metrics[name]) for name in ("train_loss", "val_loss") if name in metrics)


class Cohort:
    """`like` gives the shape and the number of rows, which all members must share.

    By default it runs on the model's fastest engine, unchecked. A `Selector` makes cohorts whose engine is checked.
    """

    def __init__(
        self, model: Model[Any], like: Member, data: DeviceData, slots: int, engine: Engine | None = None
    ) -> None:
        self.model, self.data, self.slots = model, data, slots
        self.engine = engine or model.engine(like.params, data.schema, slots, data.device)
        self.graphed = self.engine.capturable and data.device.type == "cuda"
        self.taped = self.engine.replayable and data.device.type == "cpu"
        self.metrics: Collection[str] = ()  # to compute besides the model's own
        self.members: dict[int, Member] = {}
        self.epochs: dict[int, int] = {}  # completed, by slot
        self.outputs: dict[int, Tensor] = {}  # on the validation rows after the last epoch, in the user's units

        self._as_is = model.takes_integers(like.params, data.schema)
        subset = data.subset(like.rows, self._as_is)
        batch_size = min(like.params.batch_size, len(subset.train))
        self.steps = len(subset.train) // batch_size

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=data.device)

        # A CUDA graph or a tape reads these, so they only ever change in place.
        self._order = zeros(self.steps, slots, batch_size, dtype=torch.int64)
        self._rates = zeros(self.steps, slots)
        self._taken, self._keys = zeros(2, self.steps, slots, dtype=torch.int32)
        self._cursor = zeros(1, dtype=torch.int64)
        self._loss, self._strengths = zeros(slots), {kind: zeros(slots) for kind in augment.KINDS}
        self._scaling = Scaling(*zeros(2, slots, 1, *subset.inputs.shift.shape) + 1)
        self._target_scaling = Scaling(*zeros(2, slots, 1, data.schema.targets) + 1)
        self._train = zeros(slots, len(subset.train), dtype=torch.int64)
        self._validation = zeros(slots, len(subset.validation), dtype=torch.int64)
        self._graph, self._tape = Graph(), Tape()
        self._augmenting: set[Any] = set()  # the kinds that a step applies
        self._average: Average | None = None  # of the last epoch

    def subset(self, slot: int) -> Subset:
        return self.data.subset(self.members[slot].rows, self._as_is)

    def add(self, member: Member, state: State | None = None, epoch: int = 0) -> int:
        """Starts a member, or continues it from its `state` after `epoch` epochs. Returns its slot."""
        if len(self.members) == self.slots:
            raise RuntimeError(f"all {self.slots} slots of the cohort are taken")
        slot = next(slot for slot in range(self.slots) if slot not in self.members)
        params, subset = member.params, self.data.subset(member.rows, self._as_is)
        self.engine.load(slot, params, state or self.model.initial(params, member.seed, subset))
        self.members[slot], self.epochs[slot], self._average = member, epoch, None
        self._tape = Tape()
        for kind, strengths in self._strengths.items():
            strengths[slot] = params.augment_strength if params.augment == kind else 0
        for stacked, own in (self._scaling, subset.inputs), (self._target_scaling, subset.targets):
            if own:
                stacked.shift[slot], stacked.scale[slot] = own.shift, own.scale
        self._train[slot], self._validation[slot] = subset.train, subset.validation
        return slot

    def remove(self, slot: int) -> None:
        del self.members[slot], self.epochs[slot]
        self.engine.clear(slot)
        self._tape = Tape()

    def train_epoch(self, averaged: Collection[int] = ()) -> dict[int, Metrics]:
        """Trains every member for one epoch, and returns the metrics of the weights that it ends with, by slot.

        The slots in `averaged` also get the validation metrics of the epoch's mean weights.
        """
        if not self.members:
            return {}
        memory = self.engine.memory() if averaged else None
        self._average = Average(memory, self.steps) if memory else None
        losses = self.train_steps(self.steps).tolist()
        for slot in self.members:
            self.epochs[slot] += 1
        metrics, self.outputs = self._validate(self.members)
        metrics = {slot: {"train_loss": losses[slot]} | own for slot, own in metrics.items()}
        if self._average and self._validation.shape[1]:
            with self.mean_weights():
                for slot, own in self._validate(averaged)[0].items():
                    metrics[slot] |= {AVERAGED + name: value for name, value in own.items()}
        return metrics

    @contextmanager
    def mean_weights(self) -> Iterator[None]:
        """Within the block, the members have the mean weights of their last epoch, if that one was `averaged`."""

        def stand_still(count: int) -> None:
            self._rates.zero_()
            self._cursor.zero_()
            for _ in range(count):
                self.take_step()

        with self._average.in_place(self._order.shape[2], stand_still) if self._average else nullcontext():
            yield

    def train_steps(self, count: int) -> Tensor:
        """Takes the first steps of each member's next epoch, and returns their mean losses [K]."""
        self.plan_epoch()
        for taken in range(1, count + 1):
            self.take_step()
            if self._average:
                self._average.observe(taken)
        return self._loss / count

    def take_step(self) -> None:
        """The next step of the plan."""
        beat()
        if self.graphed:
            self._graph.run(self._step)
        else:
            with without_denormals():
                if self.taped:
                    self._tape.run(self._step)
                else:
                    self._step()

    def evaluate(self, call: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """The engine's `predict` or `features` on each slot's rows [K, N], in chunks."""
        chunks = rows.split(EVALUATION_ROWS[self.data.device.type], 1)
        return torch.cat([call(self._inputs(chunk)) for chunk in chunks], 1)

    def fitting_rows(self, slot: int) -> Tensor:
        """The rows to fit a head on, with each class as often as the member's training meets it."""
        subset, member = self.subset(slot), self.members[slot]
        return subset.train[subset.shuffle(member.seed, 0, True)] if balances(member.params) else subset.train

    def plan_epoch(self) -> None:
        """Lays out every step's rows, rates and keys on the host, so that each reaches the device in one copy."""
        steps, slots, batch_size = self._order.shape
        shuffles, rates = np.zeros((slots, steps * batch_size), np.int64), np.zeros((steps, slots), np.float32)
        seeds, taken = np.zeros(slots, np.int32), np.zeros((steps, slots), np.int32)
        for slot, member in self.members.items():
            epoch = self.epochs[slot]
            shuffle = self.subset(slot).shuffle(member.seed, epoch, balances(member.params))
            shuffles[slot], rates[:, slot] = shuffle[: steps * batch_size], learning_rates(member.params, epoch, steps)
            seeds[slot], taken[:, slot] = member.seed, epoch * steps + np.arange(steps)
        rows = self._train.gather(1, torch.from_numpy(shuffles).to(self.data.device))
        self._order.copy_(rows.view(slots, steps, batch_size).transpose(0, 1))
        self._rates.copy_(torch.from_numpy(rates))
        self._taken.copy_(torch.from_numpy(taken))
        self._keys.copy_(masks.derive(torch.from_numpy(seeds), torch.from_numpy(taken)))
        self._cursor.zero_()
        self._loss.zero_()
        augmenting = {member.params.augment for member in self.members.values()} - {False}
        # A graph holds a whole step's memory, so there is only one. If it augments, it also serves members that do not.
        if augmenting - self._augmenting or not self.graphed:
            self._graph, self._augmenting = Graph(), augmenting

    def _inputs(self, rows: Tensor) -> Tensor:
        beat()
        x = self.data.x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return self._scaling.apply(x, blanks=bool(self.data.schema.encoding))

    def _step(self) -> None:
        plans = self._order, self._rates, self._taken, self._keys
        rows, eta, taken, key = (plan.index_select(0, self._cursor)[0] for plan in plans)
        x, y = self._inputs(rows), self.data.y[rows]
        for kind, change in augment.KINDS.items():
            if kind in self._augmenting:
                x = change(x, self._strengths[kind], key)
        if self.data.schema.regression:
            y = self._target_scaling.apply(y, blanks=False)
        self._loss += self.engine.step(Batch(x, y, eta, taken, key))
        self._cursor += 1

    def _validate(self, slots: Collection[int]) -> tuple[dict[int, Metrics], dict[int, Tensor]]:
        metrics: dict[int, Metrics] = {slot: {} for slot in slots}
        kept: dict[int, Tensor] = {}
        if self._validation.shape[1] == 0:
            return metrics, kept
        all_outputs = self.evaluate(self.engine.predict, self._validation).float().cpu()
        all_targets = self.data.y[self._validation].cpu()
        for slot in slots:
            outputs, targets, scaling = all_outputs[slot], all_targets[slot], self.subset(slot).targets
            if scaling:
                loss = self.model.loss(outputs, (targets - scaling.shift.cpu()) / scaling.scale.cpu())
                outputs = scaling.invert(outputs)
            else:
                loss = self.model.loss(outputs, targets)
            metrics[slot]["val_loss"], kept[slot] = loss.item(), outputs
            if not diverged(metrics[slot]):  # a user's metric need not cope with NaN
                metrics[slot] |= self.model.scores(outputs, targets, self.metrics)
        return metrics, kept

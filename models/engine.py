"""The boundary between a cohort and whatever computes its steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A member's state: the plain module's `state_dict`, plus entries whose names begin with OPTIMIZER.
# It is the same for every engine, so a member can move between engines, devices and cohort sizes.
State = dict[str, Tensor]
OPTIMIZER = "optimizer/"


@dataclass(frozen=True)
class Batch:
    """One step's input for all K slots, on the device. Rows of empty slots are valid but meaningless."""

    x: Tensor  # [K, B, *input_shape] float32, normalised
    y: Tensor  # [K, B] or for multilabel [K, B, classes] int64, or [K, B, targets] float32
    eta: Tensor  # [K] float32
    step: Tensor  # [K] int32, steps that each member has taken before this one
    key: Tensor  # [K] int32, this step's key for `masks`


@dataclass(frozen=True)
class Memory:
    """All that an engine's step changes, as the tensors that it works on in place."""

    weights: Tensor  # [K, P], the trainable ones
    statistics: list[tuple[Tensor, float]]  # batch norm's running ones, each with its momentum
    others: list[Tensor]  # such as the optimizer's state. The statistics may be among them

    @contextmanager
    def restored(self) -> Iterator[None]:
        """After the block, all of it is as it was before."""
        changed = [self.weights, *(tensor for tensor, _ in self.statistics), *self.others]
        before = [tensor.clone() for tensor in changed]
        try:
            yield
        finally:
            torch._foreach_copy_(changed, before)


class Engine(ABC):
    """K members of one shape. No member's result may depend on another's, even on one that holds NaN."""

    name: str
    rounding = 1e-5  # the relative error that its arithmetic gives a layer's output
    # Whether `step` may be recorded once as a CUDA graph: it never waits for the device, and `load` and `clear`
    # change its tensors in place.
    capturable = False
    # Whether it may be recorded on a CPU's `Tape`, after each `load` and `clear`: all that its Python does is to call
    # operators, and always the same ones.
    replayable = False

    @property
    def kind(self) -> type[Engine]:
        """The class that computes the steps."""
        return type(self)

    @property
    def label(self) -> str:
        """Tells apart the variants of one engine."""
        return self.name

    @property
    def notes(self) -> set[str]:
        """What a user should know of the steps so far."""
        return set()

    @abstractmethod
    def load(self, slot: int, params: Any, state: State) -> None:
        """Puts a member in a slot. Without optimizer entries in `state`, its optimizer starts afresh."""

    @abstractmethod
    def clear(self, slot: int) -> None:
        """Empties a slot."""

    @abstractmethod
    def state(self, slot: int) -> State:
        """A copy of a member's state, on the CPU."""

    @abstractmethod
    def step(self, batch: Batch) -> Tensor:
        """Trains every member on its batch, and returns the losses [K]."""

    @abstractmethod
    def predict(self, x: Tensor) -> Tensor:
        """Outputs [K, N, outputs] in evaluation mode, for inputs [K, N, *input_shape]."""

    def features(self, x: Tensor) -> Tensor:
        """What the plain module's `features` gives, [K, N, features]. Only models with SVM heads need it."""
        raise NotImplementedError(f"the {self.name} engine has no features for a head")

    def memory(self) -> Memory | None:
        """An engine that gives None cannot average its weights, and its trials are judged by their last ones."""
        return None


@dataclass(frozen=True)
class Option:
    """One way to train a network on a device."""

    build: Callable[[int], Engine]  # given the number of slots
    slots: Callable[[], int] = lambda: 1  # the fewest that keep the device busy


class Unavailable(Exception):
    """An engine does not cover this network, or cannot run on this machine. The message says why, and what to do."""

"""Lets networks of different widths share a cohort, each filled up with units whose weights are all 0.

Such a unit gives 0 and receives no gradient, so it stays at 0, and the other units train as they would without it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.models.engine import OPTIMIZER, Batch, Engine, Memory, State

type Shapes = Mapping[str, torch.Size]


def shapes_of(state: State) -> Shapes:
    return {name: tensor.shape for name, tensor in state.items()}


def resized(state: State, shapes: Shapes) -> State:
    """Each tensor cut, or filled up with 0, to the shape of its name. The optimizer's follow their weights'."""
    out = dict(state)
    for name, tensor in state.items():
        if (shape := shapes[name.split("/", 2)[2] if name.startswith(OPTIMIZER) else name]) != tensor.shape:
            common = tuple(slice(min(sizes)) for sizes in zip(shape, tensor.shape, strict=True))
            out[name] = tensor.new_zeros(shape)
            out[name][common] = tensor[common]
    return out


class Padded(Engine):
    """An engine of wider networks, whose state has those `shapes`. `widen` gives a member's settings there."""

    def __init__(self, engine: Engine, shapes: Shapes, widen: Callable[[Any], Any]) -> None:
        self._engine, self._shapes, self._widen = engine, shapes, widen
        self.name, self.rounding = engine.name, engine.rounding
        self.capturable, self.replayable = engine.capturable, engine.replayable
        self._own: dict[int, Shapes] = {}

    @property
    def kind(self) -> type[Engine]:
        return self._engine.kind

    @property
    def label(self) -> str:
        return self._engine.label

    def load(self, slot: int, params: Any, state: State) -> None:
        self._own[slot] = shapes_of(state)
        self._engine.load(slot, self._widen(params), resized(state, self._shapes))

    def clear(self, slot: int) -> None:
        self._engine.clear(slot)

    def state(self, slot: int) -> State:
        return resized(self._engine.state(slot), self._own[slot])

    def step(self, batch: Batch) -> Tensor:
        return self._engine.step(batch)

    def predict(self, x: Tensor) -> Tensor:
        return self._engine.predict(x)

    def memory(self) -> Memory | None:
        return self._engine.memory()

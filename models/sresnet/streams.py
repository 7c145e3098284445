"""The engine for a GPU or a shape that the kernels do not cover: plain modules, side by side in one CUDA graph."""

from typing import Any

import torch
from torch import Tensor

from paceline.models.data.dataset import Schema
from paceline.models.engine import Batch, State
from paceline.models.engines import graphs
from paceline.models.engines.reference import ReferenceEngine
from paceline.models.model import Model
from paceline.models.params import Params


class StreamsEngine(ReferenceEngine):
    """A graph replays on fixed memory, so each slot keeps its module, and empty slots go on computing."""

    name = "streams"
    capturable = True

    def __init__(self, model: Model[Any], params: Params, schema: Schema, slots: int, device: torch.device) -> None:
        super().__init__(model, params, schema, slots, device)
        for slot in range(slots):
            self._modules[slot] = self._bind(slot, model.build(params, schema))

    def load(self, slot: int, params: Params, state: State) -> None:
        self._stack.load(slot, params, state)
        # The buffers hold all else that differs between members: batch norm's statistics, `p_s` and `p_h`.
        for kept, new in zip(self._modules[slot].buffers(), self._restore(params, state).buffers(), strict=True):
            kept.copy_(new)

    def clear(self, slot: int) -> None:
        pass

    def step(self, batch: Batch) -> Tensor:
        losses = torch.zeros_like(batch.eta)
        self._stack.grads.zero_()

        def differentiate(slot: int) -> None:
            losses[slot] = self._differentiate(self._modules[slot], batch.x[slot], batch.y[slot], batch.key[slot])

        graphs.fan_out(differentiate, self._modules)
        self._stack.update(batch)
        return losses

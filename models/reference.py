"""The engine that runs anywhere: each member is the plain module itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.data.dataset import Schema
from paceline.models.engine import OPTIMIZER, Batch, Engine, State
from paceline.models.model import Model
from paceline.models.params import Params
from paceline.models.stack import Stack


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


class ReferenceEngine(Engine):
    name = "reference"

    def __init__(
        self,
        model: Model[Any],
        params: Params,
        schema: Schema,
        slots: int,
        device: torch.device,
        note: str | None = None,
    ) -> None:
        self.note = note
        self._model, self._schema, self._slots, self._device = model, schema, slots, device
        self._stack = Stack(trainable(model.build(params, schema)), params.optimizer, slots, device)
        self._modules: dict[int, nn.Module] = {}

    def load(self, slot: int, params: Params, state: State) -> None:
        module = self._model.build(params, self._schema)
        module.load_state_dict({name: tensor for name, tensor in state.items() if not name.startswith(OPTIMIZER)})
        module.to(self._device)
        self._stack.load(slot, params, state)
        values, grads = self._stack.views(self._stack.values[slot]), self._stack.views(self._stack.grads[slot])
        for name, weight in trainable(module).items():
            weight.data, weight.grad = values[name], grads[name]
        self._modules[slot] = module.train()

    def clear(self, slot: int) -> None:
        del self._modules[slot]

    def state(self, slot: int) -> State:
        own = self._modules[slot].state_dict()
        copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in own.items()}
        return copies | self._stack.state(slot)

    def step(self, batch: Batch) -> Tensor:
        losses = torch.zeros(self._slots, device=self._device)
        for slot, module in self._modules.items():
            self._stack.grads[slot].zero_()
            loss = self._model.loss(self._model.forward(module, batch.x[slot], batch.key[slot]), batch.y[slot])
            loss.backward()
            self._stack.update(batch, slice(slot, slot + 1))
            losses[slot] = loss.detach()
        return losses

    def predict(self, x: Tensor) -> Tensor:
        return self._evaluate(x, lambda module, rows: module(rows))

    def features(self, x: Tensor) -> Tensor:
        return self._evaluate(x, lambda module, rows: module.features(rows))

    @torch.no_grad()
    def _evaluate(self, x: Tensor, call: Callable[[Any, Tensor], Tensor]) -> Tensor:
        outputs = {}
        for slot, module in self._modules.items():
            outputs[slot] = call(module.eval(), x[slot])
            module.train()
        blank = torch.zeros_like(next(iter(outputs.values())))
        return torch.stack([outputs.get(slot, blank) for slot in range(self._slots)])

"""The engine that runs anywhere: each member is the plain module itself."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.data.dataset import Schema
from paceline.models.device import move
from paceline.models.engine import OPTIMIZER, Batch, Engine, Memory, State
from paceline.models.engines.stack import Stack
from paceline.models.model import Model
from paceline.models.params import Params
from paceline.models.torch_internals import load_state


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def snapshot(tensors: Mapping[str, Tensor]) -> State:
    """Copies on the CPU that safetensors can store: contiguous, and apart even where weights are tied."""
    return {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def running_statistics(module: nn.Module) -> Iterator[tuple[str, float]]:
    """The name of each buffer that batch norm keeps as a moving average, with its momentum. A frozen one has none."""
    module.train()
    for name, _ in module.named_buffers():
        owner, _, own = name.rpartition(".")
        momentum = getattr(part, "momentum", None) if (part := module.get_submodule(owner)).training else None
        if own in ("running_mean", "running_var") and isinstance(momentum, float) and momentum > 0:
            yield name, momentum


class ReferenceEngine(Engine):
    name = "reference"

    def __init__(self, model: Model[Any], params: Params, schema: Schema, slots: int, device: torch.device) -> None:
        self._model, self._schema, self._slots, self._device = model, schema, slots, device
        # Where this is the last resort, and what the other engines are checked against, it uses no Triton.
        template = self._laid_out(trainable(model.build(params, schema)))
        self._stack = Stack(template, params.optimizer, slots, device, self.capturable)
        self._modules: dict[int, nn.Module] = {}

    def _laid_out(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """In the memory layouts that this engine keeps them in."""
        return weights

    def load(self, slot: int, params: Params, state: State) -> None:
        self._stack.load(slot, params, state)
        self._modules[slot] = self._bind(slot, self._restore(params, state))

    def _restore(self, params: Params, state: State) -> nn.Module:
        module = self._model.build(params, self._schema)
        load_state(module, {name: tensor for name, tensor in state.items() if not name.startswith(OPTIMIZER)})
        return module

    def _bind(self, slot: int, module: nn.Module) -> nn.Module:
        """The module on the device, with the slot's row of the stack for its weights and gradients."""
        values, grads = self._stack.views(self._stack.values[slot]), self._stack.views(self._stack.grads[slot])
        for name, weight in trainable(move(module, self._device)).items():
            weight.data, weight.grad = values[name], grads[name]
        return module.train()

    def clear(self, slot: int) -> None:
        del self._modules[slot]

    def state(self, slot: int) -> State:
        return snapshot(self._modules[slot].state_dict()) | self._stack.state(slot)

    def memory(self) -> Memory:
        modules = self._modules.values()
        statistics = [(one.get_buffer(name), rate) for one in modules for name, rate in running_statistics(one)]
        return self._stack.memory(statistics, [buffer for module in modules for buffer in module.buffers()])

    def step(self, batch: Batch) -> Tensor:
        losses = torch.zeros(self._slots, device=self._device)
        for slot, module in self._modules.items():
            self._stack.grads[slot].zero_()
            losses[slot] = self._differentiate(module, batch.x[slot], batch.y[slot], batch.key[slot])
            self._stack.update(batch, slice(slot, slot + 1))
        return losses

    def _differentiate(self, module: nn.Module, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        """Leaves one member's gradients in its weights, and returns its loss."""
        loss = self._model.training_loss(module, self._model.forward(module, x, key), y)
        loss.backward()
        return loss.detach()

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

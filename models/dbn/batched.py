"""K networks as batched matrix products. The backward pass is written out, so gradients land straight in the stack."""

import torch
from torch import Tensor

from paceline.models.data.dataset import Schema
from paceline.models.dbn import DBNParams
from paceline.models.dbn.network import DBN, LMS_PRECISION, dropout_mask
from paceline.models.engine import Batch, Engine, Memory, State
from paceline.models.engines.losses import loss_and_gradient, one_hot
from paceline.models.engines.reference import trainable
from paceline.models.engines.stack import Stack

LAYERS = 3


class BatchedEngine(Engine):
    name = "batched"
    replayable = True

    def __init__(
        self, params: DBNParams, schema: Schema, slots: int, device: torch.device, capturable: bool = True
    ) -> None:
        self.capturable = capturable
        with torch.device("meta"):
            template = DBN(params, schema)
        self._stack = Stack(trainable(template), params.optimizer, slots, device, triton=capturable)
        self._frozen = {
            name: torch.zeros(slots, *weight.shape, device=device)
            for name, weight in template.named_parameters()
            if not weight.requires_grad
        }
        self._values = self._stack.views(self._stack.values) | self._frozen  # [K, units, inputs] and [K, units]
        self._grads = self._stack.views(self._stack.grads)
        self._keep = torch.ones(len(template.keep), slots, device=device)
        self._lms = template.lms
        self._schema, self._gain, self._noprop = schema, template.gain, params.fine_tuning == "noprop"

    @property
    def label(self) -> str:
        return self.name if self.capturable else f"{self.name} (without a graph)"

    def load(self, slot: int, params: DBNParams, state: State) -> None:
        self._stack.load(slot, params, state)
        for name, values in self._frozen.items():
            values[slot] = state[name]
        self._keep[:, slot] = torch.tensor(params.keep(self._schema))

    def clear(self, slot: int) -> None:
        """Nothing to do: an empty slot goes on computing, and nobody reads it."""

    def state(self, slot: int) -> State:
        frozen = {name: values[slot].to("cpu", copy=True) for name, values in self._frozen.items()}
        return self._stack.state(slot) | frozen

    def memory(self) -> Memory:
        return self._stack.memory()

    def step(self, batch: Batch) -> Tensor:
        h, passes = batch.x.flatten(2), []
        for layer in range(LAYERS):
            h = h.sigmoid_() if layer else h
            mask = dropout_mask(batch.key, layer, h.shape[1:], self._keep[layer]) if len(self._keep) else None
            inputs = h if mask is None else h * mask
            passes.append((h, mask, inputs))
            h = self._linear(layer, inputs)
        losses, grad = self._loss(h.mul_(self._gain), batch.y)
        grad *= self._gain
        for layer, (h, mask, inputs) in reversed(list(enumerate(passes))):
            torch.bmm(grad.mT, inputs, out=self._grads[f"layers.{layer}.weight"])
            self._grads[f"layers.{layer}.bias"].copy_(grad.sum(1))
            if layer == 0 or self._noprop:
                break
            grad = torch.bmm(grad, self._values[f"layers.{layer}.weight"])
            grad = torch.ops.aten.sigmoid_backward(grad if mask is None else grad.mul_(mask), h)
        self._stack.update(batch)
        return losses

    def predict(self, x: Tensor) -> Tensor:
        h = x.flatten(2)
        for layer in range(LAYERS):
            h = self._linear(layer, h.sigmoid_() if layer else h)
        return h.mul_(self._gain)

    def _linear(self, layer: int, x: Tensor) -> Tensor:
        return torch.baddbmm(
            self._values[f"layers.{layer}.bias"][:, None], x, self._values[f"layers.{layer}.weight"].mT
        )

    def _loss(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's mean loss [K], and its gradient by the outputs."""
        if not self._lms:
            return loss_and_gradient(outputs, y)
        rows, miss = outputs.shape[1], outputs / LMS_PRECISION - one_hot(y, outputs.shape[2])  # Widrow and Hoff's rule
        return miss.square().sum((1, 2)) / (2 * rows), miss / (rows * LMS_PRECISION)

"""K networks as batched matrix products. The backward pass is written out, so gradients land straight in the stack.

Activations are [K, units, rows], so that every elementwise operation runs along the rows.
"""

import math

import torch
from torch import Tensor

from paceline.models.data.dataset import Schema
from paceline.models.engine import Batch, Engine, Memory, State
from paceline.models.engines.losses import loss_and_gradient
from paceline.models.engines.reference import trainable
from paceline.models.engines.stack import Stack
from paceline.models.mlp import MLPParams
from paceline.models.mlp.network import GAIN, MLP, clipped, dropout_masks


class BatchedEngine(Engine):
    name = "batched"
    replayable = True

    def __init__(
        self, params: MLPParams, schema: Schema, slots: int, device: torch.device, capturable: bool = True
    ) -> None:
        self.capturable, self._shape = capturable, params
        template = MLP(self._shape, schema)
        self._stack = Stack(trainable(template), params.optimizer, slots, device, triton=capturable)
        self._values, self._grads = self._stack.views(self._stack.values), self._stack.views(self._stack.grads)
        self._numbers, self._embedding = template.numbers.to(device), params.embedding(schema)
        self._scaling = {
            name: torch.ones(slots, len(template.centre), 1, device=device) for name in ("centre", "spread")
        }
        self._keep = torch.ones(slots, device=device)
        self._sharpness = torch.ones(slots, 1, 1, device=device)

    @property
    def label(self) -> str:
        return self.name if self.capturable else f"{self.name} (without a graph)"

    def load(self, slot: int, params: MLPParams, state: State) -> None:
        self._stack.load(slot, params, state)
        for name, values in self._scaling.items():
            values[slot, :, 0] = state[name]
        self._keep[slot], self._sharpness[slot] = params.p_h, params.sharpness

    def clear(self, slot: int) -> None:
        """Nothing to do: an empty slot goes on computing, and nobody reads it."""

    def state(self, slot: int) -> State:
        scaling = {name: values[slot, :, 0].to("cpu", copy=True) for name, values in self._scaling.items()}
        return self._stack.state(slot) | scaling

    def memory(self) -> Memory:
        return self._stack.memory()

    def step(self, batch: Batch) -> Tensor:
        with torch.inference_mode(batch.x.device.type == "cpu"):  # where every operation's overhead counts
            return self._step(batch)

    def _step(self, batch: Batch) -> Tensor:
        depth, grads = self._shape.depth, self._grads
        x, numbers, angles, cosines, h = self._embed(batch.x)
        kept = dropout_masks(batch.key, self._shape.width, depth, h.shape[2], self._keep)
        inputs, slopes = [h], []
        for layer in range(depth):
            sums = self._linear(layer, inputs[-1])
            squashed = (sums * self._sharpness).sigmoid_()
            factor = squashed * kept[:, :, layer]
            inputs.append(sums.mul_(factor))
            slopes.append(
                factor.addcmul_(inputs[-1], torch.addcmul(self._sharpness, squashed, self._sharpness, value=-1))
            )
        losses, grad = loss_and_gradient(self._linear(depth, inputs[-1]).mT, batch.y)
        grad = grad.mT
        for layer in reversed(range(depth + 1)):
            grads[f"layers.{layer}.weight"].copy_(torch.bmm(grad, inputs[layer].mT))
            grads[f"layers.{layer}.bias"].copy_(grad.sum(2))
            grad = torch.bmm(self._values[f"layers.{layer}.weight"].mT, grad)
            if layer:
                grad *= slopes[layer - 1]
        by_inputs, by_waves = grad[:, : x.shape[1]], grad[:, x.shape[1] :].unflatten(1, self._embedding)
        torch.mul(cosines.mul_(by_waves).sum(3), GAIN, out=grads["amplitude"])
        # The gradient by the angles, but for this factor on each wave.
        by_angles, factor = angles.sin_().mul_(by_waves), self._values["amplitude"] * -(GAIN**2)
        grads["phase"].copy_((by_angles.sum(3) * factor).flatten(1))
        factor *= math.tau
        grads["frequency"].copy_(((by_angles * numbers).sum(3) * factor).flatten(1))
        factor *= self._wave("frequency")[..., 0]
        by_inputs.index_add_(1, self._numbers, by_angles.mul_(factor[..., None]).sum(2))
        torch.mul((by_inputs * x).sum(2, keepdim=True), GAIN, out=grads["gate"])
        self._stack.update(batch)
        return losses

    def predict(self, x: Tensor) -> Tensor:
        h = self._embed(x)[-1]
        for layer in range(self._shape.depth):
            h = self._linear(layer, h)
            h *= (h * self._sharpness).sigmoid_()
        return self._linear(self._shape.depth, h).mT

    def _embed(self, x: Tensor) -> tuple[Tensor, ...]:
        """The scaled inputs, the gated numbers, the waves' angles and cosines, and the first layer's inputs."""
        x = clipped(x.flatten(2).mT.contiguous(), **self._scaling)
        gated = x * (GAIN * self._values["gate"])
        numbers = gated.index_select(1, self._numbers)[:, :, None]  # [K, numbers, 1, rows]
        angles = (numbers * (self._wave("frequency") * (GAIN * math.tau))).add_(self._wave("phase"), alpha=GAIN)
        cosines = angles.cos()
        waves = cosines * (GAIN * self._values["amplitude"][..., None])
        return x, numbers, angles, cosines, torch.cat([gated, waves.flatten(1, 2)], 1)

    def _wave(self, name: str) -> Tensor:
        return self._values[name].unflatten(1, (*self._embedding, 1))

    def _linear(self, layer: int, h: Tensor) -> Tensor:
        weight, bias = self._values[f"layers.{layer}.weight"], self._values[f"layers.{layer}.bias"]
        return torch.baddbmm(bias[..., None], weight, h)

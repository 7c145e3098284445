"""The trainable weights of K members in one buffer, and their optimizer."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from paceline.models.engine import OPTIMIZER, Batch, State
from paceline.models.params import Params

BETA2, EPSILON = 0.999, 1e-8  # torch.optim.AdamW's defaults


class Stack:
    """`values` and `grads` are [K, P]. Weights (two or more dimensions) come first, and only they are penalised.

    Each parameter keeps the memory layout of its template, such as channels-last.
    """

    def __init__(self, template: Mapping[str, Tensor], optimizer: str, slots: int, device: torch.device) -> None:
        self._layout: dict[str, tuple[torch.Size, tuple[int, ...], int]] = {}
        size = self.penalised = 0
        for name, tensor in sorted(template.items(), key=lambda item: item[1].dim() < 2):
            self._layout[name] = tensor.shape, torch.empty_like(tensor, device="meta").stride(), size
            size += -(-tensor.numel() // 16) * 16  # aligned for vector loads
            if tensor.dim() >= 2:
                self.penalised = size
        self.values = torch.zeros(slots, size, device=device)
        self.grads = torch.zeros_like(self.values)
        names = ("velocity", "square") if optimizer == "adamw" else ("velocity",)
        self.moments = {name: torch.zeros_like(self.values) for name in names}
        self._settings = torch.zeros(3, slots, 1, device=device)  # lambda1, lambda2, momentum
        self._row = torch.zeros(size)  # a member passes through here, to reach or leave the device in one copy
        self._parts = self.views(self._row)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of a [K, P] buffer as [K, *shape], or of one row as [*shape]."""
        return {
            name: flat.as_strided(
                (*flat.shape[:-1], *shape), (*flat.stride()[:-1], *strides), flat.storage_offset() + offset
            )
            for name, (shape, strides, offset) in self._layout.items()
        }

    def _buffers(self) -> dict[str, Tensor]:
        return {"": self.values} | {f"{OPTIMIZER}{name}/": moment for name, moment in self.moments.items()}

    @torch.no_grad()
    def load(self, slot: int, params: Params, state: State) -> None:
        self._settings[:, slot, 0] = torch.tensor([params.lambda1, params.lambda2, params.momentum])
        for prefix, buffer in self._buffers().items():
            if prefix and prefix + next(iter(self._parts)) not in state:
                buffer[slot] = 0
                continue
            self._row.zero_()  # the gaps between parameters too
            for name, part in self._parts.items():
                part.copy_(state[prefix + name])
            buffer[slot] = self._row

    def state(self, slot: int) -> State:
        state = {}
        for prefix, buffer in self._buffers().items():
            self._row.copy_(buffer[slot])
            for name, part in self._parts.items():
                state[prefix + name] = part.clone(memory_format=torch.contiguous_format)
        return state

    @torch.no_grad()
    def update(self, batch: Batch, rows: slice = slice(None)) -> None:
        """One optimizer step from `grads`, which it overwrites, with the elastic net of equation 4."""
        values, grads, velocity = self.values[rows], self.grads[rows], self.moments["velocity"][rows]
        lambda1, lambda2, momentum = self._settings[:, rows]
        eta = batch.eta[rows, None]
        weights, weight_grads = values[:, : self.penalised], grads[:, : self.penalised]
        weight_grads.addcmul_(weights.sign(), lambda1)
        if "square" not in self.moments:
            weight_grads.addcmul_(weights, lambda2, value=2)
            torch.addcmul(grads, velocity, momentum, out=velocity)
            values.addcmul_(velocity, eta, value=-1)
            return
        square, count = self.moments["square"][rows], batch.step[rows, None] + 1.0
        weights.mul_(1 - eta * lambda2)
        velocity.lerp_(grads, 1 - momentum)
        square.mul_(BETA2).addcmul_(grads, grads, value=1 - BETA2)
        spread = torch.sqrt(square, out=grads).div_((-torch.expm1(count * math.log(BETA2))).sqrt()).add_(EPSILON)
        values.addcmul_(torch.div(velocity, spread, out=grads), eta / (1 - momentum**count), value=-1)

"""The trainable weights of K members in one buffer, and their optimizer."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from paceline.models.device import triton_obstacle
from paceline.models.engine import OPTIMIZER, Batch, Memory, State
from paceline.models.engines import simd
from paceline.models.errors import one_line
from paceline.models.params import Params

BETA2, EPSILON = 0.999, 1e-8  # torch.optim.AdamW's defaults


def with_prefix(names: Collection[str], prefix: str) -> list[str]:
    """`layer1` is that submodule if there is one, and then not `layer10` too."""
    whole = [name for name in names if f"{name}.".startswith(f"{prefix.removesuffix('.')}.")]
    return whole or [name for name in names if name.startswith(prefix)]


class Stack:
    """`values` and `grads` are [K, P]. Weights (two or more dimensions) come first, and only they are penalised.

    Each parameter keeps the memory layout of its template, such as channels-last. The optimizer's step is one
    pass over the weights: by Numba on a CPU, and with `triton` by that on a GPU.
    """

    def __init__(
        self, template: Mapping[str, Tensor], optimizer: str, slots: int, device: torch.device, triton: bool = True
    ) -> None:
        self._kernel = triton or device.type == "cpu"
        self._decoupled = optimizer == "adamw"
        self._layout: dict[str, tuple[torch.Size, tuple[int, ...], int]] = {}
        size = self.penalised = 0
        for name, tensor in sorted(template.items(), key=lambda item: item[1].dim() < 2):
            self._layout[name] = tensor.shape, torch.empty_like(tensor, device="meta").stride(), size
            size += -(-tensor.numel() // 16) * 16  # aligned for vector loads
            if tensor.dim() >= 2:
                self.penalised = size
        self.values = torch.zeros(slots, size, device=device)
        self.grads = torch.zeros_like(self.values)
        names = ("velocity", "square") if optimizer != "sgd" else ("velocity",)
        self.moments = {name: torch.zeros_like(self.values) for name in names}
        self._settings = torch.zeros(4, slots, 1, device=device)  # lambda1, lambda2, decoupled decay, momentum
        self._factors: Tensor | None = None  # on each value's learning rate, once a member has an `eta_prefix`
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

    def memory(self, statistics: Iterable[tuple[Tensor, float]] = (), others: Iterable[Tensor] = ()) -> Memory:
        """That of an engine which changes these tensors besides the stack."""
        return Memory(self.values, [*statistics], [*self.moments.values(), *others])

    def _buffers(self) -> dict[str, Tensor]:
        return {"": self.values} | {f"{OPTIMIZER}{name}/": moment for name, moment in self.moments.items()}

    @torch.no_grad()
    def load(self, slot: int, params: Params, state: State) -> None:
        penalties = (0, params.lambda2) if self._decoupled else (params.lambda2, 0)
        self._settings[:, slot, 0] = torch.tensor([params.lambda1, *penalties, params.momentum])
        if params.eta_prefix:
            self._factors = torch.ones_like(self.values) if self._factors is None else self._factors
            self._row.fill_(1)
            for name in with_prefix(self._parts, params.eta_prefix):
                self._parts[name].fill_(params.eta_factor)
            self._factors[slot] = self._row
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
        """One optimizer step from `grads`, which it may overwrite, with the elastic net: λ1·‖w‖₁ + λ2·‖w‖²."""
        square = self.moments["square"][rows] if "square" in self.moments else None
        buffers = [self.values[rows], self.grads[rows], self.moments["velocity"][rows], square]
        lambda1, lambda2, decay, momentum = self._settings[:, rows].unbind()
        eta, correction, rate = batch.eta[rows, None], None, None
        if square is not None:  # Adam's corrections for moments that start at zero
            count = batch.step[rows, None] + 1.0
            correction, rate = (-torch.expm1(count * math.log(BETA2))).sqrt(), eta / (1 - momentum**count)
        update = _update_kernel(self.values.device) if self._kernel else _update
        before = None if self._factors is None else self.values[rows].clone()
        update(buffers, [lambda1, lambda2, momentum, eta, decay, correction, rate], self.penalised)
        if self._factors is not None and before is not None:  # every optimizer's step is proportional to its rate
            torch.lerp(before, self.values[rows], self._factors[rows], out=self.values[rows])


def _update(buffers: list[Any], settings: list[Any], penalised: int) -> None:
    values, grads, velocity, square = buffers
    lambda1, lambda2, momentum, eta, decay, correction, rate = settings
    weights, weight_grads = values[:, :penalised], grads[:, :penalised]
    weight_grads.addcmul_(weights.sign(), lambda1).addcmul_(weights, lambda2, value=2)
    if square is None:
        torch.addcmul(grads, velocity, momentum, out=velocity)
        values.addcmul_(velocity, eta, value=-1)
        return
    weights.mul_(1 - eta * decay)
    velocity.lerp_(grads, 1 - momentum)
    square.mul_(BETA2).addcmul_(grads, grads, value=1 - BETA2)
    spread = torch.sqrt(square, out=grads).div_(correction).add_(EPSILON)
    values.addcmul_(torch.div(velocity, spread, out=grads), rate, value=-1)


@cache
def _update_kernel(device: torch.device) -> Callable[[list[Any], list[Any], int], None]:
    """The device's kernel, if it agrees with `_update` for both optimizers. Otherwise `_update` itself."""
    gpu = device.type == "cuda"
    if triton_obstacle(device) if gpu else simd.obstacle():
        return _update
    generator = torch.Generator().manual_seed(0)
    start = (torch.rand(4, 2, 4112, generator=generator) - torch.tensor([0.5, 0.5, 0.5, 0]).view(4, 1, 1)).to(device)
    settings = torch.rand(7, 2, 1, generator=generator).add(0.1).div(2).to(device)
    try:
        update = import_module(f"paceline.models.engines.{'fused' if gpu else 'simd'}.update").update
        kernel = partial(update, beta2=BETA2, epsilon=EPSILON)
        for adamw in (False, True):
            ours, expected = start.clone(), start.clone()
            for call, buffers in ((kernel, ours), (_update, expected)):
                call(
                    [*buffers] if adamw else [*buffers[:3], None],
                    [*settings] if adamw else [*settings[:5], None, None],
                    2064,
                )
            if not torch.allclose(ours[[0, 2, 3]], expected[[0, 2, 3]], rtol=1e-4, atol=1e-5):
                raise ArithmeticError("its result differs from PyTorch's")
    except Exception as error:
        logging.getLogger("paceline").warning("The optimizer's kernel is not used: %s", one_line(error))
        return _update
    return kernel

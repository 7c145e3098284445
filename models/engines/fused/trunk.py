"""The blocks of K members on the Triton kernels, with the backward pass written out."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models import masks
from paceline.models.engines.blocks import NORM_MOMENTUM, Block, Drop, Unit, Walk, units
from paceline.models.engines.fused import activation, convolution, pooling
from paceline.models.engines.fused.activation import Dropout, Norm, Shortcuts
from paceline.models.engines.fused.coverage import padded
from paceline.models.engines.stack import Stack

STATISTICS = ("running_mean", "running_var")


def _parts(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    return [part.view(shape) for part, shape in zip(flat.split([*map(math.prod, shapes)]), shapes, strict=True)]


def _unpadded(maps: Tensor, unit: Unit) -> Tensor:
    """The last axis as [pieces, width]."""
    return maps.unflatten(-1, (unit.pieces, -1))[..., : unit.width]


class _Copy:
    """Padded copies of some of the stack's weights, and of their gradients. All of them move in one operation.

    Each of `weights` is a shape [K, ...], and a function that pairs views of such a tensor with views of the stack.
    """

    def __init__(self, stack: Stack, weights: Sequence[tuple[tuple[int, ...], Any]], dtype: torch.dtype) -> None:
        self._stack, shapes, device = stack, [shape for shape, _ in weights], stack.values.device
        size = sum(map(math.prod, shapes))
        self._values, self._grads = torch.zeros(size, dtype=dtype, device=device), torch.zeros(size, device=device)
        self.values, self.grads = _parts(self._values, shapes), _parts(self._grads, shapes)
        stacked = stack.views(torch.arange(stack.values.numel()).view(stack.values.shape))
        pairs = [
            pair
            for place, (_, pair_up) in zip(_parts(torch.arange(size), shapes), weights, strict=True)
            for pair in pair_up(place, stacked)
        ]
        self._own, self._stacked = (
            torch.cat([side.flatten(1) for side in sides], 1).int().to(device) for sides in zip(*pairs, strict=True)
        )

    def fetch(self) -> None:
        self._values[self._own] = self._stack.values.view(-1)[self._stacked].to(self._values.dtype)

    def deliver(self, factor: Tensor) -> None:
        """The gradients, times each member's `factor` [K, 1]. They then start again at 0."""
        self._stack.grads.view(-1)[self._stacked] = self._grads[self._own] * factor
        self._grads.zero_()


class Trunk(Walk[Tensor]):
    """The `Stack` holds the weights as the plain module shapes them. The kernels work on padded copies.

    A padded channel has zero weights, gamma and beta, so it carries zeros both ways.
    """

    def __init__(self, blocks: tuple[Block, ...], stack: Stack, live: Tensor, dtype: torch.dtype) -> None:
        super().__init__(blocks)
        self._stack, self._live, self._dtype, self._units = stack, live, dtype, units(blocks)
        slots, device = len(live), live.device
        self._numbers = {index: n for n, index in enumerate(i for i, b in enumerate(blocks) if isinstance(b, Unit))}

        def filters(unit: Unit) -> tuple[tuple[int, ...], Any]:
            shape = slots, unit.size, unit.size, padded(unit.channels), unit.pieces * padded(unit.width)
            return shape, lambda own, stacked: [
                (_unpadded(own[..., : unit.channels, :], unit), stacked[f"{unit.conv}.weight"].permute(0, 3, 4, 2, 1))
            ]

        def affine(unit: Unit) -> tuple[tuple[int, ...], Any]:
            return (slots, 2, unit.pieces * padded(unit.width)), lambda own, stacked: [
                (_unpadded(own[:, row], unit), stacked[f"{unit.norm}.{name}"])
                for row, name in enumerate(("weight", "bias"))
            ]

        self._filters = _Copy(stack, [*map(filters, self._units)], dtype)
        self._affine = _Copy(stack, [*map(affine, self._units)], torch.float32)
        shapes = [tuple(own.shape) for own in self._affine.values]
        self._all_moments = torch.zeros(sum(map(math.prod, shapes)), device=device)
        self._moments = _parts(self._all_moments, shapes)  # each a mean and a mean square

        # From here on, the last axis runs over the real maps of all units.
        places = zip(_parts(torch.arange(len(self._all_moments)), shapes), self._units, strict=True)
        self._places = (
            torch.cat([_unpadded(own, unit).flatten(2) for own, unit in places], 2).transpose(0, 1).to(device)
        )
        self._counts = [unit.pieces * unit.width for unit in self._units]
        self._areas = torch.tensor([float(u.area) for u in self._units for _ in range(u.pieces * u.width)]).to(device)
        self.running = torch.zeros(2, slots, sum(self._counts), device=device)  # means, then variances
        self._biases = torch.zeros_like(self.running[0])

        numbers = [block.dropout for block in blocks if isinstance(block, Unit | Drop) and block.dropout is not None]
        self._keep = torch.zeros(max(numbers, default=0) + 1, slots, 2, device=device)
        self._records: list[tuple[Tensor, ...]] = []

    def statistics(self, running: Tensor) -> dict[str, Tensor]:
        """The parts of `running`, or of one slot of it, under their names in the plain module."""
        parts = zip(self._units, running.split(self._counts, -1), strict=True)
        return {f"{unit.norm}.{name}": own[row] for unit, own in parts for row, name in enumerate(STATISTICS)}

    def set_dropout(self, slot: int, keep: Tensor) -> None:
        """The probability of keeping a value: one for all masks, or one for each by its number."""
        keep = keep[: len(self._keep)]
        self._keep[:, slot] = torch.stack([masks.threshold(keep), keep.reciprocal().nan_to_num(posinf=0)], 1)

    def forward(self, x: Tensor, keys: Tensor | None, gates: Tensor | None = None) -> Tensor:
        """Maps [K, B, H, W, C] of [K, B, C, H, W]. Given the masks' keys [numbers, K], it is a training pass.

        `gates` are [numbers, K, B].
        """
        self._filters.fetch()
        self._affine.fetch()
        self._all_moments.zero_()
        # Batch norm takes a convolution's bias away again, so that only its running mean is affected.
        values = self._stack.views(self._stack.values) if any(unit.bias for unit in self._units) else {}
        for unit, bias in zip(self._units, self._biases.split(self._counts, 1), strict=True):
            if unit.bias:
                bias.copy_(values[f"{unit.conv}.bias"])
        if keys is None:
            mean = self.running[0] - self._biases
            self._all_moments[self._places] = torch.stack([mean, torch.addcmul(self.running[1], mean, mean)])
        self._keys, self._gates, self._images = keys, gates, x.movedim(2, -1).contiguous()
        h = functional.pad(self._images.to(self._dtype), (0, padded(x.shape[2]) - x.shape[2])).contiguous()
        h = self.through(h)
        if keys is not None:
            (mean, square), pixels = self._all_moments[self._places], self._areas * x.shape[1]
            unbiased = torch.addcmul(square, mean, mean, value=-1).clamp_min_(0).mul_(pixels / (pixels - 1))
            self.running.lerp_(torch.stack([mean + self._biases, unbiased]), NORM_MOMENTUM)
        return h[..., : self._units[-1].width].float()

    def backward(self, grad: Tensor) -> None:
        """Writes the gradients of the last training pass into the stack."""
        # Loss scaling without state: each member's largest element enters at 1. float16 then lets it grow
        # 65,000-fold, and keeps full precision for elements 16,000 times smaller.
        unit, width = grad.abs().flatten(1).amax(1, keepdim=True).clamp_min_(1e-30), grad.shape[-1]
        grad = (grad / unit[..., None, None, None]).to(self._dtype)
        self.back(functional.pad(grad, (0, padded(width) - width)).contiguous())
        self._filters.deliver(unit)
        self._affine.deliver(unit)

    def block(self, index: int, h: Tensor, skipped: Tensor | None) -> Tensor:
        block, keys = self.blocks[index], self._keys
        if isinstance(block, Unit):
            number = self._numbers[index]
            norm = Norm(self._moments[number], self._affine.values[number])
            z = convolution.forward(self._live, h, self._filters.values[number], None if keys is None else norm.moments)
            self._note(h, z)
            shortcuts = None if skipped is None else self._shortcuts(block, skipped)
            return activation.forward(self._live, z, norm, block.width, block.pieces, self._dropout(block), shortcuts)
        if isinstance(block, Drop):
            if not (dropout := self._dropout(block)):
                return h
            samples, (below, gain) = masks.sample_keys(dropout.key, h.shape[1]), dropout.keep.T[..., None, None]
            mask = masks.kept(samples, math.prod(h.shape[2:4]) * block.width, below).mul_(gain).view(*h.shape[:4], -1)
            self._note(mask := functional.pad(mask.to(h.dtype), (0, h.shape[4] - block.width)))
            return h * mask
        if self._gates is not None:
            planes = functional.max_pool2d(self._images.flatten(0, 1).movedim(-1, 1), 2)
            self._images = planes.movedim(1, -1).unflatten(0, h.shape[:2]).contiguous()
        self._note(h)
        return pooling.forward(self._live, h)

    def block_backward(self, index: int, grad: Tensor, addend: Tensor | None) -> Tensor:
        block, (x, *z) = self.blocks[index], self._records.pop()
        if not isinstance(block, Unit):
            return grad * x if isinstance(block, Drop) else pooling.backward(self._live, x, grad)
        number = self._numbers[index]
        norm, sums = Norm(self._moments[number], self._affine.values[number]), self._affine.grads[number]
        grad_z = activation.backward(self._live, z[0], grad, norm, block.width, self._dropout(block), sums)
        convolution.add_filter_gradient(self._live, x, grad_z, self._filters.grads[number])
        return convolution.input_gradient(self._live, grad_z, self._filters.values[number], addend) if index else grad

    def _note(self, *tensors: Tensor) -> None:
        if self._keys is not None:
            self._records.append(tensors)

    def _dropout(self, block: Unit | Drop) -> Dropout | None:
        if self._keys is None or block.dropout is None:
            return None
        return Dropout(self._keys[block.dropout], self._keep[block.dropout])

    def _shortcuts(self, unit: Unit, skipped: Tensor) -> Shortcuts:
        if self._gates is not None and unit.gate is not None:
            return Shortcuts(skipped, self._images, self._gates[unit.gate])
        blank = torch.zeros(*skipped.shape[:4], 1, device=skipped.device)
        return Shortcuts(skipped, blank, blank[:, :, 0, 0, 0].contiguous())

"""The kernels as functions that autograd can differentiate. Maps are tensors here, and weights have torch's shapes.

A spare lane may hold any finite value, but its gradient is always 0.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.autograd import Function

from paceline.models.engines.simd import convolution, maps, norm, windows
from paceline.models.engines.simd.compiling import kernel, launch
from paceline.models.engines.simd.lanes import LANES, draws, full, load, store
from paceline.models.engines.simd.maps import NO_MAPS, NO_SUMS
from paceline.models.engines.simd.windows import Window

_tensor = torch.from_numpy


def _taken(ctx: Any) -> Any:
    """What the forward pass kept. Its memory then serves the next layer's gradient, while it is still in the cache."""
    return vars(ctx).pop("kept")


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


class FromImages(Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        array = images.detach().numpy()
        ctx.layout = len(images), maps.is_channels_last(array)
        return _tensor(maps.from_images(array))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _tensor(maps.to_images(_array(grads[0]), *ctx.layout))


class ToImages(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, samples: int, channels_last: bool) -> Tensor:
        return _tensor(maps.to_images(_array(x), samples, channels_last))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _tensor(maps.from_images(grads[0].numpy())), None, None


class Convolve(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        values, filters = _array(x), weight.detach().numpy().transpose(0, 2, 3, 1)
        ctx.kept, ctx.layout = (values, filters), ((window.above, window.before), window.stride)
        z, added = window.output(values, len(weight)), convolution.NO_BIAS if bias is None else _array(bias)
        return _tensor(convolution.convolve(values, filters, z, (window.above, window.before), window.stride, added))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, filters), grad, wanted = _taken(ctx), _array(grads[0]), ctx.needs_input_grad
        grad_x = grad_weight = grad_bias = None
        if wanted[0]:
            grad_x = _tensor(convolution.input_gradient(grad, filters, maps.empty(*x.shape[:4]), *ctx.layout))
        if wanted[1]:
            grad_weight = _tensor(
                convolution.filter_gradient(x, grad, filters.shape, *ctx.layout).transpose(0, 3, 1, 2)
            )
        if wanted[2]:
            grad_bias = _tensor(grad).view(-1, *grad.shape[3:]).sum(0).sum(1)
        return grad_x, grad_weight, grad_bias, None


class Depthwise(Function):
    """`filters` are [height, width, channels]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, window: Window) -> Tensor:
        ctx.kept = _array(x), window, _array(filters)
        return _tensor(windows.depthwise(*ctx.kept))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, window, filters = _taken(ctx)
        return *map(_tensor, windows.depthwise_backward(x, window, filters, _array(grads[0]))), None


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        ctx.kept = (values := _array(x)), window, (pooled := windows.max_pool(values, window))
        return _tensor(pooled)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, window, pooled = _taken(ctx)
        return _tensor(windows.max_pool_backward(x, window, pooled, _array(grads[0]))), None


class Statistics(NamedTuple):
    """What one call of batch norm found."""

    table: np.ndarray  # see `norm`
    real: np.ndarray
    values: int  # of each map in the batch
    training: bool

    @classmethod
    def of(
        cls, x: Tensor, samples: int, kept: list[Tensor], training: bool, momentum: float, epsilon: float
    ) -> Statistics:
        """`kept` is gamma, beta, and the running mean and variance, which training updates in place."""
        blocks, height, width, count, _ = (z := _array(x)).shape
        real, table, sums = maps.real_lanes(samples), np.zeros((count, norm.COLUMNS), np.float32), NO_SUMS
        if training:
            sums = maps.empty(1, blocks, count, 2)[0]
            launch(norm.add_up, z, z, table, real, NO_MAPS, norm.NOTHING, NO_MAPS, sums)
        norm.normalise(sums, samples, height * width, *(own.detach().numpy() for own in kept), momentum, epsilon, table)
        return cls(table, real, samples * height * width, training)


class Normalise(Function):
    """Batch norm, then an `addend`, an activation and max-pooling, if any. It pools first, which leaves less to do.

    Pooling takes neither an addend nor SiLU, since then it could not tell the winners beforehand.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        addend: Tensor | None,
        found: Statistics,
        activation: int,
        window: Window | None,
    ) -> Tensor:
        whole, added = _array(x), NO_MAPS if addend is None else _array(addend)
        z = windows.max_pool(whole, window, found.table) if window else whole
        launch(norm.apply, z, found.table, found.real, added, activation, out := maps.empty(*z.shape[:4]))
        ctx.kept = whole, z, added, found, activation, window
        return _tensor(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (whole, z, added, (table, real, count, training), activation, window), given = _taken(ctx), _array(grads[0])
        grad, sums = maps.empty(*z.shape[:4]) if activation else given, maps.empty(1, len(z), len(table), 2)[0]
        launch(norm.add_up, given, z, table, real, added, activation, grad, sums)
        norm.normalise_backward(sums, count, table, *(affine := np.empty((2, len(table)), np.float32)))
        if not training:  # its statistics do not depend on the batch
            table[:, [norm.SLOPE, norm.OFFSET]] = 0
        if window:
            grad_x = windows.max_pool_backward(whole, window, z, grad, table, real)
        else:
            grad_x = grad if activation and not len(added) else maps.empty(*z.shape[:4])
            launch(norm.apply_backward, z, table, real, grad, grad_x)
        return _tensor(grad_x), *_tensor(affine), _tensor(grad) if len(added) else None, None, None, None


class Dropout(Function):
    """`mask` is the arguments of `_drop` that follow x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: tuple[Any, ...]) -> Tensor:
        ctx.mask = mask
        launch(_drop, _array(x), *mask, out := maps.empty(*x.shape[:4]))
        return _tensor(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return Dropout.forward(ctx, grads[0], ctx.mask), None


@kernel
def _drop(x: np.ndarray, keys: np.ndarray, multipliers: np.ndarray, below: float, gain: float, out: np.ndarray) -> None:
    """As `masks.kept`. With a multiplier for each channel alone, it drops whole channels."""
    for index in prange(len(x)):
        block = np.int64(index)
        for first in range(0, x[0].size // LANES, len(multipliers)):
            for element in range(len(multipliers)):
                at, kept = (block, 0, 0, first + element), draws(keys, (block,), multipliers[element]) < full(below)
                store(out, at, load(x, at) * kept * full(gain))

"""The kernels as functions that autograd can differentiate. Maps are tensors here, and weights have torch's shapes.

A spare lane may hold any finite value, but its gradient is always 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from paceline.models.engines.simd import convolution, draws, maps, norm, windows
from paceline.models.engines.simd.compiling import launch
from paceline.models.engines.simd.maps import NO_MAPS, NO_SUMS
from paceline.models.engines.simd.windows import Window
from paceline.models.tape import one_operator


def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an operator on tensors of a function on arrays. All but images and filters reach it contiguous."""

    def array(tensor: Tensor) -> np.ndarray:
        values = tensor.numpy(force=tensor.requires_grad)
        return values if values.ndim == 4 else np.ascontiguousarray(values)

    @one_operator
    def call(*arguments: Any) -> Any:
        result = function(*[array(one) if isinstance(one, Tensor) else one for one in arguments])
        if isinstance(result, tuple):
            return tuple(part if part is None else torch.from_numpy(part) for part in result)
        return torch.from_numpy(result)

    return call


_from_images, _to_images = on_arrays(maps.from_images), on_arrays(maps.to_images)
_depthwise, _depthwise_backward = on_arrays(windows.depthwise), on_arrays(windows.depthwise_backward)
_dropped = on_arrays(draws.dropped)
_max_pool, _max_pool_backward = on_arrays(windows.max_pool), on_arrays(windows.max_pool_backward)


class FromImages(Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        ctx.layout = len(images), images.is_contiguous(memory_format=torch.channels_last)
        return _from_images(images)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _to_images(*grads, *ctx.layout)


class ToImages(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, samples: int, channels_last: bool) -> Tensor:
        return _to_images(x, samples, channels_last)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _from_images(*grads), None, None


class Convolve(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window = window
        return _convolve(x, weight, convolution.NO_BIAS if bias is None else bias, window)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad,), wanted = grads, ctx.needs_input_grad
        grad_bias = grad.flatten(0, 2).sum(0).sum(1) if wanted[2] else None
        return *_convolve_backward(*ctx.saved_tensors, grad, ctx.window, *wanted[:2]), grad_bias, None


@on_arrays
def _convolve(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, window: Window) -> np.ndarray:
    z = window.output(x, len(weight))
    return convolution.convolve(x, weight.transpose(0, 2, 3, 1), z, window.padding, window.stride, bias)


@on_arrays
def _convolve_backward(
    x: np.ndarray, weight: np.ndarray, grad: np.ndarray, window: Window, of_x: bool, of_weight: bool
) -> tuple[np.ndarray | None, np.ndarray | None]:
    filters, layout = weight.transpose(0, 2, 3, 1), (window.padding, window.stride)
    return (
        convolution.input_gradient(grad, filters, maps.empty(*x.shape[:4]), *layout) if of_x else None,
        convolution.filter_gradient(x, grad, filters.shape, *layout).transpose(0, 3, 1, 2) if of_weight else None,
    )


class Depthwise(Function):
    """`filters` are [height, width, channels]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, window: Window) -> Tensor:
        ctx.save_for_backward(x, filters)
        ctx.window = window
        return _depthwise(x, window, filters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, filters = ctx.saved_tensors
        return *_depthwise_backward(x, ctx.window, filters, *grads), None


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        ctx.save_for_backward(x, pooled := _max_pool(x, window))
        ctx.window = window
        return pooled

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, pooled = ctx.saved_tensors
        return _max_pool_backward(x, ctx.window, pooled, *grads), None


class Statistics(NamedTuple):
    """What one call of batch norm found."""

    table: Tensor  # see `norm`
    samples: int
    training: bool

    @classmethod
    def of(
        cls, x: Tensor, samples: int, kept: list[Tensor], training: bool, momentum: float, epsilon: float
    ) -> Statistics:
        """`kept` is gamma, beta, and the running mean and variance, which training updates in place."""
        return cls(_measure(x, samples, training, *kept, momentum, epsilon), samples, training)


@on_arrays
def _measure(z: np.ndarray, samples: int, training: bool, *settings: Any) -> np.ndarray:
    blocks, height, width, count, _ = z.shape
    table, sums = np.zeros((count, norm.COLUMNS), np.float32), NO_SUMS
    if training:
        sums = maps.empty(1, blocks, count, 2)[0]
        launch(norm.add_up, z, z, table, maps.real_lanes(samples), NO_MAPS, norm.NOTHING, NO_MAPS, sums)
    norm.normalise(sums, samples, height * width, *settings, table)
    return table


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
        z = _max_pool(x, window, found.table) if window else x
        ctx.save_for_backward(x, z, addend, found.table)
        ctx.settings = found.samples, found.training, activation, window
        return _normalise(z, NO_MAPS if addend is None else addend, found.table, found.samples, activation)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_normalise_backward(*grads, *ctx.saved_tensors, *ctx.settings), None, None, None


@on_arrays
def _normalise(z: np.ndarray, addend: np.ndarray, table: np.ndarray, samples: int, activation: int) -> np.ndarray:
    launch(norm.apply, z, table, maps.real_lanes(samples), addend, activation, out := maps.empty(*z.shape[:4]))
    return out


@on_arrays
def _normalise_backward(
    given: np.ndarray,
    x: np.ndarray,
    z: np.ndarray,
    addend: np.ndarray | None,
    table: np.ndarray,
    samples: int,
    training: bool,
    activation: int,
    window: Window | None,
) -> tuple[np.ndarray | None, ...]:
    """The gradients of x, gamma, beta and the addend."""
    real, affine = maps.real_lanes(samples), np.empty((2, len(table)), np.float32)
    grad, sums = maps.empty(*z.shape[:4]) if activation else given, maps.empty(1, len(z), len(table), 2)[0]
    launch(norm.add_up, given, z, table, real, NO_MAPS if addend is None else addend, activation, grad, sums)
    norm.normalise_backward(sums, samples * x.shape[1] * x.shape[2], table, *affine)
    if not training:  # its statistics do not depend on the batch
        table[:, [norm.SLOPE, norm.OFFSET]] = 0
    if window:
        grad_x = windows.max_pool_backward(x, window, z, grad, table, real)
    else:
        grad_x = grad if activation and addend is None else maps.empty(*z.shape[:4])
        launch(norm.apply_backward, z, table, real, grad, grad_x)
    # Autograd may add to a gradient in place, so one that came in does not go out as another tensor.
    return grad_x, *affine, None if addend is None else grad if activation else grad.copy()


class Dropout(Function):
    """`mask` is the arguments of `draws.dropped` that follow x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: tuple[Any, ...]) -> Tensor:
        ctx.mask = mask
        return _dropped(x, *mask)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _dropped(*grads, *ctx.mask), None

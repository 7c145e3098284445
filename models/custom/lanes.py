"""Runs an unchanged module on the SIMD kernels, call by call.

A convolution gives the module a stand-in, which has the right shape and carries the real values as maps. Calls that the
kernels cover go from maps to maps. Any other gets an ordinary tensor and runs in PyTorch.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models.custom import dropout
from paceline.models.custom.stand_ins import Pending, maps_of, ordinary, pending_of, stand_in, values_of
from paceline.models.custom.trace import METADATA, call_name
from paceline.models.engines.simd import draws, functions
from paceline.models.engines.simd.norm import RELU, SILU
from paceline.models.engines.simd.windows import Window

# Without a trailing _, which works in place. These treat every value alike, so torch's own run on maps.
_POINTWISE = {"relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "tanh", "sigmoid", "softplus"}
_POINTWISE |= {"hardtanh", "hardswish", "hardsigmoid", "add", "sub", "mul", "maximum", "contiguous", "clone"}
_RESHAPING = {"view", "view_as", "reshape", "flatten", "squeeze", "mean"}  # that usually end the convolutions


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _window(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any = 1, ceil: bool = False) -> Window | None:
    """None unless the kernels cover it, and it fits the image."""
    (tall, wide), (down, across), (above, before) = _pair(size), _pair(stride or size), _pair(padding)
    fits = (
        x.dim() == 4 and x.dtype == torch.float32 and x.shape[2] + 2 * above >= tall and x.shape[3] + 2 * before >= wide
    )
    covered = fits and down == across and _pair(dilation) == (1, 1)
    return Window(tall, wide, down, above, before, ceil) if covered else None


class InLanes(dropout.Masked):
    """Serves one forward pass. `uncovered` gains the name of each call that took maps out of the kernels."""

    def __init__(self, key: Tensor, uncovered: set[str]) -> None:
        super().__init__(dropout.keyed(key, draws.draw), channels_last=True)
        self._key, self._uncovered = key, uncovered

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := call_name(func)) in METADATA:
            return func(*args, **kwargs)
        first = args[0][0] if args and type(args[0]) in (list, tuple) and args[0] else args[0] if args else None
        if values_of(first) or name == "conv2d":
            if name.removesuffix("_") in _POINTWISE:
                result = _pointwise(func, name, *args, **kwargs)
            else:
                result = _COVERED[name](*args, **kwargs) if name in _COVERED else None
            if result is not None:
                return result
            if name not in _RESHAPING:
                self._uncovered.add(name)
        given = partial(ordinary, channels_last=name not in _RESHAPING)
        return func(*given(args), **{key: given(value) for key, value in kwargs.items()})

    def _drop(self, x: Tensor, shape: tuple[int, ...], rate: float, inplace: bool = False) -> Tensor:
        own, count = values_of(x), math.prod(shape[1:])
        if not own or not 0 < rate < 1 or shape[1] != x.shape[1] or (inplace and own.images is not None):
            return super()._drop(x, shape, rate, inplace)
        mask = self._key, next(self._numbers), count, rate
        return stand_in(functions.Dropout.apply(own.as_maps(), mask), x, inplace)


def _pointwise(func: Any, name: str, x: Tensor, /, *others: Any, **options: Any) -> Tensor | None:
    in_place, own = name.endswith("_") or options.pop("inplace", False), values_of(x)
    tensors = [other for other in (*others, *options.values()) if isinstance(other, Tensor)]
    if not own or (in_place and own.images is not None):
        return None
    if any(other.dim() != 4 or len(other) != len(x) or other.dtype != x.dtype for other in tensors):
        return None
    if name == "contiguous":
        return x
    if not options and (later := _deferred(name.removesuffix("_"), x, *others)):
        return stand_in(later, x, in_place)
    others = tuple(maps_of(other) if isinstance(other, Tensor) else other for other in others)
    options = {key: maps_of(other) if isinstance(other, Tensor) else other for key, other in options.items()}
    if name.endswith("_"):  # the kernels keep their inputs for the backward pass, so maps never change in place
        func = getattr(Tensor, name[:-1], None) or getattr(functional, name[:-1])
    return stand_in(func(own.as_maps(), *others, **options), x, in_place)


def _deferred(name: str, x: Tensor, *others: Any) -> Pending | None:
    """The call as a part of the work that is pending on its maps, if it can be one."""
    if name == "add" and len(others) == 1 and getattr(others[0], "shape", None) == x.shape:
        for one, other in ((x, others[0]), (others[0], x)):
            if (pending := pending_of(one)) and pending.addend is None and not pending.activation:
                return replace(pending, addend=maps_of(other))
    if name not in ("relu", "silu") or others:
        return None
    if (pending := pending_of(x)) and not pending.activation:
        return replace(pending, activation=RELU if name == "relu" else SILU)
    return Pending(maps_of(x), activation=RELU) if name == "relu" else None


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    size = weight.shape[2:]
    if isinstance(padding, str):
        if padding == "same" and not (size[0] % 2 and size[1] % 2):
            return None
        padding = (size[0] // 2, size[1] // 2) if padding == "same" else 0
    if not (window := _window(x, size, stride, padding, dilation)) or x.shape[1] != groups * weight.shape[1]:
        return None
    if groups == 1:
        return stand_in(functions.Convolve.apply(maps_of(x), weight, bias, window), x)
    if groups != x.shape[1] or groups != len(weight):
        return None
    z = functions.Depthwise.apply(maps_of(x), weight[:, 0].permute(1, 2, 0), window)
    return stand_in(z if bias is None else z + bias[:, None], x)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    given, blanks = (weight, bias, running_mean, running_var), (torch.ones, torch.zeros, torch.zeros, torch.ones)
    gamma, beta, *running = (
        blank(x.shape[1]) if own is None else own for own, blank in zip(given, blanks, strict=True)
    )
    found = functions.Statistics.of(z := maps_of(x), len(x), [gamma, beta, *running], training, float(momentum), eps)
    return stand_in(Pending(z, (gamma, beta, found)), x)


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    window = None if return_indices else _window(x, kernel_size, stride, padding, dilation, ceil_mode)
    if not window:
        return None
    if (pending := pending_of(x)) and pending.can_pool_first:
        return stand_in(pending.compute(window), x)
    return stand_in(functions.MaxPool.apply(maps_of(x), window), x)


def _avg_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    if not (window := _window(x, kernel_size, stride, padding, ceil=ceil_mode)):
        return None
    sums = functions.Depthwise.apply(maps_of(x), torch.ones(window.tall, window.wide, x.shape[1]), window)
    return stand_in(sums * _shares(*x.shape[2:], window, count_include_pad, divisor_override), x)


@cache
def _shares(height: int, width: int, window: Window, count_include_pad: bool, divisor: int | None) -> Tensor:
    """What each window's sum is multiplied by. Torch's own pooling of ones, with and without a divisor, tells."""
    ones = torch.ones(1, height, width)
    pool = partial(functional.avg_pool2d, ones, (window.tall, window.wide), window.stride, window.padding, window.ceil)
    return (pool(count_include_pad, divisor) / pool(count_include_pad, 1))[..., None, None]


def _adaptive_avg_pool(x: Tensor, output_size: Any) -> Tensor | None:
    (rows, columns), (height, width) = _pair(output_size), x.shape[2:]
    if (rows, columns) == (1, 1):
        return stand_in(maps_of(x).mean((1, 2), keepdim=True), x)
    return (
        _avg_pool(x, (height // rows, width // columns))
        if rows and columns and not height % rows and not width % columns
        else None
    )


def _cat(tensors: Any, dim: int = 0) -> Tensor | None:
    return stand_in(torch.cat([*map(maps_of, tensors)], 3), tensors[0]) if dim in (1, -3) else None


_COVERED: dict[str, Callable[..., Tensor | None]] = {
    "conv2d": _conv2d,
    "batch_norm": _batch_norm,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "adaptive_avg_pool2d": _adaptive_avg_pool,
    "cat": _cat,
}

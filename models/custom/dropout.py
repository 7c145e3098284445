"""Runs an unchanged module with dropout masks of our own."""

import itertools
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from paceline.models import masks
from paceline.models.engines import simd

# Gives a scaled mask, or None to keep everything, from its number in the pass, its shape and the module's rate.
Masks = Callable[[int, tuple[int, int], float], Tensor | None]


def draw(key: Tensor, number: int, shape: tuple[int, int], rate: Tensor) -> Tensor:
    """Masks [*key.shape, *shape] of 0 and 1 / (1 - rate). `rate` has the shape of `key`."""
    keep = 1 - rate
    scale = keep.reciprocal().nan_to_num_(posinf=0)
    return masks.keep_mask(masks.derive(key, number), shape, keep).mul_(scale[..., None, None])


def quickest_draw(device: torch.device) -> Callable[..., Tensor]:
    """`draw`, or a kernel that gives the same."""
    if device.type != "cpu" or simd.obstacle():
        return draw
    from paceline.models.engines.simd import draws

    return draws.draw


def keyed(key: Tensor, draw: Callable[..., Tensor] = draw) -> Masks:
    """One member's masks, at the rates that its module asks for."""

    def mask(number: int, shape: tuple[int, int], rate: float) -> Tensor | None:
        return draw(key, number, shape, key.new_full((), rate, dtype=torch.float32)) if rate else None

    return mask


class Masked(TorchFunctionMode):
    """Serves one forward pass. With `channels_last`, convolutions take the layout that is faster on a CPU."""

    def __init__(self, source: Masks, channels_last: bool = False) -> None:
        super().__init__()
        self._source, self._channels_last = source, channels_last
        self._numbers, self._convolved = itertools.count(), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REPLACED:
            return _REPLACED[func](self, *args, **kwargs or {})
        return self._call(func, *args, **kwargs or {})

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Everything but a dropout rate passes through here."""
        return func(*args, **kwargs)

    def _drop(self, x: Tensor, shape: tuple[int, ...], rate: float, inplace: bool = False) -> Tensor:
        if (mask := self._next(shape, rate)) is None:
            return x
        if self._convolved and len(shape) == 4:  # whatever the layout, the channel runs fastest
            mask = mask.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        return self._call(Tensor.mul_ if inplace else Tensor.mul, x, mask.view(shape).to(x.dtype))

    def _next(self, shape: tuple[int, ...], rate: float) -> Tensor | None:
        if not 0 <= rate <= 1:
            raise ValueError(f"a dropout rate must be between 0 and 1, got {rate}")
        return self._source(next(self._numbers), (math.prod(shape[:1]), math.prod(shape[1:])), float(rate))

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self._drop(input, input.shape, p if training else 0, inplace)

    def _channels(self, axes: int, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        """Drops whole channels, which the first `axes` axes count."""
        return self._drop(input, (*input.shape[:axes], *[1] * (input.dim() - axes)), p if training else 0, inplace)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        shape = (*query.shape[:-1], key.shape[-2])
        mask = self._next(shape, dropout_p)
        return self._call(_attend, query, key, value, attn_mask, mask, is_causal, scale, enable_gqa)

    def _multi_head(self, *args: Any, **kwargs: Any) -> Any:
        """A mode does not reach into a function that it intercepts, so this runs torch's code with other globals."""
        rate = args[10] if kwargs.get("training", True) else 0
        original = functional.multi_head_attention_forward
        names = vars(functional) | {
            "has_torch_function": lambda _: False,
            "_in_projection_packed": _project,
            "dropout": lambda weights, p: self._drop(weights, weights.shape, rate),
            "scaled_dot_product_attention": lambda q, k, v, mask, _, causal: self._attention(
                q, k, v, mask, rate, causal
            ),
        }
        twin = FunctionType(original.__code__, names, argdefs=original.__defaults__)
        return self._call(twin, *args[:10], 0.5, *args[11:], **kwargs)  # any rate above 0 leads to those calls

    def _conv2d(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._convolved = True
        if self._channels_last:
            weight = weight.to(memory_format=torch.channels_last)
        return self._call(torch.conv2d, input, weight, *args, **kwargs)

    def _view(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The usual `x.view(len(x), -1)` needs a copy of maps that are channels-last."""
        copy = self._channels_last and args and not isinstance(args[0], torch.dtype)
        return self._call(Tensor.reshape if copy else Tensor.view, x, *args, **kwargs)


def _project(query: Tensor, key: Tensor, value: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Three products. With torch's single one, the backward pass fills and adds three tensors of triple size."""
    biases = [None] * 3 if bias is None else bias.chunk(3)
    inputs = [query.contiguous()] * 3 if query is key is value else [query, key, value]
    return [*map(functional.linear, inputs, weight.chunk(3), biases, strict=True)]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """`scaled_dot_product_attention` with a given dropout mask."""
    if mask is None:
        return functional.scaled_dot_product_attention(
            query, key, value, allowed, is_causal=causal, scale=scale, enable_gqa=grouped
        )
    if grouped:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if causal:
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if allowed is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.where(allowed, -math.inf) if allowed.dtype == torch.bool else scores + allowed
        blind = scores.isneginf().all(-1, keepdim=True)  # as in torch, a query that may see nothing gives zeros
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (weights * mask.view(*query.shape[:-1], -1).to(weights.dtype)) @ value


_REPLACED: dict[Any, Callable[..., Any]] = {
    functional.dropout: Masked._dropout,
    torch.dropout: lambda mode, input, p, train: mode._dropout(input, p, train),
    functional.dropout1d: lambda mode, x, **options: mode._channels(x.dim() - 1, x, **options),
    functional.dropout2d: lambda mode, x, **options: mode._channels(2, x, **options),
    functional.dropout3d: lambda mode, x, **options: mode._channels(2 if x.dim() == 5 else 1, x, **options),
    functional.scaled_dot_product_attention: Masked._attention,
    functional.multi_head_attention_forward: Masked._multi_head,
    torch.conv2d: Masked._conv2d,
    Tensor.view: Masked._view,
}

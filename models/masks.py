"""Counter-based randomness: a member's masks derive from its seed, its step and the layer, and nothing else.

All of it is wrapping int32 arithmetic, so that a kernel can draw the very same bits.
"""

import math

import torch
from torch import Tensor

SPREAD, FIRST, SECOND = 0x61C88647, 0x2C1B3C6D, 0x297A2D39
AUGMENTATION = -1  # the layer number that the input's warp draws from


def _scramble(bits: Tensor) -> Tensor:
    bits ^= bits >> 15
    bits *= FIRST
    bits ^= bits >> 13
    bits *= SECOND
    return bits


def derive(key: Tensor, number: Tensor | int) -> Tensor:
    """An independent key: a step's from a seed, or a layer's from a step's."""
    return _scramble(_scramble(key * SPREAD) + number)


def _draw(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Uniform int32 values of shape [*key.shape, *shape]."""
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device) * SPREAD
    return _scramble(counter ^ key[..., None]).view(*key.shape, *shape)


def uniform(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Values in [0, 1), of shape [*key.shape, *shape]."""
    return (_draw(key, shape) >> 8).float().mul_(2.0**-24).add_(0.5)


def keep_mask(key: Tensor, shape: tuple[int, ...], keep: Tensor) -> Tensor:
    """1.0 with probability `keep`, else 0.0. `keep` has the shape of `key`."""
    return uniform(key, shape).lt_(keep.view(*keep.shape, *[1] * len(shape)))

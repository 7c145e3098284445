"""Counter-based randomness: a member's masks derive from its seed, its step and the layer, and nothing else.

Each sample of a batch gets a hashed key, and each element of a sample a fixed odd multiplier. The high bits of their
product are the draw (multiply-shift hashing, Dietzfelbinger et al. 1997), so a mask costs one multiplication an
element. All of it is wrapping int32 arithmetic, so that a kernel can draw the very same bits.
Keys may be NumPy arrays too, which are several times quicker on a few values.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.models.tape import one_operator

SPREAD, FIRST, SECOND = 0x61C88647, 0x2C1B3C6D, 0x297A2D39
_HALF, _RANGE = np.float32(0.5), np.float32(2.0**32 + 2.0**10)
AUGMENTATION = -1  # the layer number that the input's augmentation draws from


def scramble(bits: Any) -> None:
    """A bijection, in place. The `&` makes a signed shift a logical one. Numba compiles this too."""
    bits ^= (bits >> 15) & 0x1FFFF
    bits *= FIRST
    bits ^= (bits >> 13) & 0x7FFFF
    bits *= SECOND


@one_operator
def _scrambled[Bits: (Tensor, np.ndarray)](bits: Bits) -> Bits:
    scramble(bits.numpy() if isinstance(bits, Tensor) and bits.device.type == "cpu" else bits)
    return bits


def derive[Bits: (Tensor, np.ndarray)](key: Bits, number: Bits | int) -> Bits:
    """An independent key: a step's from a seed, or a layer's from a step's."""
    return _scrambled(_scrambled(key * SPREAD) + number)


@cache  # never evicted: a CUDA graph may hold the address
def multipliers(count: int, device: torch.device) -> Tensor:
    return _scrambled(torch.arange(1, count + 1, dtype=torch.int32, device=device) * SPREAD) | 1


def sample_keys[Bits: (Tensor, np.ndarray)](key: Bits, count: int) -> Bits:
    """A key for each sample of a batch: [*key.shape, count]."""
    if isinstance(key, np.ndarray):
        odd = multipliers(count, torch.device("cpu")).numpy()
    else:
        odd = multipliers(count, key.device)
    return _scrambled(odd ^ key[..., None])


def threshold(keep: Any) -> Any:
    """What a draw must be below to be kept. `keep` is float32. The range is stretched, so that 1 keeps every draw."""
    return (keep - _HALF) * _RANGE


def kept(samples: Tensor, count: int, below: Tensor) -> Tensor:
    """1.0 where a draw is under the `threshold`, else 0.0: [*samples.shape, count] from `sample_keys`."""
    return (samples[..., None] * multipliers(count, samples.device)).float().lt_(below)


def uniform(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Values in [0, 1), of shape [*key.shape, *shape]."""
    draws = sample_keys(key, math.prod(shape[:1]))[..., None] * multipliers(math.prod(shape[1:]), key.device)
    draws >>= 8
    return draws.float().mul_(2.0**-24).add_(0.5).view((*key.shape, *shape))


def keep_mask(key: Tensor, shape: tuple[int, ...], keep: Tensor) -> Tensor:
    """1.0 with probability `keep`, else 0.0. `keep` has the shape of `key`."""
    mask = kept(sample_keys(key, math.prod(shape[:1])), math.prod(shape[1:]), threshold(keep)[..., None, None])
    return mask.view((*key.shape, *shape))

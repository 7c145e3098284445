"""The dropout masks of `masks`, each in one pass."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from paceline.models import masks
from paceline.models.engines.simd import maps
from paceline.models.engines.simd.compiling import allocating, helper, kernel, launch
from paceline.models.engines.simd.lanes import LANES, draws, full, load, store
from paceline.models.tape import one_operator

_CPU = torch.device("cpu")
_SPREAD, _scramble, _threshold = masks.SPREAD, allocating(masks.scramble), helper(masks.threshold)


def sample_keys(key: np.ndarray, number: int, samples: int) -> np.ndarray:
    """As `masks.sample_keys` of the key that is derived with that `number`: [key.size, samples]."""
    return _sample_keys(key.flatten(), number, masks.multipliers(samples, _CPU).numpy())


@kernel
def _sample_keys(keys: np.ndarray, number: int, odd: np.ndarray) -> np.ndarray:
    keys *= _SPREAD
    _scramble(keys)
    keys += number
    _scramble(keys)
    out = np.empty((len(keys), len(odd)), np.int32)
    for slot in range(len(keys)):
        own = out[slot]
        for sample in range(len(odd)):
            own[sample] = odd[sample] ^ keys[slot]
        _scramble(own)
    return out


@one_operator
def draw(key: Tensor, number: int, shape: tuple[int, int], rate: Tensor) -> Tensor:
    """As `custom.dropout.draw`."""
    keys, out = sample_keys(key.numpy(), number, shape[0]), torch.empty(*key.shape, *shape)
    multipliers = masks.multipliers(shape[1], _CPU).numpy()
    _fill(keys, multipliers, rate.numpy().flatten(), out.numpy().reshape(-1, *shape))
    return out


@kernel
def _fill(keys: np.ndarray, multipliers: np.ndarray, rates: np.ndarray, out: np.ndarray) -> None:
    for slot in range(len(keys)):
        keep = np.float32(1) - rates[slot]
        below, gain = _threshold(keep), np.float32(1 / keep if keep else 0)
        for sample in range(keys.shape[1]):
            row, key = out[slot, sample], keys[slot, sample]
            for element in range(len(row)):
                row[element] = gain if np.float32(np.int32(key * multipliers[element])) < below else np.float32(0)


def dropped(x: np.ndarray, key: np.ndarray, number: int, count: int, rate: float) -> np.ndarray:
    """Maps under a mask with `count` draws for each sample. If that is the number of channels, whole ones go."""
    keys, keep = sample_keys(key, number, len(x) * LANES).reshape(-1, LANES), 1 - np.float32(rate)
    multipliers, out = masks.multipliers(count, _CPU).numpy(), maps.empty(*x.shape[:4])
    launch(_drop, x, keys, multipliers, float(masks.threshold(keep)), float(1 / keep), out)
    return out


@kernel
def _drop(x: np.ndarray, keys: np.ndarray, multipliers: np.ndarray, below: float, gain: float, out: np.ndarray) -> None:
    for index in prange(len(x)):
        block = np.int64(index)
        for first in range(0, x[0].size // LANES, len(multipliers)):
            for element in range(len(multipliers)):
                at, kept = (block, 0, 0, first + element), draws(keys, (block,), multipliers[element]) < full(below)
                store(out, at, load(x, at) * kept * full(gain))

"""Batch norm, maxout or a rectifier, dropout and both shortcuts in one pass, and their backward pass.

With as many maps as units, the second piece of maxout is the constant 0, which makes it a rectifier.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from paceline.models.engines.simd.compiling import inlined, kernel
from paceline.models.engines.simd.lanes import draws, full, load, spread, store
from paceline.models.engines.simd.norm import BETA, SCALE, less_mean, through

CHUNK = 8  # pixels, which stay in the first cache while each of their maps takes its turn


class DropoutKeys(NamedTuple):
    keys: np.ndarray  # [blocks, LANES] int32, a key for each sample; empty for no dropout
    multipliers: np.ndarray  # int32, one for each element of a sample
    below: float  # the `masks.threshold`
    gain: np.ndarray  # [blocks, LANES], the factor of what is kept; 0 past the end of the batch


@inlined
def _piece(z: np.ndarray, norm: np.ndarray, block: int, pixel: int, m: int) -> tuple[Any, Any]:
    """Map `m` at a pixel: less its mean, and normalised. Past the last map, both are a rectifier's 0."""
    if m >= len(norm):
        return full(0), full(0)
    centred = less_mean(z, norm, (block, 0, pixel, m))
    return centred, centred * spread(norm, (m, SCALE)) + spread(norm, (m, BETA))


@inlined
def _mask(keys: np.ndarray, multipliers: np.ndarray, below: float, gain: np.ndarray, block: int, element: int) -> Any:
    """What a `DropoutKeys` multiplies an element by."""
    if not len(keys):
        return load(gain, (block,))
    return load(gain, (block,)) * (draws(keys, (block,), multipliers[element]) < full(below))


@kernel
def activate(
    z: np.ndarray,
    norm: np.ndarray,
    keys: np.ndarray,
    multipliers: np.ndarray,
    below: float,
    gain: np.ndarray,
    skipped: np.ndarray,
    images: np.ndarray,
    gates: np.ndarray,
    h: np.ndarray,
) -> None:
    """Unless `skipped` is empty, adds it and the `images` times their `gates` [blocks, LANES] (equation 2)."""
    blocks, height, width, units, _ = h.shape
    for index in prange(blocks):
        block = np.int64(index)
        for pixel in range(height * width):
            colour = 0
            for m in range(units):
                at = block, 0, pixel, m
                _, first = _piece(z, norm, block, pixel, m)
                _, second = _piece(z, norm, block, pixel, m + units)
                lost = first < second
                mask = _mask(keys, multipliers, below, gain, block, pixel * units + m)
                value = (first * (full(1) - lost) + second * lost) * mask
                if len(skipped):
                    value = value + load(skipped, at) + load(images, (block, 0, pixel, colour)) * load(gates, (block,))
                    colour = colour + 1 if colour + 1 < images.shape[3] else 0
                store(h, at, value)


@kernel
def activate_backward(
    z: np.ndarray,
    norm: np.ndarray,
    keys: np.ndarray,
    multipliers: np.ndarray,
    below: float,
    gain: np.ndarray,
    grad_h: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Runs twice: first to add up the `sums` that batch norm needs, then, with none, to replace `z` by its gradient."""
    blocks, height, width, units, _ = grad_h.shape
    for index in prange(blocks):
        block = np.int64(index)
        for m in range(2 * len(norm) if len(sums) else 0):
            store(sums, (block, 0, m), full(0))
        real = full(0) < load(gain, (block,))
        for start in range(0, height * width, CHUNK):
            for m in range(units):
                twin = m + units
                plain = moment = twin_plain = twin_moment = full(0)
                for pixel in range(start, min(start + CHUNK, height * width)):
                    mask = _mask(keys, multipliers, below, gain, block, pixel * units + m)
                    grad = load(grad_h, (block, 0, pixel, m)) * mask
                    centred, first = _piece(z, norm, block, pixel, m)
                    twin_centred, second = _piece(z, norm, block, pixel, twin)
                    # A tie goes to maxout's first piece, and to a rectifier's 0.
                    twin_grad = grad * (first < second if twin < len(norm) else full(1) - (second < first))
                    grad = grad - twin_grad
                    if len(sums):
                        plain, moment = plain + grad, moment + grad * centred
                        twin_plain, twin_moment = twin_plain + twin_grad, twin_moment + twin_grad * twin_centred
                        continue
                    store(z, (block, 0, pixel, m), through(norm, m, grad, centred) * real)
                    if twin < len(norm):
                        store(z, (block, 0, pixel, twin), through(norm, twin, twin_grad, twin_centred) * real)
                if len(sums):
                    _add(sums, block, m, plain, moment)
                    if twin < len(norm):
                        _add(sums, block, twin, twin_plain, twin_moment)


@inlined
def _add(sums: np.ndarray, block: int, m: int, plain: Any, moment: Any) -> None:
    store(sums, (block, m, 0), load(sums, (block, m, 0)) + plain)
    store(sums, (block, m, 1), load(sums, (block, m, 1)) + moment)

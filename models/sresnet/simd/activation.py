"""Batch norm, maxout or a rectifier, dropout and both shortcuts in one pass, and their backward pass.

With as many maps as units, the second piece of maxout is the constant 0, which makes it a rectifier.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from paceline.models.sresnet import NORM_EPSILON, NORM_MOMENTUM
from paceline.models.sresnet.simd.compiling import inlined, kernel
from paceline.models.sresnet.simd.lanes import LANES, draws, full, load, spread, store

COLUMNS = 6  # of `norm`, which has a row for each map
MEAN, SCALE, BETA, INVERSE_SD, SLOPE, OFFSET = range(COLUMNS)


class DropoutKeys(NamedTuple):
    keys: np.ndarray  # [blocks, LANES] int32, a key for each sample; empty for no dropout
    multipliers: np.ndarray  # int32, one for each element of a sample
    below: float  # the `masks.threshold`
    gain: np.ndarray  # [blocks, LANES], the factor of what is kept; 0 past the end of the batch


@kernel
def normalise(
    sums: np.ndarray,
    samples: int,
    pixels: int,
    gamma: np.ndarray,
    beta: np.ndarray,
    running_mean: np.ndarray,
    running_variance: np.ndarray,
    batches: np.ndarray,
    norm: np.ndarray,
) -> None:
    """Fills `norm` from a convolution's `sums` over a batch, or without any from the running statistics."""
    batches[0] += len(sums) > 0
    count = samples * pixels
    for m in range(len(norm)):
        mean, variance = running_mean[m], running_variance[m]
        if len(sums):
            mean = square = 0.0
            for block in range(len(sums)):
                for lane in range(LANES):
                    own = np.float64(sums[block, m, 0, lane])
                    # A few single values can lie so close that their variance needs their squares in float64.
                    mean, square = mean + own, square + (own * own if pixels == 1 else sums[block, m, 1, lane])
            mean /= count
            variance = abs(square / count - mean * mean)  # rounding can take it below 0
            running_mean[m] += NORM_MOMENTUM * (mean - running_mean[m])
            running_variance[m] += NORM_MOMENTUM * (variance * count / (count - 1) - running_variance[m])
        inverse_sd = (variance + NORM_EPSILON) ** -0.5
        norm[m, MEAN], norm[m, SCALE], norm[m, BETA] = mean, gamma[m] * inverse_sd, beta[m]
        norm[m, INVERSE_SD] = inverse_sd


@kernel
def normalise_backward(
    sums: np.ndarray, count: int, norm: np.ndarray, grad_gamma: np.ndarray, grad_beta: np.ndarray
) -> None:
    """Completes `norm` from the `sums` of `activate_backward`."""
    for m in range(len(norm)):
        plain = centred = 0.0
        for block in range(len(sums)):
            for lane in range(LANES):
                plain, centred = plain + sums[block, m, 0, lane], centred + sums[block, m, 1, lane]
        grad_beta[m], grad_gamma[m] = plain, centred * norm[m, INVERSE_SD]
        norm[m, SLOPE], norm[m, OFFSET] = grad_gamma[m] * norm[m, INVERSE_SD] / count, plain / count


@inlined
def _piece(z: np.ndarray, norm: np.ndarray, block: int, pixel: int, m: int) -> tuple[Any, Any]:
    """Map `m` at a pixel: less its mean, and normalised. Past the last map, both are a rectifier's 0."""
    if m >= len(norm):
        return full(0), full(0)
    centred = load(z, (block, 0, pixel, m)) - spread(norm, (m, MEAN))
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
        for pixel in range(height * width):
            for m in range(units):
                twin = m + units
                mask = _mask(keys, multipliers, below, gain, block, pixel * units + m)
                grad = load(grad_h, (block, 0, pixel, m)) * mask
                centred, first = _piece(z, norm, block, pixel, m)
                twin_centred, second = _piece(z, norm, block, pixel, twin)
                # A tie goes to maxout's first piece, and to a rectifier's 0.
                twin_grad = grad * (first < second if twin < len(norm) else full(1) - (second < first))
                grad, piece = grad - twin_grad, m
                while piece < len(norm):
                    if len(sums):
                        store(sums, (block, piece, 0), load(sums, (block, piece, 0)) + grad)
                        store(sums, (block, piece, 1), load(sums, (block, piece, 1)) + grad * centred)
                    else:
                        grad = grad - spread(norm, (piece, OFFSET)) - centred * spread(norm, (piece, SLOPE))
                        store(z, (block, 0, pixel, piece), grad * spread(norm, (piece, SCALE)) * real)
                    grad, centred, piece = twin_grad, twin_centred, piece + units

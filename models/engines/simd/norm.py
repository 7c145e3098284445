"""Batch norm. Its `sums` are [blocks, maps, 2, LANES]."""

import numpy as np
from numba import prange

from paceline.models.engines.simd.compiling import kernel
from paceline.models.engines.simd.lanes import LANES, full, load, spread, store

COLUMNS = 6  # of `norm`, which has a row for each map
MEAN, SCALE, BETA, INVERSE_SD, SLOPE, OFFSET = range(COLUMNS)


@kernel
def normalise(
    sums: np.ndarray,
    samples: int,
    pixels: int,
    gamma: np.ndarray,
    beta: np.ndarray,
    running_mean: np.ndarray,
    running_variance: np.ndarray,
    momentum: float,
    epsilon: float,
    norm: np.ndarray,
) -> None:
    """Fills `norm` from a convolution's `sums` over a batch, or without any from the running statistics."""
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
            running_mean[m] += momentum * (mean - running_mean[m])
            running_variance[m] += momentum * (variance * count / (count - 1) - running_variance[m])
        inverse_sd = (variance + epsilon) ** -0.5
        norm[m, MEAN], norm[m, SCALE], norm[m, BETA] = mean, gamma[m] * inverse_sd, beta[m]
        norm[m, INVERSE_SD] = inverse_sd


@kernel
def normalise_backward(
    sums: np.ndarray, count: int, norm: np.ndarray, grad_gamma: np.ndarray, grad_beta: np.ndarray
) -> None:
    """Completes `norm` from the `sums` of a gradient, and of its products with the centred maps."""
    for m in range(len(norm)):
        plain = centred = 0.0
        for block in range(len(sums)):
            for lane in range(LANES):
                plain, centred = plain + sums[block, m, 0, lane], centred + sums[block, m, 1, lane]
        grad_beta[m], grad_gamma[m] = plain, centred * norm[m, INVERSE_SD]
        norm[m, SLOPE], norm[m, OFFSET] = grad_gamma[m] * norm[m, INVERSE_SD] / count, plain / count


@kernel
def add_up(values: np.ndarray, z: np.ndarray, norm: np.ndarray, real: np.ndarray, sums: np.ndarray) -> None:
    """The sums of the `values`, and of their products with z less its mean, over the `real` lanes."""
    blocks, height, width, maps, _ = z.shape
    for index in prange(blocks):
        block = np.int64(index)
        for m in range(2 * maps):
            store(sums, (block, 0, m), full(0))
        for first in range(0, height * width, 8):  # so few pixels stay in the first cache
            for m in range(maps):
                plain = centred = full(0)
                for pixel in range(first, min(first + 8, height * width)):
                    value = load(values, (block, 0, pixel, m))
                    plain = plain + value
                    centred = centred + value * (load(z, (block, 0, pixel, m)) - spread(norm, (m, MEAN)))
                store(sums, (block, m, 0), load(sums, (block, m, 0)) + plain * load(real, (block,)))
                store(sums, (block, m, 1), load(sums, (block, m, 1)) + centred * load(real, (block,)))


@kernel
def apply(z: np.ndarray, norm: np.ndarray, real: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
    """Writes the normalised z, or given their `grad` the gradient of z. Spare lanes get zeros."""
    blocks, height, width, maps, _ = z.shape
    for index in prange(blocks):
        block = np.int64(index)
        for pixel in range(height * width):
            for m in range(maps):
                at = block, 0, pixel, m
                centred = load(z, at) - spread(norm, (m, MEAN))
                if len(grad):
                    value = load(grad, at) - spread(norm, (m, OFFSET)) - centred * spread(norm, (m, SLOPE))
                    value = value * spread(norm, (m, SCALE))
                else:
                    value = centred * spread(norm, (m, SCALE)) + spread(norm, (m, BETA))
                store(out, at, value * load(real, (block,)))

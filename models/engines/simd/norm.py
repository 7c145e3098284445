"""Batch norm, with the sum and the activation that often follow it. Its `sums` are [blocks, maps, 2, LANES]."""

from typing import Any

import numpy as np
from numba import prange

from paceline.models.engines.simd.compiling import inlined, kernel
from paceline.models.engines.simd.lanes import LANES, full, larger, load, sigmoid, spread, store

COLUMNS = 6  # of `norm`, which has a row for each map
MEAN, SCALE, BETA, INVERSE_SD, SLOPE, OFFSET = range(COLUMNS)
NOTHING, RELU, SILU = range(3)  # activations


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


@inlined
def less_mean(z: np.ndarray, norm: np.ndarray, at: Any) -> Any:
    return load(z, at) - spread(norm, (at[3], MEAN))


@inlined
def _normalised(z: np.ndarray, norm: np.ndarray, addend: np.ndarray, at: Any) -> Any:
    m = at[3]
    value = less_mean(z, norm, at) * spread(norm, (m, SCALE)) + spread(norm, (m, BETA))
    return value + load(addend, at) if len(addend) else value


@inlined
def through(norm: np.ndarray, m: int, grad: Any, centred: Any) -> Any:
    """The gradient of a value of map m, from that of its normalised value."""
    return (grad - spread(norm, (m, OFFSET)) - centred * spread(norm, (m, SLOPE))) * spread(norm, (m, SCALE))


@kernel
def apply(
    z: np.ndarray, norm: np.ndarray, real: np.ndarray, addend: np.ndarray, activation: int, out: np.ndarray
) -> None:
    """Spare lanes get zeros."""
    blocks, height, width, maps, _ = z.shape
    for index in prange(blocks):
        block = np.int64(index)
        for pixel in range(height * width):
            for m in range(maps):
                value = _normalised(z, norm, addend, (block, 0, pixel, m))
                if activation:
                    value = larger(full(0), value) if activation == RELU else value * sigmoid(value)
                store(out, (block, 0, pixel, m), value * load(real, (block,)))


@kernel
def add_up(
    values: np.ndarray,
    z: np.ndarray,
    norm: np.ndarray,
    real: np.ndarray,
    addend: np.ndarray,
    activation: int,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    """The sums of the `values`, and of their products with z less its mean, over the `real` lanes.

    With an `activation` they are gradients, which first go back through it and into `out`.
    """
    blocks, height, width, maps, _ = z.shape
    for index in prange(blocks):
        block = np.int64(index)
        for m in range(2 * maps):
            store(sums, (block, 0, m), full(0))
        for pixel in range(height * width):  # in the order of memory, which the processor then reads ahead
            for m in range(maps):
                at = block, 0, pixel, m
                value = load(values, at) * load(real, (block,))
                if activation:
                    before = _normalised(z, norm, addend, at)
                    if activation == RELU:
                        value = value * (full(0) < before)
                    else:
                        share = sigmoid(before)
                        value = value * share * (full(1) + before * (full(1) - share))
                    store(out, at, value)
                product = value * less_mean(z, norm, at)
                store(sums, (block, m, 0), load(sums, (block, m, 0)) + value)
                store(sums, (block, m, 1), load(sums, (block, m, 1)) + product)


@kernel
def apply_backward(z: np.ndarray, norm: np.ndarray, real: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
    blocks, height, width, maps, _ = z.shape
    for index in prange(blocks):
        block = np.int64(index)
        for pixel in range(height * width):
            for m in range(maps):
                at = block, 0, pixel, m
                store(out, at, through(norm, m, load(grad, at), less_mean(z, norm, at)) * load(real, (block,)))

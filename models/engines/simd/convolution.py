"""Convolution and its two gradients, each by the kernel that takes fewer operations.

Filters are [maps, height, width, channels], and padding is (above, before).
"""

from functools import reduce
from itertools import product
from operator import iadd

import numpy as np

from paceline.models.engines.simd import direct, maps, winograd
from paceline.models.engines.simd.compiling import kernel, launch
from paceline.models.engines.simd.lanes import LANES
from paceline.models.engines.simd.maps import NO_MAPS, NO_SUMS
from paceline.models.engines.simd.products import MAPS, TAPS

NO_BIAS = np.zeros(0, np.float32)
TRANSFORM = 250  # about what Winograd's transform of one channel's tile costs, in multiplications
MOST_PARTS = 8  # in which the filters' gradient is summed. Threads share them, and so do not change the result

type Padding = tuple[int, int]


def _suits_winograd(shape: tuple[int, ...], z: np.ndarray, stride: int) -> bool:
    count, tall, wide, channels = shape
    rows, columns = z.shape[1:3]
    cost = -(-rows // 4) * -(-columns // 4) * (36 * count * channels + TRANSFORM * (count + channels))
    return (tall, wide, stride) == (3, 3, 1) and cost < (3 * rows - 1) * (3 * columns - 1) * count * channels


def _contiguous(filters: np.ndarray) -> np.ndarray:
    if filters.flags.c_contiguous:
        return filters
    _copy(filters, copy := np.empty(filters.shape, np.float32))
    return copy


@kernel
def _copy(filters: np.ndarray, out: np.ndarray) -> None:
    """A few columns at a time. NumPy would read a new line of the cache for every value of a transposed filter."""
    for first in range(0, filters.shape[3], LANES):
        for i, j, k in np.ndindex(filters.shape[:3]):
            for column in range(first, min(first + LANES, filters.shape[3])):
                out[i, j, k, column] = filters[i, j, k, column]


def convolve(
    x: np.ndarray,
    filters: np.ndarray,
    z: np.ndarray,
    padding: Padding,
    stride: int = 1,
    bias: np.ndarray = NO_BIAS,
    addend: np.ndarray = NO_MAPS,
    sums: np.ndarray = NO_SUMS,
) -> np.ndarray:
    """Fills z, with a `bias` or an `addend`. `sums` [blocks, maps, 2, LANES] gets those of z and z² before it."""
    sums.fill(0)
    if _suits_winograd(filters.shape, z, stride):
        transformed = winograd.FILTER_TRANSFORM @ _contiguous(filters.transpose(1, 2, 0, 3)).reshape(9, -1)
        launch(winograd.convolve, x, transformed.reshape(36, len(filters), -1), *padding, z, bias, addend, sums)
    else:
        launch(direct.convolve, x, _contiguous(filters), stride, *padding, z, bias, addend, sums)
    return z


def input_gradient(
    grad_z: np.ndarray,
    filters: np.ndarray,
    grad_x: np.ndarray,
    padding: Padding,
    stride: int = 1,
    addend: np.ndarray = NO_MAPS,
) -> np.ndarray:
    """Fills `grad_x`. With a stride, each lattice of its pixels meets only some of the taps, and has no `addend`."""
    for phase in product(range(stride), repeat=2):
        (rows, down), (columns, across) = (divmod(one + pad, stride) for one, pad in zip(phase, padding, strict=True))
        taps = filters[:, down::stride, across::stride][:, ::-1, ::-1].swapaxes(0, 3)
        lattice, own = (
            grad_x[:, phase[0] :: stride, phase[1] :: stride],
            (taps.shape[1] - 1 - rows, taps.shape[2] - 1 - columns),
        )
        if stride == 1:
            convolve(grad_z, taps, grad_x, own, addend=addend)
        else:
            lattice[:] = convolve(grad_z, taps, maps.empty(*lattice.shape[:4]), own) if taps.size else 0
    return grad_x


def filter_gradient(
    x: np.ndarray, grad_z: np.ndarray, shape: tuple[int, ...], padding: Padding, stride: int = 1
) -> np.ndarray:
    count, tall, wide, channels = shape
    room, pixels = count + -count % MAPS, len(x) * grad_z.shape[1] * grad_z.shape[2]
    shares = max(1, min(pixels // 512, MOST_PARTS, len(x)))
    if _suits_winograd(shape, grad_z, stride):
        parts = np.zeros((shares, 36, room, channels + -channels % TAPS), np.float32)
        launch(winograd.add_filter_gradient, x, grad_z, *padding, parts)
        total = winograd.FILTER_TRANSFORM.T @ reduce(iadd, parts).reshape(36, -1)
        return total.reshape(3, 3, room, -1)[:, :, :count, :channels].transpose(2, 0, 1, 3)
    taps = tall * wide * channels
    parts = np.zeros((shares, room, taps + -taps % TAPS), np.float32)
    launch(direct.add_filter_gradient, x, grad_z, tall, wide, stride, *padding, parts)
    return reduce(iadd, parts)[:count, :taps].reshape(shape)

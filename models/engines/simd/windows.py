"""Operations on a window of each channel alone: pooling, and depthwise convolution."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from paceline.models.engines.simd import maps
from paceline.models.engines.simd.compiling import inlined, kernel, launch
from paceline.models.engines.simd.lanes import LANES, full, larger, load, spread, store
from paceline.models.engines.simd.maps import NO_MAPS
from paceline.models.engines.simd.norm import COLUMNS, SCALE, less_mean, through

NO_NORM, NO_LANES = np.zeros((0, COLUMNS), np.float32), np.zeros((0, LANES), np.float32)


class Window(NamedTuple):
    tall: int
    wide: int
    stride: int
    above: int = 0  # padding, as on the opposite side
    before: int = 0
    ceil: bool = False  # a last window may run past the padding, as with torch's `ceil_mode`

    @property
    def padding(self) -> tuple[int, int]:
        return self.above, self.before

    def output(self, x: np.ndarray, channels: int | None = None) -> np.ndarray:
        rows, columns = self._count(x.shape[1], self.tall, self.above), self._count(x.shape[2], self.wide, self.before)
        return maps.empty(len(x), rows, columns, channels or x.shape[3])

    def _count(self, side: int, reach: int, padding: int) -> int:
        steps, rest = divmod(side + 2 * padding - reach, self.stride)
        return steps + 1 + (self.ceil and rest > 0 and (steps + 1) * self.stride < side + padding)


def max_pool(x: np.ndarray, window: Window, norm: np.ndarray = NO_NORM) -> np.ndarray:
    """Given batch norm's table, it takes the values that will be the largest after that."""
    launch(_max_pool, x, tuple(window), norm, NO_LANES, pooled := window.output(x), NO_MAPS, NO_MAPS)
    return pooled


def max_pool_backward(
    x: np.ndarray,
    window: Window,
    pooled: np.ndarray,
    grad_pooled: np.ndarray,
    norm: np.ndarray = NO_NORM,
    real: np.ndarray = NO_LANES,
) -> np.ndarray:
    """With `norm`, the gradient is that of the normalised values, and goes back through batch norm too."""
    launch(_max_pool, x, tuple(window), norm, real, pooled, grad_pooled, grad_x := maps.empty(*x.shape[:4]))
    return grad_x


def depthwise(x: np.ndarray, window: Window, filters: np.ndarray) -> np.ndarray:
    """`filters` are [height, width, channels]."""
    launch(_depthwise, x, tuple(window), filters, z := window.output(x), NO_MAPS, NO_MAPS)
    return z


def depthwise_backward(
    x: np.ndarray, window: Window, filters: np.ndarray, grad_z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of x and of the filters."""
    grad_x, grad_filters = maps.empty(*x.shape[:4]), np.zeros((len(x), *filters.shape, LANES), np.float32)
    launch(_depthwise, x, tuple(window), filters, grad_z, grad_x, grad_filters)
    return grad_x, grad_filters.sum((0, 4))


@kernel
def _max_pool(
    x: np.ndarray,
    window: tuple[int, int, int, int, int, bool],
    norm: np.ndarray,
    real: np.ndarray,
    pooled: np.ndarray,
    grad_pooled: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    """Writes `pooled`, or given a `grad_x` sends each gradient to its winner. A tie goes to the first."""
    (blocks, height, width, channels, _), (tall, wide, stride, above, before, _) = x.shape, window
    for index in prange(blocks):
        block = np.int64(index)
        ready = 0  # the rows of `grad_x` that have their first values. Each gets them just before it is needed
        for row in range(pooled.shape[1]):
            top, bottom = max(row * stride - above, 0), min(row * stride - above + tall, height)
            needed = (height if row == pooled.shape[1] - 1 else bottom) if len(grad_x) else 0
            for pixel in range(ready * width, needed * width):
                for c in range(channels):
                    at = block, 0, pixel, c
                    if len(norm):
                        store(grad_x, at, through(norm, c, full(0), less_mean(x, norm, at)) * load(real, (block,)))
                    else:
                        store(grad_x, at, full(0))
            ready = needed
            for column in range(pooled.shape[2]):
                left, right = max(column * stride - before, 0), min(column * stride - before + wide, width)
                place = block, row, column
                if bottom - top == right - left == 2:  # with constants, the compiler unrolls the window
                    _pool_pixel(x, top, left, 2, 2, norm, place, pooled, grad_pooled, grad_x)
                else:
                    _pool_pixel(x, top, left, bottom - top, right - left, norm, place, pooled, grad_pooled, grad_x)


@inlined
def _pool_pixel(
    x: np.ndarray,
    top: int,
    left: int,
    tall: int,
    wide: int,
    norm: np.ndarray,
    pixel: Any,
    pooled: np.ndarray,
    grad_pooled: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    block, row, column = pixel
    for c in range(x.shape[3]):
        at, scale = (block, row, column, c), spread(norm, (c, SCALE)) if len(norm) else full(1)
        sign = full(1) - full(2) * (scale < full(0))
        if not len(grad_x):
            best = full(-np.inf)
            for y in range(tall):
                for i in range(wide):
                    best = larger(best, load(x, (block, top + y, left + i, c)) * sign)
            tied = len(norm) and norm[c, SCALE] == 0
            store(pooled, at, load(x, (block, top, left, c)) if tied else best * sign)
            continue
        best, grad = load(pooled, at) * sign, load(grad_pooled, at) * scale
        for y in range(tall):
            for i in range(wide):
                source = block, top + y, left + i, c
                rest = grad * (load(x, source) * sign < best)
                store(grad_x, source, load(grad_x, source) + (grad - rest))
                grad = rest


@kernel
def _depthwise(
    x: np.ndarray,
    window: tuple[int, int, int, int, int, bool],
    filters: np.ndarray,
    z: np.ndarray,
    grad_x: np.ndarray,
    grad_filters: np.ndarray,
) -> None:
    """Writes z, or given a `grad_x` takes z for its gradient. `grad_filters` has a part for each block and lane."""
    (blocks, height, width, channels, _), (tall, wide, stride, above, before, _) = x.shape, window
    for index in prange(blocks):
        block = np.int64(index)
        for element in range(height * width * channels if len(grad_x) else 0):
            store(grad_x, (block, 0, 0, element), full(0))
        for row in range(z.shape[1]):
            top = row * stride - above
            for column in range(z.shape[2]):
                left = column * stride - before
                for c in range(0 if len(grad_x) else channels):
                    store(z, (block, row, column, c), full(0))
                for y in range(max(0, -top), min(tall, height - top)):
                    for i in range(max(0, -left), min(wide, width - left)):
                        for c in range(channels):
                            at, source, tap = (block, row, column, c), (block, top + y, left + i, c), (block, y, i, c)
                            value, weight = load(z, at), spread(filters, (y, i, c))
                            if len(grad_x):
                                store(grad_x, source, load(grad_x, source) + value * weight)
                                store(grad_filters, tap, load(grad_filters, tap) + value * load(x, source))
                            else:
                                store(z, at, value + load(x, source) * weight)

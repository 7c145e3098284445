"""Convolution with "same" padding, and its filters' gradient. Taps that fall outside the image are skipped.

Filters are [maps, size, size, channels]. Each kernel keeps twelve registers of sums, which is what saturates an AVX2
core. Where a tile overhangs the last channel, it repeats that channel.
"""

from typing import Any

import numpy as np
from numba import prange

from paceline.models.sresnet.simd.compiling import inlined, kernel
from paceline.models.sresnet.simd.lanes import (
    LANES,
    REGISTER,
    full,
    load,
    load_register,
    spread,
    store,
    total,
    zero_register,
)

BAND = 64  # pixels that a tile of the filters' gradient sums at a time
TILE_MAPS = 4  # and its maps, by which threads share it


@kernel
def convolve(x: np.ndarray, filters: np.ndarray, addend: np.ndarray, z: np.ndarray, sums: np.ndarray) -> None:
    """z = x * filters + addend. `sums` [blocks, maps, 2, LANES] gets those of z and z². Either extra may be empty."""
    blocks, height, width, channels, _ = x.shape
    maps, size, _, _ = filters.shape
    reach, last = size // 2, maps - 1
    for index in prange(blocks):
        block = np.int64(index)
        for m in range(2 * maps if len(sums) else 0):
            store(sums, (block, 0, m), full(0))
        for row in range(height):
            for column in range(width):
                left = max(0, reach - column)
                span = (min(size, width + reach - column) - left) * channels  # a row of taps is contiguous
                for m0 in range(0, maps, 6):
                    m1, m2, m3 = min(m0 + 1, last), min(m0 + 2, last), min(m0 + 3, last)
                    m4, m5 = min(m0 + 4, last), min(m0 + 5, last)
                    z0 = z1 = z2 = z3 = z4 = z5 = full(0)
                    for tap in range(max(0, reach - row), min(size, height + reach - row)):
                        for i in range(span):
                            value = load(x, (block, row + tap - reach, column + left - reach, i))
                            z0 = z0 + value * spread(filters, (m0, tap, left, i))
                            z1 = z1 + value * spread(filters, (m1, tap, left, i))
                            z2 = z2 + value * spread(filters, (m2, tap, left, i))
                            z3 = z3 + value * spread(filters, (m3, tap, left, i))
                            z4 = z4 + value * spread(filters, (m4, tap, left, i))
                            z5 = z5 + value * spread(filters, (m5, tap, left, i))
                    store(z, (block, row, column, m0), z0)
                    store(z, (block, row, column, m1), z1)
                    store(z, (block, row, column, m2), z2)
                    store(z, (block, row, column, m3), z3)
                    store(z, (block, row, column, m4), z4)
                    store(z, (block, row, column, m5), z5)
                for m in range(maps):
                    at = block, row, column, m
                    value = load(z, at)
                    if len(addend):
                        store(z, at, value + load(addend, at))
                    if len(sums):
                        store(sums, (block, m, 0), load(sums, (block, m, 0)) + value)
                        store(sums, (block, m, 1), load(sums, (block, m, 1)) + value * value)


@inlined
def _add_products(sums: Any, values: Any, factor: Any) -> Any:
    return sums[0] + values[0] * factor, sums[1] + values[1] * factor, sums[2] + values[2] * factor


@inlined
def _totals(sums: Any) -> Any:
    return total(sums[0]), total(sums[1]), total(sums[2])


@kernel
def add_filter_gradient(x: np.ndarray, grad_z: np.ndarray, grad_filters: np.ndarray, parts: int) -> None:
    for part in prange(parts):
        _add_filter_gradient(np.int64(part), parts, x, grad_z, grad_filters)


@inlined
def _add_filter_gradient(part: int, parts: int, x: np.ndarray, grad_z: np.ndarray, grad_filters: np.ndarray) -> None:
    """Takes a band of rows at a time, copied so that a tile reads them in order and from the first cache."""
    blocks, height, width, channels, _ = x.shape
    maps, size, _, _ = grad_filters.shape
    reach, lines = size // 2, blocks * height
    band = min(lines, max(1, BAND // width))
    planes = np.empty((channels, (band + 2 * reach) | 1, width, LANES), np.float32)  # odd, against cache conflicts
    grads = np.empty((TILE_MAPS, band | 1, width, LANES), np.float32)
    for first in range(0, lines, band):  # lines are rows, counted on through the blocks
        end = min(first + band, lines)
        for line in range(max(0, first - reach), min(lines, end + reach)):
            for column in range(width):
                for c in range(channels):
                    store(planes, (c, line - first + reach, column), load(x, (0, line, column, c)))
        for m0 in range(TILE_MAPS * part, maps, TILE_MAPS * parts):
            for pixel in range((end - first) * width):
                for m in range(TILE_MAPS):
                    store(grads, (m, 0, pixel), load(grad_z, (0, first, pixel, min(m0 + m, maps - 1))))
            for c0 in range(0, channels, 3):
                c1, c2 = min(c0 + 1, channels - 1), min(c0 + 2, channels - 1)
                for down in range(size):
                    for right in range(-reach, reach + 1):
                        s0 = s1 = s2 = s3 = zero_register(), zero_register(), zero_register()
                        row = first % height
                        for line in range(end - first):
                            if 0 <= row + down - reach < height:
                                for i in range(LANES * max(0, -right), LANES * min(width, width - right), REGISTER):
                                    values = (
                                        load_register(planes, (c0, line + down, right), i),
                                        load_register(planes, (c1, line + down, right), i),
                                        load_register(planes, (c2, line + down, right), i),
                                    )
                                    s0 = _add_products(s0, values, load_register(grads, (0, line, 0), i))
                                    s1 = _add_products(s1, values, load_register(grads, (1, line, 0), i))
                                    s2 = _add_products(s2, values, load_register(grads, (2, line, 0), i))
                                    s3 = _add_products(s3, values, load_register(grads, (3, line, 0), i))
                            row = row + 1 if row + 1 < height else 0
                        tile = _totals(s0) + _totals(s1) + _totals(s2) + _totals(s3)
                        for m in range(TILE_MAPS):
                            for c in range(3):
                                if m0 + m < maps and c0 + c < channels:
                                    grad_filters[m0 + m, down, right + reach, c0 + c] += tile[3 * m + c]

"""Convolution tap by tap, and its filters' gradient. Filters are [maps, height, width, channels]."""

import numpy as np
from numba import prange

from paceline.models.engines.simd.compiling import inlined, kernel
from paceline.models.engines.simd.lanes import load, load_if, spread, store
from paceline.models.engines.simd.maps import vectors
from paceline.models.engines.simd.products import MAPS, TAPS, add_products, weighted_sums

BAND = 48  # pixels that a tile of the filters' gradient sums at a time


@inlined
def finish(
    z: np.ndarray, block: int, row: int, left: int, right: int, bias: np.ndarray, addend: np.ndarray, sums: np.ndarray
) -> None:
    """Adds those pixels of z, and their squares, to `sums`. Then adds the `bias` or the `addend` to them."""
    maps = z.shape[3]
    for m in range(maps if len(sums) else 0):
        plain, squares = load(sums, (block, m, 0)), load(sums, (block, m, 1))
        for column in range(left, right):
            value = load(z, (block, row, column, m))
            plain, squares = plain + value, squares + value * value
        store(sums, (block, m, 0), plain)
        store(sums, (block, m, 1), squares)
    for column in range(left, right if len(bias) or len(addend) else 0):
        for m in range(maps):
            at = block, row, column, m
            store(z, at, load(z, at) + (spread(bias, (m,)) if len(bias) else load(addend, at)))


@kernel
def convolve(
    x: np.ndarray,
    filters: np.ndarray,
    stride: int,
    above: int,
    before: int,
    z: np.ndarray,
    bias: np.ndarray,
    addend: np.ndarray,
    sums: np.ndarray,
) -> None:
    """The image is padded `above` and `before`. Taps that fall outside it are skipped."""
    blocks, height, width, channels, _ = x.shape
    maps, tall, wide, _ = filters.shape
    rows, columns = z.shape[1:3]
    for index in prange(blocks):
        block = np.int64(index)
        for row in range(rows):
            top = row * stride - above
            down = max(0, -top)
            column = 0
            while column < columns:
                left = column * stride - before
                across = max(0, -left)
                # All the columns whose window lies within the image go at once.
                count = 1 if across else max(min((width - wide - left) // stride + 1, columns - column), 1)
                weighted_sums(
                    x,
                    (
                        ((block * height + top + down) * width + left + across) * channels,
                        stride * channels,
                        width * channels,
                    ),
                    filters,
                    ((down * wide + across) * channels, wide * channels, tall * wide * channels),
                    z,
                    (((block * rows + row) * columns + column) * maps, maps, maps),
                    (count, min(tall, height - top) - down, (min(wide, width - left) - across) * channels),
                )
                column += count
            finish(z, block, row, 0, columns, bias, addend, sums)


@kernel
def add_filter_gradient(
    x: np.ndarray, grad_z: np.ndarray, tall: int, wide: int, stride: int, above: int, before: int, parts: np.ndarray
) -> None:
    """Into `parts` [parts, maps, taps], with room for whole tiles. Each takes its share of the rows of all blocks.

    A band of rows is first copied, so that a tile reads them in order and from a near cache.
    """
    blocks, height, width, channels, _ = x.shape
    _, rows, columns, maps, _ = grad_z.shape
    count, room, taps = parts.shape
    band, padded = max(1, min(BAND // columns, blocks * rows // count)), (columns - 1) * stride + wide
    plane, pixels = (band * padded) | 1, (band * columns) | 1  # odd, against cache conflicts
    for index in prange(count):
        part = np.int64(index)
        planes, grads = vectors(tall * channels, plane), vectors(room, pixels)
        places = np.empty(taps, np.int64)
        for j in range(taps):
            tap, c = divmod(min(j, tall * wide * channels - 1), channels)
            places[j] = (tap // wide * channels + c) * plane + tap % wide
        end = blocks * rows * (part + 1) // count
        for first in range(blocks * rows * part // count, end, band):
            lines = min(band, end - first)
            for line in range(lines):
                block, row = divmod(first + line, rows)
                for down in range(tall):
                    y = row * stride - above + down
                    for column in range(padded):
                        inside = (y >= 0) & (y < height) & (column >= before) & (column - before < width)
                        for c in range(channels):
                            value = load_if(inside, x, (block, y, column - before, c))
                            store(planes, (down * channels + c, line * padded + column), value)
                for column in range(columns):
                    for m in range(room):
                        store(grads, (m, line * columns + column), load_if(m < maps, grad_z, (block, row, column, m)))
            for j in range(0, taps, TAPS):
                four = places[j], places[j + 1], places[j + 2], places[j + 3]
                for m in range(0, room, MAPS):
                    out = (part * room + m) * taps + j, taps
                    add_products(
                        planes, four, (padded, stride), grads, (m * pixels, pixels), parts, out, (lines, columns)
                    )

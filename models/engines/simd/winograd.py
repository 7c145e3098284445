"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray 2016): 36 products for a tile of 16 pixels, not 144.

A tile is Aᵀ[(G·filter·Gᵀ) ⊙ (Bᵀ·input·B)]A. The functions named for a matrix apply it to one row or column.
"""

from typing import Any

import numpy as np
from numba import prange

from paceline.models.engines.simd.compiling import helper, inlined, kernel
from paceline.models.engines.simd.direct import finish
from paceline.models.engines.simd.lanes import full, load, load_if, store
from paceline.models.engines.simd.maps import fetch, vectors
from paceline.models.engines.simd.products import MAPS, TAPS, add_products, weighted_sums

LEAD = 1.5  # rows of tiles by which fetching runs ahead
BAND = 8  # tiles that the filters' gradient sums at a time
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
FILTER_TRANSFORM = np.kron(_G, _G).astype(np.float32)  # [36, 9]


@inlined
def _b_transposed(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Any:
    two, four = full(2), full(4)
    p, q, r, s = d4 - four * d2, d3 - four * d1, d4 - d2, d3 - d1
    return four * (d0 - d2) + r, p + q, p - q, r + two * s, r - two * s, d5 - d3 - four * s


@inlined
def _a_transposed(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> Any:
    p, q, r, s = d1 + d2, d1 - d2, d3 + d4, d3 - d4
    return d0 + p + r, q + full(2) * s, p + full(4) * r, q + full(8) * s + d5


@inlined
def _a(d0: Any, d1: Any, d2: Any, d3: Any) -> Any:
    p, q, r, s = d0 + d2, d1 + d3, d0 + full(4) * d2, d1 + full(4) * d3
    return d0, p + q, p - q, r + full(2) * s, r - full(2) * s, d3


@inlined
def _load_six(array: np.ndarray, at: int, step: int) -> Any:
    return (
        load(array, (at,)), load(array, (at + step,)), load(array, (at + 2 * step,)),
        load(array, (at + 3 * step,)), load(array, (at + 4 * step,)), load(array, (at + 5 * step,)),
    )  # fmt: skip


@inlined
def _store_six(array: np.ndarray, at: int, step: int, values: Any) -> None:
    store(array, (at,), values[0])
    store(array, (at + step,), values[1])
    store(array, (at + 2 * step,), values[2])
    store(array, (at + 3 * step,), values[3])
    store(array, (at + 4 * step,), values[4])
    store(array, (at + 5 * step,), values[5])


@inlined
def _pixel(x: np.ndarray, block: int, row: int, column: int, c: int) -> Any:
    inside = (np.uint64(row) < np.uint64(x.shape[1])) & (np.uint64(column) < np.uint64(x.shape[2]))
    return load_if(inside, x, (block, row, column, c))


@helper
def _transform_input(x: np.ndarray, block: int, top: int, left: int, out: np.ndarray, at: int, step: int) -> None:
    """Of the 6x6 pixels from (top, left). Product k of channel c goes to `out[k, at + c·step]`."""
    plane = out.shape[1]
    for j in range(6):
        row = top + j
        for c in range(x.shape[3]):
            values = _b_transposed(
                _pixel(x, block, row, left, c),
                _pixel(x, block, row, left + 1, c),
                _pixel(x, block, row, left + 2, c),
                _pixel(x, block, row, left + 3, c),
                _pixel(x, block, row, left + 4, c),
                _pixel(x, block, row, left + 5, c),
            )
            _store_six(out, 6 * j * plane + at + c * step, plane, values)
    for k in range(6):
        for c in range(x.shape[3]):
            place = k * plane + at + c * step
            _store_six(out, place, 6 * plane, _b_transposed(*_load_six(out, place, 6 * plane)))


@kernel
def convolve(
    x: np.ndarray,
    filters: np.ndarray,
    above: int,
    before: int,
    z: np.ndarray,
    bias: np.ndarray,
    addend: np.ndarray,
    sums: np.ndarray,
) -> None:
    """As the direct one at stride 1, with transformed filters [36, maps, channels]."""
    _, maps, channels = filters.shape
    blocks, rows, columns = z.shape[:3]
    ins, outs = channels | 1, maps | 1  # odd, against cache conflicts
    down, across = (rows + 3) // 4, (columns + 3) // 4
    share = 1 / (blocks * down * across * 36)
    for index in prange(blocks):
        block = np.int64(index)
        inputs, products = vectors(36, ins), vectors(36, outs)
        ahead = (block + LEAD / down) / blocks
        for top in range(0, rows, 4):
            for left in range(0, columns, 4):
                _transform_input(x, block, top - above, left - before, inputs, 0, 1)
                for k in range(36):
                    fetch(x, ahead, share)
                    fetch(z, ahead, share)
                    fetch(addend, ahead, share)
                    ahead += share
                    own = k * maps * channels, 0, channels
                    weighted_sums(
                        inputs, (k * ins, 0, 0), filters, own, products, (k * outs, 0, maps), (1, 1, channels)
                    )
                for k in range(6):
                    for at in range(k * outs, k * outs + maps):
                        values = _a_transposed(*_load_six(products, at, 6 * outs))
                        store(products, (at,), values[0])
                        store(products, (at + 6 * outs,), values[1])
                        store(products, (at + 12 * outs,), values[2])
                        store(products, (at + 18 * outs,), values[3])
                for row in range(top, min(top + 4, rows)):
                    for m in range(maps):
                        values = _a_transposed(*_load_six(products, 6 * (row - top) * outs + m, outs))
                        store(z, (block, row, left, m), values[0])
                        if left + 1 < columns:
                            store(z, (block, row, left + 1, m), values[1])
                        if left + 2 < columns:
                            store(z, (block, row, left + 2, m), values[2])
                        if left + 3 < columns:
                            store(z, (block, row, left + 3, m), values[3])
                    finish(z, block, row, left, min(left + 4, columns), bias, addend, sums)


@kernel
def add_filter_gradient(x: np.ndarray, grad_z: np.ndarray, above: int, before: int, parts: np.ndarray) -> None:
    """Of the transformed filters, into `parts` [parts, 36, maps, channels], with room for whole tiles of sums."""
    channels = x.shape[3]
    blocks, rows, columns, maps, _ = grad_z.shape
    count, _, room, taps = parts.shape
    down, across = (rows + 3) // 4, (columns + 3) // 4
    ins, outs = (channels * BAND) | 1, (room * BAND) | 1
    for index in prange(count):
        part = np.int64(index)
        inputs, grads = vectors(36, ins), vectors(36, outs)
        end = blocks * down * across * (part + 1) // count
        for first in range(blocks * down * across * part // count, end, BAND):
            tiles = min(BAND, end - first)
            for tile in range(tiles):
                block, place = divmod(first + tile, down * across)
                top, left = 4 * (place // across), 4 * (place % across)
                _transform_input(x, block, top - above, left - before, inputs, tile, BAND)
                for m in range(room):
                    at, own = m * BAND + tile, min(m, maps - 1)
                    for row in range(top, top + 4):
                        values = _a(
                            _pixel(grad_z, block, row, left, own), _pixel(grad_z, block, row, left + 1, own),
                            _pixel(grad_z, block, row, left + 2, own), _pixel(grad_z, block, row, left + 3, own),
                        )  # fmt: skip
                        _store_six(grads, 6 * (row - top) * outs + at, outs, values)
                    for k in range(6):
                        d0, d1, d2, d3, _, _ = _load_six(grads, k * outs + at, 6 * outs)
                        _store_six(grads, k * outs + at, 6 * outs, _a(d0, d1, d2, d3))
            ahead = (first + tiles + across) / (blocks * down * across)
            share = tiles / (blocks * down * across * 36 * (taps // TAPS) * (room // MAPS))
            for k in range(36):
                for c in range(0, taps, TAPS):
                    at, last = k * ins + c * BAND, k * ins + (channels - 1) * BAND
                    four = at, min(at + BAND, last), min(at + 2 * BAND, last), min(at + 3 * BAND, last)
                    for m in range(0, room, MAPS):
                        fetch(x, ahead, share)
                        fetch(grad_z, ahead, share)
                        ahead += share
                        out = ((part * 36 + k) * room + m) * taps + c, taps
                        add_products(inputs, four, (0, 1), grads, (k * outs + m * BAND, BAND), parts, out, (1, tiles))

"""Same-size convolution as one small matrix product per tap. Filters are [K, size, size, inputs, outputs]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PIXELS = 128  # in a tile
FILTER_ROWS, CHUNK = 64, 2048  # a program sums this many rows of a filter's gradient over this many pixels
PRECISION = tl.constexpr("tf32x3")  # for float32 maps, which the default would round to 10 bits


@triton.jit
def _convolve(  # type: ignore[no-untyped-def]
    live, x, filters, out, add, moments, pixels,
    H: tl.constexpr, W: tl.constexpr, CI: tl.constexpr, CO: tl.constexpr, SIZE: tl.constexpr,
    BACKWARD: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(1).to(tl.int64)
    if tl.load(live + slot) == 0:
        return
    x += slot * pixels * CI
    filters += slot * (SIZE * SIZE * CI * CO)
    pixel = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, column, valid = (pixel // W) % H, pixel % W, pixel < pixels
    ci, co = tl.arange(0, CI), tl.arange(0, CO)
    total = tl.zeros((TILE, CO), tl.float32)
    for tap in tl.static_range(SIZE * SIZE):
        down, right = tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2
        inside = valid & (row + down >= 0) & (row + down < H) & (column + right >= 0) & (column + right < W)
        patch = tl.load(x + (pixel + down * W + right)[:, None] * CI + ci[None, :], mask=inside[:, None], other=0.0)
        if BACKWARD:  # the forward filter, flipped and transposed
            matrix = tl.load(filters + (SIZE * SIZE - 1 - tap) * CI * CO + co[None, :] * CI + ci[:, None])
        else:
            matrix = tl.load(filters + tap * CI * CO + ci[:, None] * CO + co[None, :])
        total = tl.dot(patch, matrix, total, input_precision=PRECISION)
    at = pixel[:, None] * CO + co[None, :]
    if add is not None:
        total += tl.load(add + slot * pixels * CO + at, mask=valid[:, None], other=0.0)
    tl.store(out + slot * pixels * CO + at, total.to(out.dtype.element_ty), mask=valid[:, None])
    if moments is not None:
        tl.atomic_add(moments + slot * 2 * CO + co, tl.sum(total, 0) / pixels, sem="relaxed")
        tl.atomic_add(moments + slot * 2 * CO + CO + co, tl.sum(total * total, 0) / pixels, sem="relaxed")


@triton.jit
def _filter_gradient(  # type: ignore[no-untyped-def]
    live, x, grad_z, out, pixels,
    H: tl.constexpr, W: tl.constexpr, CI: tl.constexpr, CO: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(2).to(tl.int64)
    if tl.load(live + slot) == 0:
        return
    x += slot * pixels * CI
    grad_z += slot * pixels * CO
    out += slot * (SIZE * SIZE * CI * CO)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # of the filter seen as [taps * CI, CO]
    tap, ci, co = rows // CI, rows % CI, tl.arange(0, CO)
    down, right, exists = tap // SIZE - SIZE // 2, tap % SIZE - SIZE // 2, tap < SIZE * SIZE
    total = tl.zeros((ROWS, CO), tl.float32)
    for start in range(0, CHUNK, TILE):
        pixel = tl.program_id(1) * CHUNK + start + tl.arange(0, TILE)
        valid = (pixel < pixels)[:, None]
        row, column = ((pixel // W) % H)[:, None] + down[None, :], (pixel % W)[:, None] + right[None, :]
        inside = valid & exists[None, :] & (row >= 0) & (row < H) & (column >= 0) & (column < W)
        patch = tl.load(x + pixel[:, None] * CI + ((down * W + right) * CI + ci)[None, :], mask=inside, other=0.0)
        grad = tl.load(grad_z + pixel[:, None] * CO + co[None, :], mask=valid, other=0.0)
        total = tl.dot(tl.trans(patch), grad, total, input_precision=PRECISION)
    tl.atomic_add(out + rows[:, None] * CO + co[None, :], total, mask=exists[:, None], sem="relaxed")


def _launch(
    live: Tensor, x: Tensor, filters: Tensor, backward: bool, add: Tensor | None, moments: Tensor | None
) -> Tensor:
    slots, batch, height, width, inputs = x.shape
    pixels, outputs = batch * height * width, filters.shape[3 if backward else 4]
    out = x.new_empty(slots, batch, height, width, outputs)
    tile = PIXELS if inputs * outputs <= 4096 else PIXELS // 2  # or the widest layers would spill registers
    _convolve[triton.cdiv(pixels, tile), slots](
        live, x, filters, out, add, moments, pixels, height, width, inputs, outputs, filters.shape[1], backward, tile,
        num_warps=_warps(inputs, outputs), enable_fp_fusion=True,
    )  # fmt: skip
    return out


def _warps(inputs: int, outputs: int) -> int:
    """Wide layers would spill registers with four."""
    return 4 if inputs * outputs <= 1024 else 8


def forward(live: Tensor, x: Tensor, filters: Tensor, moments: Tensor | None) -> Tensor:
    """Also adds the output's mean and mean square to `moments` [K, 2, outputs], for batch norm."""
    return _launch(live, x, filters, False, None, moments)


def input_gradient(live: Tensor, grad_z: Tensor, filters: Tensor, shortcut: Tensor | None) -> Tensor:
    """Plus the gradient that arrives by an identity shortcut."""
    return _launch(live, grad_z, filters, True, shortcut, None)


def add_filter_gradient(live: Tensor, x: Tensor, grad_z: Tensor, out: Tensor) -> None:
    slots, batch, height, width, inputs = x.shape
    pixels, size, outputs = batch * height * width, out.shape[1], out.shape[4]
    tile = PIXELS if outputs <= 64 and x.dtype == torch.float16 else PIXELS // 2  # to fit in shared memory
    chunk = min(CHUNK, triton.cdiv(pixels, tile) * tile)
    _filter_gradient[triton.cdiv(size * size * inputs, FILTER_ROWS), triton.cdiv(pixels, chunk), slots](
        live, x, grad_z, out, pixels, height, width, inputs, outputs, size, FILTER_ROWS, chunk, tile,
        num_warps=4, enable_fp_fusion=True,
    )  # fmt: skip

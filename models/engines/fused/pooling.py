"""2x2 max-pooling. The backward pass finds the winners again, which is cheaper than storing them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 1024  # in a tile


@triton.jit
def _pool(  # type: ignore[no-untyped-def]
    live, x, pooled, grad_x, batch, H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr
):
    """Writes `pooled`; or, given `grad_x`, reads the gradient from there and hands it to the first largest corner."""
    slot = tl.program_id(1).to(tl.int64)
    if tl.load(live + slot) == 0:
        return
    AREA: tl.constexpr = (H // 2) * (W // 2)
    pixel, c = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, C)
    valid, start = (pixel < batch * AREA)[:, None], slot * batch * (H * W * C)
    corner = (pixel // AREA * H + pixel % AREA // (W // 2) * 2) * W + pixel % (W // 2) * 2
    window = corner[:, None] * C + c[None, :]
    pooled += slot * batch * (AREA * C) + (pixel[:, None] * C + c[None, :])
    best = tl.load(x + start + window, mask=valid, other=0.0)
    winner = tl.zeros((TILE, C), tl.int32)
    for place in tl.static_range(1, 4):
        value = tl.load(x + start + window + (place // 2 * W + place % 2) * C, mask=valid, other=0.0)
        wins = (value > best) | (value != value)  # a NaN wins, as in torch
        best, winner = tl.where(wins, value, best), tl.where(wins, place, winner)
    if grad_x is None:
        tl.store(pooled, best, mask=valid)
    else:
        grad = tl.load(pooled, mask=valid, other=0.0)
        for place in tl.static_range(4):
            share = tl.where(winner == place, grad, tl.zeros_like(grad))
            tl.store(grad_x + start + window + (place // 2 * W + place % 2) * C, share, mask=valid)


def _launch(live: Tensor, x: Tensor, pooled: Tensor, grad_x: Tensor | None) -> None:
    slots, batch, height, width, channels = x.shape
    tile = ELEMENTS // channels
    _pool[triton.cdiv(pooled.shape[1:4].numel(), tile), slots](
        live, x, pooled, grad_x, batch, height, width, channels, tile, enable_fp_fusion=True
    )


def forward(live: Tensor, x: Tensor) -> Tensor:
    slots, batch, height, width, channels = x.shape
    pooled = x.new_empty(slots, batch, height // 2, width // 2, channels)
    _launch(live, x, pooled, None)
    return pooled


def backward(live: Tensor, x: Tensor, grad_pooled: Tensor) -> Tensor:
    odd = x.shape[2] % 2 or x.shape[3] % 2  # then the last row or column is in no window
    grad_x = torch.zeros_like(x) if odd else torch.empty_like(x)
    _launch(live, x, grad_pooled, grad_x)
    return grad_x

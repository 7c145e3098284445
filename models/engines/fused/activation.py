"""All that lies between two convolutions, in one pass: batch norm, maxout or a rectifier, dropout, shortcuts.

The unpadded `width` is no constant of these kernels, so all widths that pad to one size share their compilations.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.models import masks
from paceline.models.engines.blocks import NORM_EPSILON

ELEMENTS = 2048  # in a tile
TILES_PER_SUM = 4  # a program adds up this many before it touches the atomics
EPSILON = tl.constexpr(NORM_EPSILON)
SPREAD, FIRST, SECOND = tl.constexpr(masks.SPREAD), tl.constexpr(masks.FIRST), tl.constexpr(masks.SECOND)


class Norm(NamedTuple):
    moments: Tensor  # [K, 2, pieces * C]: mean, mean square
    affine: Tensor  # [K, 2, pieces * C]: gamma, beta


class Dropout(NamedTuple):
    key: Tensor  # [K], the layer's
    keep: Tensor  # [K, 2]: masks.threshold(p_h), 1 / p_h


class Shortcuts(NamedTuple):
    identity: Tensor  # the block's input
    images: Tensor  # [K, B, H, W, image channels] float32, pooled to this size
    gates: Tensor  # [K, B]


@triton.jit
def _channels(moments, affine, c, MAPS: tl.constexpr):  # type: ignore[no-untyped-def]
    mean = tl.load(moments + c)
    inverse_sd = tl.rsqrt(tl.maximum(tl.load(moments + MAPS + c) - mean * mean, 0.0) + EPSILON)
    return mean[None, :], inverse_sd[None, :], tl.load(affine + c)[None, :], tl.load(affine + MAPS + c)[None, :]


@triton.jit
def _scramble(bits):  # type: ignore[no-untyped-def]
    bits = (bits ^ (bits >> 15)) * FIRST
    return (bits ^ (bits >> 13)) * SECOND


@triton.jit
def _multiplier(index):  # type: ignore[no-untyped-def]
    return _scramble((index + 1).to(tl.uint32) * SPREAD) | 1


@triton.jit
def _dropout(key, keep, pixel, c, width, AREA: tl.constexpr):  # type: ignore[no-untyped-def]
    """The scaled mask, with the bits of `masks.keep_mask`. Elements are numbered as if there were no padding."""
    sample = _scramble(_multiplier(pixel // AREA) ^ tl.load(key).to(tl.uint32))
    draw = sample[:, None] * _multiplier((pixel % AREA * width)[:, None] + c[None, :])
    return tl.where(draw.to(tl.int32).to(tl.float32) < tl.load(keep), tl.load(keep + 1), 0.0)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["key", "keep"])
def _activate(  # type: ignore[no-untyped-def]
    live, z, out, moments, affine, key, keep, identity, images, gates, pixels, width,
    AREA: tl.constexpr, C: tl.constexpr, PIECES: tl.constexpr, COLOURS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(1).to(tl.int64)
    if tl.load(live + slot) == 0:
        return
    MAPS: tl.constexpr = PIECES * C
    moments += slot * 2 * MAPS
    affine += slot * 2 * MAPS
    pixel, c = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, C)
    valid = (pixel < pixels)[:, None]
    piece, at = z + slot * pixels * MAPS + (pixel[:, None] * MAPS + c[None, :]), pixel[:, None] * C + c[None, :]
    mean, inverse_sd, gamma, beta = _channels(moments, affine, c, MAPS)
    y = (tl.load(piece, mask=valid, other=0.0).to(tl.float32) - mean) * inverse_sd * gamma + beta
    rival = tl.zeros_like(y)
    if PIECES == 2:
        mean, inverse_sd, gamma, beta = _channels(moments, affine, C + c, MAPS)
        rival = (tl.load(piece + C, mask=valid, other=0.0).to(tl.float32) - mean) * inverse_sd * gamma + beta
    y = tl.maximum(y, rival, propagate_nan=tl.PropagateNan.ALL)  # equation 3
    if key is not None:
        y *= _dropout(key + slot, keep + slot * 2, pixel, c, width, AREA)
    if identity is not None:  # equation 2
        images += slot * pixels * COLOURS
        gate = tl.load(gates + slot * (pixels // AREA) + pixel // AREA, mask=pixel < pixels, other=0.0)
        y += tl.load(identity + slot * pixels * C + at, mask=valid, other=0.0)
        for colour in tl.static_range(COLOURS):
            image = tl.load(images + pixel * COLOURS + colour, mask=pixel < pixels, other=0.0) * gate
            y += image[:, None] * ((c % COLOURS == colour) & (c < width)).to(tl.float32)[None, :]
    tl.store(out + slot * pixels * C + at, y.to(out.dtype.element_ty), mask=valid)


@triton.jit
def _through_norm(grad, normal, sums, c, pixels, MAPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Batch norm's backward, short of its factor gamma / sd."""
    return grad - (tl.load(sums + MAPS + c) / pixels)[None, :] - normal * (tl.load(sums + c) / pixels)[None, :]


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["key", "keep"])
def _activate_backward(  # type: ignore[no-untyped-def]
    live, z, grad_out, sums, moments, affine, key, keep, pixels, width,
    AREA: tl.constexpr, C: tl.constexpr, PIECES: tl.constexpr, SUM: tl.constexpr,
    TILES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """With SUM, adds the gradients of gamma and beta to `sums`. Without, uses them to overwrite z with its gradient."""
    slot = tl.program_id(1).to(tl.int64)
    if tl.load(live + slot) == 0:
        return
    MAPS: tl.constexpr = PIECES * C
    z += slot * pixels * MAPS
    grad_out += slot * pixels * C
    sums += slot * 2 * MAPS
    moments += slot * 2 * MAPS
    affine += slot * 2 * MAPS
    c = tl.arange(0, C)
    mean0, inverse_sd0, gamma0, beta0 = _channels(moments, affine, c, MAPS)
    if PIECES == 2:
        mean1, inverse_sd1, gamma1, beta1 = _channels(moments, affine, C + c, MAPS)
    zero = tl.zeros((TILE, C), tl.float32)
    grad_gamma0, grad_beta0, grad_gamma1, grad_beta1 = zero, zero, zero, zero
    for tile in range(TILES):  # unrolled, it would spill registers
        pixel = (tl.program_id(0) * TILES + tile) * TILE + tl.arange(0, TILE)
        valid, piece = (pixel < pixels)[:, None], z + (pixel[:, None] * MAPS + c[None, :])
        grad = tl.load(grad_out + pixel[:, None] * C + c[None, :], mask=valid, other=0.0).to(tl.float32)
        if key is not None:
            grad *= _dropout(key + slot, keep + slot * 2, pixel, c, width, AREA)
        normal0 = (tl.load(piece, mask=valid, other=0.0).to(tl.float32) - mean0) * inverse_sd0
        if PIECES == 2:
            normal1 = (tl.load(piece + C, mask=valid, other=0.0).to(tl.float32) - mean1) * inverse_sd1
            won = normal0 * gamma0 + beta0 >= normal1 * gamma1 + beta1
        else:
            won = normal0 * gamma0 + beta0 > 0
        grad0, grad1 = tl.where(won, grad, 0.0), tl.where(won, 0.0, grad)
        if SUM:
            grad_gamma0, grad_beta0 = grad_gamma0 + grad0 * normal0, grad_beta0 + grad0
            if PIECES == 2:
                grad_gamma1, grad_beta1 = grad_gamma1 + grad1 * normal1, grad_beta1 + grad1
        else:
            grad0 = _through_norm(grad0, normal0, sums, c, pixels, MAPS) * (gamma0 * inverse_sd0)
            if PIECES == 2:
                grad1 = _through_norm(grad1, normal1, sums, C + c, pixels, MAPS) * (gamma1 * inverse_sd1)
                tl.store(piece + C, grad1.to(z.dtype.element_ty), mask=valid)
            tl.store(piece, grad0.to(z.dtype.element_ty), mask=valid)
    if SUM:
        tl.atomic_add(sums + c, tl.sum(grad_gamma0, 0), sem="relaxed")
        tl.atomic_add(sums + MAPS + c, tl.sum(grad_beta0, 0), sem="relaxed")
        if PIECES == 2:
            tl.atomic_add(sums + C + c, tl.sum(grad_gamma1, 0), sem="relaxed")
            tl.atomic_add(sums + MAPS + C + c, tl.sum(grad_beta1, 0), sem="relaxed")


def forward(
    live: Tensor, z: Tensor, norm: Norm, width: int, pieces: int, dropout: Dropout | None, shortcuts: Shortcuts | None
) -> Tensor:
    out = z.new_empty(*z.shape[:-1], z.shape[-1] // pieces)
    slots, batch, rows, columns, padded = out.shape
    pixels, tile = batch * rows * columns, ELEMENTS // padded
    area = rows * columns if dropout or shortcuts else 1  # unused otherwise, so all sizes share one compilation
    _activate[triton.cdiv(pixels, tile), slots](
        live, z, out, *norm, *(dropout or [None] * 2), *(shortcuts or [None] * 3), pixels,
        width, area, padded, pieces, shortcuts.images.shape[-1] if shortcuts else 0, tile, enable_fp_fusion=True,
    )  # fmt: skip
    return out


def backward(
    live: Tensor, z: Tensor, grad_out: Tensor, norm: Norm, width: int, dropout: Dropout | None, grad_affine: Tensor
) -> Tensor:
    """Fills `grad_affine`, which must hold zeros, and returns the gradient of z in z's own memory."""
    slots, batch, rows, columns, padded = grad_out.shape
    pixels, tile = batch * rows * columns, ELEMENTS // padded
    for summing, tiles in (True, TILES_PER_SUM), (False, 1):
        _activate_backward[triton.cdiv(pixels, tiles * tile), slots](
            live, z, grad_out, grad_affine, *norm, *(dropout or [None] * 2), pixels,
            width, rows * columns if dropout else 1, padded, z.shape[-1] // padded, summing, tiles, tile,
            enable_fp_fusion=True,
        )  # fmt: skip
    return z

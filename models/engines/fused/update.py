"""The optimizer's step as one Triton kernel, which passes over the weights once. `Stack` says what it computes."""

import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 2048  # in a tile


@triton.jit(do_not_specialize_on_alignment=["lambda1", "lambda2", "momentum", "eta", "decay", "correction", "rate"])
def _update(  # type: ignore[no-untyped-def]
    values, grads, velocity, square, lambda1, lambda2, momentum, eta, decay, correction, rate, size, penalised,
    BETA2: tl.constexpr, EPSILON: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    at, valid = slot * size + index, index < size
    value, average = tl.load(values + at, mask=valid, other=0.0), tl.load(velocity + at, mask=valid, other=0.0)
    weight = tl.where(index < penalised, value, 0.0)
    sign = (weight > 0).to(tl.float32) - (weight < 0).to(tl.float32)
    grad = tl.load(grads + at, mask=valid, other=0.0) + sign * tl.load(lambda1 + slot)
    grad += 2 * weight * tl.load(lambda2 + slot)
    beta = tl.load(momentum + slot)
    if square is None:
        average = grad + average * beta
        value -= average * tl.load(eta + slot)
    else:
        average += (grad - average) * (1 - beta)
        power = tl.load(square + at, mask=valid, other=0.0) * BETA2 + grad * grad * (1 - BETA2)
        tl.store(square + at, power, mask=valid)
        spread = tl.sqrt(power) / tl.load(correction + slot) + EPSILON
        value -= weight * tl.load(decay + slot) * tl.load(eta + slot) + average / spread * tl.load(rate + slot)
    tl.store(velocity + at, average, mask=valid)
    tl.store(values + at, value, mask=valid)


def update(
    buffers: list[Tensor | None], settings: list[Tensor | None], penalised: int, beta2: float, epsilon: float
) -> None:
    """`buffers` are [K, P] and `settings` [K, 1], both in the kernel's order. What only Adam has is None for SGD."""
    assert buffers[0] is not None
    slots, size = buffers[0].shape
    _update[triton.cdiv(size, ELEMENTS), slots](
        *buffers, *settings, size, penalised, beta2, epsilon, ELEMENTS, enable_fp_fusion=True
    )

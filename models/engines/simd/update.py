"""The optimizer's step in one pass over the weights. `Stack` says what it computes."""

import numpy as np
from numba import prange
from torch import Tensor

from paceline.models.engines.simd.compiling import kernel, launch, match_torch_threads
from paceline.models.tape import one_operator

CHUNK = 8192  # values that a thread takes at a time
_ABSENT = np.zeros((0, 0), np.float32)


@kernel
def _update(
    values: np.ndarray,
    grads: np.ndarray,
    velocity: np.ndarray,
    square: np.ndarray,
    settings: np.ndarray,
    penalised: int,
    beta2: float,
    epsilon: float,
) -> None:
    slots, size = values.shape
    chunks, zero, one = -(-size // CHUNK), np.float32(0), np.float32(1)
    kept, added, least = np.float32(beta2), np.float32(1 - beta2), np.float32(epsilon)
    for index in prange(slots * chunks):
        slot, chunk = divmod(np.int64(index), chunks)
        own = settings[slot]
        lambda1, lambda2, momentum, eta, decay = own[0], own[1], own[2], own[3], own[4]
        first, end = chunk * CHUNK, min((chunk + 1) * CHUNK, size)
        # Numba vectorises only a loop that counts from 0.
        value, grad, average = values[slot, first:end], grads[slot, first:end], velocity[slot, first:end]
        weights = min(end, penalised) - first
        for i in range(weights):
            sign = (one if value[i] > zero else zero) - (one if value[i] < zero else zero)
            grad[i] += sign * lambda1 + (value[i] + value[i]) * lambda2
        if not len(square):
            for i in range(end - first):
                average[i] = grad[i] + average[i] * momentum
                value[i] -= average[i] * eta
            continue
        for i in range(weights):
            value[i] *= one - eta * decay
        power, inverse_correction, rate = square[slot, first:end], one / own[5], own[6]
        for i in range(end - first):
            average[i] += (grad[i] - average[i]) * (one - momentum)
            power[i] = power[i] * kept + grad[i] * grad[i] * added
            value[i] -= average[i] / (np.sqrt(power[i]) * inverse_correction + least) * rate


@one_operator
def update(
    buffers: list[Tensor | None], settings: list[Tensor | None], penalised: int, beta2: float, epsilon: float
) -> None:
    """As the fused engine's `update`."""
    match_torch_threads()
    arrays = [_ABSENT if buffer is None else buffer.numpy() for buffer in buffers]
    launch(_update, *arrays, np.hstack([own.numpy() for own in settings if own is not None]), penalised, beta2, epsilon)

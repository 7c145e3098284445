"""Makes maps, converts rows of samples to and from them, and pools them."""

import numpy as np

from paceline.models.sresnet.simd.compiling import kernel
from paceline.models.sresnet.simd.lanes import LANES, full, load, store

NO_MAPS = np.zeros((0, 0, 0, 0, LANES), np.float32)


@kernel
def empty(blocks: int, height: int, width: int, channels: int) -> np.ndarray:
    """Unlike NumPy's, Numba's memory is aligned for vectors."""
    return np.empty((blocks, height, width, channels, LANES), np.float32)


def from_rows(rows: np.ndarray) -> np.ndarray:
    """From [samples, height, width, channels]."""
    if spare := -len(rows) % LANES:
        rows = np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), np.float32)])
    maps = empty(len(rows) // LANES, *rows.shape[1:])
    maps[:] = rows.reshape(-1, LANES, *rows.shape[1:]).transpose(0, 2, 3, 4, 1)
    return maps


def to_rows(maps: np.ndarray, samples: int) -> np.ndarray:
    """To [samples, height * width * channels]."""
    return maps.transpose(0, 4, 1, 2, 3).reshape(len(maps) * LANES, -1)[:samples]


def pool(h: np.ndarray) -> np.ndarray:
    """A 2x2 max-pool, which drops an odd last row or column."""
    blocks, height, width, channels, _ = h.shape
    pooled = empty(blocks, height // 2, width // 2, channels)
    _pool(h, pooled, NO_MAPS)
    return pooled


def pool_backward(h: np.ndarray, grad_pooled: np.ndarray) -> np.ndarray:
    grad_h = empty(*h.shape[:4])
    if h.shape[1] % 2 or h.shape[2] % 2:
        grad_h.fill(0)
    _pool(h, grad_pooled, grad_h)
    return grad_h


@kernel
def _pool(h: np.ndarray, pooled: np.ndarray, grad_h: np.ndarray) -> None:
    """Writes `pooled`, or given a `grad_h` sends the gradient in `pooled` to the winners. A tie goes to the first."""
    blocks, height, width, channels, _ = pooled.shape
    one = full(1)
    for block in range(blocks):
        for row in range(height):
            for column in range(width):
                for c in range(channels):
                    at, top, left = (block, row, column, c), 2 * row, 2 * column
                    places = (block, top, left, c), (block, top, left + 1, c)
                    lower_places = (block, top + 1, left, c), (block, top + 1, left + 1, c)
                    a, b = load(h, places[0]), load(h, places[1])
                    lower_a, lower_b = load(h, lower_places[0]), load(h, lower_places[1])
                    right, lower_right = a < b, lower_a < lower_b
                    upper = a * (one - right) + b * right
                    lower = lower_a * (one - lower_right) + lower_b * lower_right
                    down = upper < lower
                    if not len(grad_h):
                        store(pooled, at, upper * (one - down) + lower * down)
                        continue
                    upper, lower = load(pooled, at) * (one - down), load(pooled, at) * down
                    store(grad_h, places[0], upper * (one - right))
                    store(grad_h, places[1], upper * right)
                    store(grad_h, lower_places[0], lower * (one - lower_right))
                    store(grad_h, lower_places[1], lower * lower_right)

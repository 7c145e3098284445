"""One layer of the plain module, computed by the kernels on that module's own weights and statistics."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.models.sresnet import network
from paceline.models.sresnet.simd import activation, convolution
from paceline.models.sresnet.simd.activation import Dropout
from paceline.models.sresnet.simd.lanes import LANES

# Elements of a layer's output that are worth handing to another thread.
THREAD_ELEMENTS = 90_000
NO_MAPS, NO_SUMS, NO_GATES = (np.zeros((0,) * axes, np.float32) for axes in (5, 4, 2))


def new_maps(*shape: int) -> np.ndarray:
    """From torch, which aligns memory to cache lines."""
    return torch.empty(*shape, LANES).numpy()


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "simd")


def _launch(kernel: Callable[..., None], z: np.ndarray, *arguments: Any) -> None:
    """Shares a kernel among torch's threads. Each sum is taken by one of them, so the result is the same for any."""
    threads = torch.get_num_threads()
    parts = max(1, min(threads, z.size // THREAD_ELEMENTS))
    others = [_helpers(threads - 1).submit(kernel, part, parts, *arguments) for part in range(1, parts)]
    kernel(0, parts, *arguments)
    for other in others:
        other.result()


def _filters(weight: Tensor) -> np.ndarray:
    """A view as [maps, size, size, channels]. A dense layer is a convolution of one pixel."""
    array = weight.detach().numpy()
    return array[:, None, None] if array.ndim == 2 else array.transpose(0, 2, 3, 1)


class Layer:
    def __init__(self, plain: network.Layer) -> None:
        linear: Any = plain.linear
        norm: Any = plain.norm
        self._filters, self._grad_filters = _filters(linear.weight), _filters(linear.weight.grad)
        self._grad_affine = norm.weight.grad.numpy(), norm.bias.grad.numpy()
        self._statistics = [t.detach().numpy() for t in (norm.weight, norm.bias, norm.running_mean, norm.running_var)]
        self._batches = norm.num_batches_tracked.numpy()
        self._norm = np.zeros((len(self._filters), 6), np.float32)
        self.units = len(self._filters) // plain.pieces

    def forward(
        self,
        x: np.ndarray,
        dropout: Dropout,
        samples: int,
        shortcuts: tuple[np.ndarray, np.ndarray, np.ndarray] = (NO_MAPS, NO_MAPS, NO_GATES),
    ) -> np.ndarray:
        """A training pass over that many `samples`, or with 0 an evaluation."""
        z, h = new_maps(*x.shape[:3], len(self._filters)), new_maps(*x.shape[:3], self.units)
        sums, count = self._new_sums(z) if samples else NO_SUMS, samples * math.prod(x.shape[1:3])
        _launch(convolution.convolve, z, x, self._filters, NO_MAPS, z, sums)
        activation.normalise(sums, count, *self._statistics, self._norm)
        _launch(activation.activate, z, z, self._norm, *dropout, *shortcuts, h)
        if samples:
            self._batches += 1
            self._record = x, z, dropout, count
        return h

    def backward(self, grad_h: np.ndarray) -> np.ndarray:
        """Adds the layer's own gradients to its weights', and returns that of its convolution's output."""
        x, z, dropout, count = self._record
        del self._record
        sums, arguments = self._new_sums(z), (z, self._norm, *dropout, grad_h)
        _launch(activation.activate_backward, z, *arguments, sums, NO_MAPS)
        activation.normalise_backward(sums, count, self._norm, *self._grad_affine)
        _launch(activation.activate_backward, z, *arguments, NO_SUMS, z)  # in place: z has had its last use
        _launch(convolution.add_filter_gradient, z, x, z, self._grad_filters)
        return z

    def input_gradient(self, grad_z: np.ndarray, addend: np.ndarray = NO_MAPS) -> np.ndarray:
        flipped = self._filters[:, ::-1, ::-1].swapaxes(0, 3).copy()
        grad_x = new_maps(*grad_z.shape[:3], len(flipped))
        _launch(convolution.convolve, grad_z, grad_z, flipped, addend, grad_x, NO_SUMS)
        return grad_x

    def _new_sums(self, z: np.ndarray) -> np.ndarray:
        return np.zeros((len(z), len(self._filters), 2, LANES), np.float32)

"""One layer of the plain module, computed by the kernels on that module's own weights and statistics."""

from typing import Any

import numpy as np
from torch import Tensor

from paceline.models.sresnet import network
from paceline.models.sresnet.simd import maps
from paceline.models.sresnet.simd.activation import (
    COLUMNS,
    DropoutKeys,
    activate,
    activate_backward,
    normalise,
    normalise_backward,
)
from paceline.models.sresnet.simd.compiling import threaded
from paceline.models.sresnet.simd.convolution import TILE_MAPS, add_filter_gradient, convolve
from paceline.models.sresnet.simd.lanes import LANES
from paceline.models.sresnet.simd.maps import NO_MAPS

NO_SUMS, NO_GATES = np.zeros((0, 0, 2, LANES), np.float32), np.zeros((0, LANES), np.float32)


def _filters(weight: Tensor) -> np.ndarray:
    """A view as [maps, size, size, channels]. A dense layer is a convolution of one pixel."""
    array = weight.detach().numpy()
    return array[:, None, None] if array.ndim == 2 else array.transpose(0, 2, 3, 1)


class SimdLayer:
    def __init__(self, plain: network.Layer, threads: int) -> None:
        linear: Any = plain.linear
        norm: Any = plain.norm
        self._filters, self._grad_filters = _filters(linear.weight), _filters(linear.weight.grad)
        self._flipped = self._filters[:, ::-1, ::-1].swapaxes(0, 3)
        self._grad_affine = norm.weight.grad.numpy(), norm.bias.grad.numpy()
        kept = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked.view(1)
        self._statistics = [tensor.detach().numpy() for tensor in kept]
        self._maps, self.units = len(self._filters), len(self._filters) // plain.pieces
        self._parts = min(threads, -(-self._maps // TILE_MAPS))
        self._norm = np.zeros((self._maps, COLUMNS), np.float32)
        self._convolve, self._add_filter_gradient, self._activate, self._activate_backward = (
            threaded(kernel) if threads > 1 else kernel
            for kernel in (convolve, add_filter_gradient, activate, activate_backward)
        )

    def forward(
        self,
        x: np.ndarray,
        dropout: DropoutKeys,
        samples: int,
        training: bool,
        shortcuts: tuple[np.ndarray, np.ndarray, np.ndarray] = (NO_MAPS, NO_MAPS, NO_GATES),
    ) -> np.ndarray:
        blocks, height, width, _, _ = x.shape
        z, h = maps.empty(blocks, height, width, self._maps), maps.empty(blocks, height, width, self.units)
        sums = maps.empty(1, blocks, self._maps, 2)[0] if training else NO_SUMS
        self._convolve(x, self._filters, NO_MAPS, z, sums)
        normalise(sums, samples, height * width, *self._statistics, self._norm)
        self._activate(z, self._norm, *dropout, *shortcuts, h)
        if training:
            self._record = x, z, dropout, sums, samples * height * width
        return h

    def backward(self, grad_h: np.ndarray) -> np.ndarray:
        """Adds the layer's own gradients to its weights', and returns that of its convolution's output."""
        x, z, dropout, sums, count = self._record
        del self._record
        self._activate_backward(z, self._norm, *dropout, grad_h, sums)
        normalise_backward(sums, count, self._norm, *self._grad_affine)
        self._activate_backward(z, self._norm, *dropout, grad_h, NO_SUMS)
        self._add_filter_gradient(x, z, self._grad_filters, self._parts)
        return z

    def input_gradient(self, grad_z: np.ndarray, addend: np.ndarray = NO_MAPS) -> np.ndarray:
        grad_x = maps.empty(*grad_z.shape[:3], len(self._flipped))
        self._convolve(grad_z, self._flipped.copy(), addend, grad_x, NO_SUMS)
        return grad_x

"""One layer of the plain module, computed by the kernels on that module's own weights and statistics."""

from typing import Any

import numpy as np
from torch import Tensor

from paceline.models.engines.blocks import NORM_EPSILON, NORM_MOMENTUM
from paceline.models.engines.simd import convolution, maps
from paceline.models.engines.simd.compiling import launch
from paceline.models.engines.simd.lanes import LANES
from paceline.models.engines.simd.maps import NO_MAPS, NO_SUMS
from paceline.models.engines.simd.norm import COLUMNS, normalise, normalise_backward
from paceline.models.sresnet import network
from paceline.models.sresnet.simd.activation import (
    DropoutKeys,
    activate,
    activate_backward,
)

NO_GATES = np.zeros((0, LANES), np.float32)


def _filters(weight: Tensor) -> np.ndarray:
    """A view as [maps, size, size, channels]. A dense layer is a convolution of one pixel."""
    array = weight.detach().numpy()
    return array[:, None, None] if array.ndim == 2 else array.transpose(0, 2, 3, 1)


class SimdLayer:
    def __init__(self, plain: network.Layer) -> None:
        linear: Any = plain.linear
        norm: Any = plain.norm
        self._filters, self._grad_filters = _filters(linear.weight), _filters(linear.weight.grad)
        self._padding = (self._filters.shape[1] // 2,) * 2
        self._grad_affine = norm.weight.grad.numpy(), norm.bias.grad.numpy()
        kept = norm.weight, norm.bias, norm.running_mean, norm.running_var
        self._batches = norm.num_batches_tracked.view(1).numpy()
        self._statistics = [tensor.detach().numpy() for tensor in kept]
        self._maps, self.units = len(self._filters), len(self._filters) // plain.pieces
        self._norm = np.zeros((self._maps, COLUMNS), np.float32)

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
        convolution.convolve(x, self._filters, z, self._padding, sums=sums)
        normalise(sums, samples, height * width, *self._statistics, NORM_MOMENTUM, NORM_EPSILON, self._norm)
        launch(activate, z, self._norm, *dropout, *shortcuts, h)
        if training:
            self._batches += 1
            self._record = x, z, dropout, sums, samples * height * width
        return h

    def backward(self, grad_h: np.ndarray) -> np.ndarray:
        """Adds the layer's own gradients to its weights', and returns that of its convolution's output."""
        x, z, dropout, sums, count = self._record
        del self._record
        launch(activate_backward, z, self._norm, *dropout, grad_h, sums)
        normalise_backward(sums, count, self._norm, *self._grad_affine)
        launch(activate_backward, z, self._norm, *dropout, grad_h, NO_SUMS)
        self._grad_filters += convolution.filter_gradient(x, z, self._filters.shape, self._padding)
        return z

    def input_gradient(self, grad_z: np.ndarray, addend: np.ndarray = NO_MAPS) -> np.ndarray:
        grad_x = maps.empty(*grad_z.shape[:3], self._filters.shape[3])
        return convolution.input_gradient(grad_z, self._filters, grad_x, self._padding, addend=addend)

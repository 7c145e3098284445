"""The reference engine, with each member's hidden layers computed by the kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.models import masks
from paceline.models.engine import State
from paceline.models.engines.reference import ReferenceEngine
from paceline.models.engines.simd import maps, windows
from paceline.models.engines.simd.compiling import match_torch_threads
from paceline.models.engines.simd.lanes import LANES
from paceline.models.params import Params
from paceline.models.sresnet.simd.activation import DropoutKeys
from paceline.models.sresnet.simd.layer import SimdLayer

NO_KEYS = np.zeros((0, LANES), np.int32)
POOL = windows.Window(2, 2, 2)


class _Pass(NamedTuple):
    """What belongs to one batch's way through the layers."""

    samples: int
    training: bool
    keep_all: DropoutKeys
    dropouts: list[DropoutKeys]  # by layer
    gates: np.ndarray  # by residual block, each [blocks, LANES]
    pools: list[tuple[np.ndarray, np.ndarray]]  # before and after


class SimdEngine(ReferenceEngine):
    name = "simd"

    def load(self, slot: int, params: Params, state: State) -> None:
        super().load(slot, params, state)
        self._modules[slot] = _Network(self._modules[slot], self._schema.input_shape)

    def state(self, slot: int) -> State:
        return {name.removeprefix("plain."): tensor for name, tensor in super().state(slot).items()}

    def _differentiate(self, module: Any, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        return module.differentiate(x, key, lambda outputs: self._model.training_loss(module.plain, outputs, y))


class _Network(nn.Module):
    """Stands in for an `SResNet`, whose tensors it reads and writes in place."""

    def __init__(self, plain: Any, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.plain = plain
        match_torch_threads()
        self._layers = [SimdLayer(layer) for layer in (*plain.layers, plain.dense)]
        largest = max(math.prod(input_shape[1:]) * plain.width, self._layers[-1].units)
        self._multipliers = masks.multipliers(largest, torch.device("cpu")).numpy()
        self._p_s, self._gain, self._below_p_h = (kept.item() for kept in (plain.p_s, plain.gain, plain.below_p_h))

    def features(self, x: Tensor) -> Tensor:
        return torch.from_numpy(maps.to_rows(self._trunk(x, self._begin(len(x))), len(x)))

    def forward(self, x: Tensor) -> Tensor:
        run = self._begin(len(x))
        return self.plain.output(self._dense(self._trunk(x, run), run))

    def differentiate(self, x: Tensor, key: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        run = self._begin(len(x), key)
        h = self._trunk(x, run)
        hidden = self._dense(h, run).requires_grad_()
        loss = loss_of(self.plain.output(hidden))
        loss.backward()
        assert hidden.grad is not None
        stem, *layers, dense = self._layers
        grad = dense.input_gradient(dense.backward(maps.from_images(hidden.grad.numpy()[:, :, None, None]))).reshape(
            h.shape
        )
        for blocks in reversed(self.plain.groups):
            for _ in range(blocks):
                second, first = layers.pop(), layers.pop()
                grad = first.input_gradient(first.backward(second.input_gradient(second.backward(grad))), grad)
            if run.pools:
                unpooled, pooled = run.pools.pop()
                grad = windows.max_pool_backward(unpooled, POOL, pooled, grad)
        stem.backward(grad)
        return loss.detach()

    def _begin(self, samples: int, key: Tensor | None = None) -> _Pass:
        """With a `key` it is a training pass, with the masks that the plain module would draw."""
        plain, count = self.plain, len(self._layers)
        real = maps.real_lanes(samples)
        keep_all = DropoutKeys(NO_KEYS, self._multipliers, 0.0, real)
        if key is None:
            return _Pass(samples, False, keep_all, [keep_all] * count, np.stack([real * self._p_s] * count), [])
        layer_keys = masks.derive(key.numpy()[None], np.arange(count, dtype=np.int32))
        keys = masks.sample_keys(layer_keys, real.size).reshape(count, -1, LANES)
        gates = plain.gates(torch.from_numpy(keys)).numpy()[..., 0] * real
        gain = real * self._gain
        dropouts = [DropoutKeys(own, self._multipliers, self._below_p_h, gain) for own in keys]
        return _Pass(samples, True, keep_all, dropouts, gates, [])

    def _trunk(self, x: Tensor, run: _Pass) -> np.ndarray:
        layers, images, number = self._layers, maps.from_images(x.numpy()), 1
        h = layers[0].forward(images, run.keep_all, run.samples, run.training)
        for group, blocks in enumerate(self.plain.groups):
            if group:
                run.pools.append((h, h := windows.max_pool(h, POOL)))
                images = windows.max_pool(images, POOL)
            for _ in range(blocks):
                inner = layers[number].forward(h, run.dropouts[number], run.samples, run.training)
                shortcuts = h, images, run.gates[number // 2]
                h = layers[number + 1].forward(inner, run.keep_all, run.samples, run.training, shortcuts)
                number += 2
        return h

    def _dense(self, h: np.ndarray, run: _Pass) -> Tensor:
        h = self._layers[-1].forward(h.reshape(len(h), 1, 1, -1, LANES), run.dropouts[-1], run.samples, run.training)
        return torch.from_numpy(maps.to_rows(h, run.samples))

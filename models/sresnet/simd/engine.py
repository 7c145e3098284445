"""The reference engine, with each member's hidden layers computed by the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.models import masks
from paceline.models.engine import State
from paceline.models.params import Params
from paceline.models.reference import ReferenceEngine
from paceline.models.sresnet.simd.activation import Dropout
from paceline.models.sresnet.simd.lanes import LANES
from paceline.models.sresnet.simd.layer import Layer, new_maps

NO_KEYS = np.zeros((0, LANES), np.int32)


class SimdEngine(ReferenceEngine):
    name = "simd"

    def load(self, slot: int, params: Params, state: State) -> None:
        super().load(slot, params, state)
        self._modules[slot] = _Network(self._modules[slot])

    def state(self, slot: int) -> State:
        return {name.removeprefix("plain."): tensor for name, tensor in super().state(slot).items()}

    def _differentiate(self, module: Any, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        return module.differentiate(x, key, lambda outputs: self._model.loss(outputs, y))


class _Network(nn.Module):
    """Stands in for an `SResNet`, whose tensors it reads and writes in place."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain = plain
        self._layers = [Layer(layer) for layer in (*plain.layers, plain.dense)]

    def features(self, x: Tensor) -> Tensor:
        return _rows(_Pass(self.plain, self._layers, x).features(), len(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.plain.output(_Pass(self.plain, self._layers, x).hidden())

    def differentiate(self, x: Tensor, key: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        run = _Pass(self.plain, self._layers, x, key)
        hidden = run.hidden().requires_grad_()
        loss = loss_of(self.plain.output(hidden))
        loss.backward()
        assert hidden.grad is not None
        run.backward(hidden.grad)
        return loss.detach()


class _Pass:
    """One batch through the hidden layers. With a `key` for its masks, it is a training pass."""

    def __init__(self, plain: Any, layers: list[Layer], x: Tensor, key: Tensor | None = None) -> None:
        self._plain, self._layers, self._size = plain, layers, len(x)
        self._images, self._samples = _maps(x.movedim(1, -1)), 0 if key is None else len(x)
        self._pooled: list[tuple[Tensor, Tensor]] = []
        lanes = len(self._images) * LANES
        real = (np.arange(lanes).reshape(-1, LANES) < len(x)).astype(np.float32)
        multipliers = masks.multipliers(max(x[0, 0].numel() * plain.width, layers[-1].units), x.device).numpy()
        self._keep_all = Dropout(NO_KEYS, multipliers, 0.0, real)
        self._dropouts = [self._keep_all] * len(layers)
        self._gates = np.stack([real * plain.p_s] * sum(plain.groups))
        if key is not None:
            samples = plain.sample_keys(key, lanes)
            self._gates = plain.gates(samples).numpy().reshape(-1, *real.shape)
            below, gain = plain.below_p_h.item(), real / plain.p_h
            keys = samples.numpy().reshape(-1, *real.shape)
            self._dropouts = [Dropout(layer_keys, multipliers, below, gain) for layer_keys in keys]

    def features(self) -> np.ndarray:
        layers, images, samples, number = self._layers, self._images, self._samples, 1
        h = layers[0].forward(images, self._keep_all, samples)
        for group, blocks in enumerate(self._plain.groups):
            if group:
                pooled, winners = functional.max_pool2d(_planes(h), 2, return_indices=True)
                self._pooled.append((_planes(h), winners))
                h, images = _from_planes(pooled), _from_planes(functional.max_pool2d(_planes(images), 2))
            for _ in range(blocks):
                inner = layers[number].forward(h, self._dropouts[number], samples)
                h = layers[number + 1].forward(inner, self._keep_all, samples, (h, images, self._gates[number // 2]))
                number += 2
        return h

    def hidden(self) -> Tensor:
        h = self.features()
        self._feature_shape = h.shape
        h = self._layers[-1].forward(h.reshape(len(h), 1, 1, -1, LANES), self._dropouts[-1], self._samples)
        return _rows(h, self._size)

    def backward(self, grad_hidden: Tensor) -> None:
        stem, *layers, dense = self._layers
        grad = dense.input_gradient(dense.backward(_maps(grad_hidden[:, None, None]))).reshape(self._feature_shape)
        for blocks in reversed(self._plain.groups):
            for _ in range(blocks):
                second, first = layers.pop(), layers.pop()
                grad = first.input_gradient(first.backward(second.input_gradient(second.backward(grad))), grad)
            if self._pooled:
                unpooled, winners = self._pooled.pop()
                unpool = torch.ops.aten.max_pool2d_with_indices_backward
                grad = _from_planes(unpool(_planes(grad), unpooled, 2, 2, 0, 1, False, winners))
        stem.backward(grad)


def _maps(rows: Tensor) -> np.ndarray:
    """[samples, height, width, channels] as maps."""
    padded = functional.pad(rows, (0, 0) * 3 + (0, -len(rows) % LANES)).numpy()
    maps = new_maps(len(padded) // LANES, *rows.shape[1:])
    maps[:] = padded.reshape(-1, LANES, *rows.shape[1:]).transpose(0, 2, 3, 4, 1)
    return maps


def _rows(maps: np.ndarray, samples: int) -> Tensor:
    return torch.from_numpy(maps.transpose(0, 4, 1, 2, 3).reshape(len(maps) * LANES, -1)[:samples])


def _planes(maps: np.ndarray) -> Tensor:
    """A view for torch's pooling: channels-last images in which each lane of a channel is a plane."""
    return torch.from_numpy(maps.reshape(*maps.shape[:3], -1).transpose(0, 3, 1, 2))


def _from_planes(planes: Tensor) -> np.ndarray:
    array = np.ascontiguousarray(planes.numpy().transpose(0, 2, 3, 1))
    return array.reshape(*array.shape[:3], -1, LANES)

"""The reference engine, with each member's hidden layers computed by the kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.models import masks
from paceline.models.engine import State
from paceline.models.engines.blocks import Unit, Walk
from paceline.models.engines.reference import ReferenceEngine
from paceline.models.engines.simd import maps, windows
from paceline.models.engines.simd.compiling import match_torch_threads
from paceline.models.engines.simd.lanes import LANES
from paceline.models.params import Params
from paceline.models.sresnet.simd.activation import DropoutKeys
from paceline.models.sresnet.simd.layer import SimdLayer
from paceline.models.tape import one_operator

NO_KEYS = np.zeros((0, LANES), np.int32)
POOL = windows.Window(2, 2, 2)


class _Pass(NamedTuple):
    """What belongs to one batch's way through the layers."""

    samples: int
    training: bool
    keep_all: DropoutKeys
    dropouts: list[DropoutKeys]  # by layer
    gates: np.ndarray  # by residual block, each [blocks, LANES]


class SimdEngine(ReferenceEngine):
    name = "simd"
    replayable = True

    def load(self, slot: int, params: Params, state: State) -> None:
        super().load(slot, params, state)
        self._modules[slot] = _Network(self._modules[slot], self._schema.input_shape)

    def state(self, slot: int) -> State:
        return {name.removeprefix("plain."): tensor for name, tensor in super().state(slot).items()}

    def _differentiate(self, module: Any, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        return module.differentiate(x, key, lambda outputs: self._model.training_loss(module.plain, outputs, y))


class _Trunk(Walk[np.ndarray]):
    def __init__(self, plain: Any) -> None:
        super().__init__(plain.blocks)
        places = (index for index, block in enumerate(self.blocks) if isinstance(block, Unit))
        self._layers = dict(zip(places, map(SimdLayer, plain.layers), strict=True))
        self._pools: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # before and after

    def forward(self, x: Tensor, run: _Pass) -> np.ndarray:
        self._run, self._images = run, maps.from_images(x.numpy())
        return self.through(self._images)

    def block(self, index: int, h: np.ndarray, skipped: np.ndarray | None) -> np.ndarray:
        run, unit = self._run, self.blocks[index]
        if not isinstance(unit, Unit):
            self._images, pooled = windows.max_pool(self._images, POOL), windows.max_pool(h, POOL)
            if run.training:
                self._pools[index] = h, pooled
            return pooled
        dropout = run.keep_all if unit.dropout is None else run.dropouts[unit.dropout]
        shortcuts = [] if skipped is None else [(skipped, self._images, run.gates[unit.gate])]
        return self._layers[index].forward(h, dropout, run.samples, run.training, *shortcuts)

    def block_backward(self, index: int, grad: np.ndarray, addend: np.ndarray | None) -> np.ndarray:
        if not (layer := self._layers.get(index)):
            unpooled, pooled = self._pools.pop(index)
            return windows.max_pool_backward(unpooled, POOL, pooled, grad)
        grad = layer.backward(grad)
        return layer.input_gradient(grad, maps.NO_MAPS if addend is None else addend) if index else grad


class _Network(nn.Module):
    """Stands in for an `SResNet`, whose tensors it reads and writes in place."""

    def __init__(self, plain: Any, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.plain = plain
        match_torch_threads()
        self._trunk, self._last = _Trunk(plain), SimdLayer(plain.dense)
        largest = max(math.prod(input_shape[1:]) * plain.width, self._last.units)
        self._multipliers = masks.multipliers(largest, torch.device("cpu")).numpy()
        self._p_s, self._gain, self._below_p_h = (kept.item() for kept in (plain.p_s, plain.gain, plain.below_p_h))

    def features(self, x: Tensor) -> Tensor:
        return torch.from_numpy(maps.to_rows(self._trunk.forward(x, self._begin(len(x))), len(x)))

    def forward(self, x: Tensor) -> Tensor:
        run = self._begin(len(x))
        return self.plain.output(self._dense(self._trunk.forward(x, run), run))

    def differentiate(self, x: Tensor, key: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = self._to_hidden(x, key).requires_grad_()
        loss = loss_of(self.plain.output(hidden))
        loss.backward()
        self._back(hidden.grad)
        return loss.detach()

    @one_operator
    def _to_hidden(self, x: Tensor, key: Tensor) -> Tensor:
        run = self._begin(len(x), key)
        h = self._trunk.forward(x, run)
        self._shape = h.shape
        return self._dense(h, run)

    @one_operator
    def _back(self, grad_hidden: Any) -> None:
        grad = self._last.backward(maps.from_images(grad_hidden.numpy()[:, :, None, None]))
        self._trunk.back(self._last.input_gradient(grad).reshape(self._shape))

    def _begin(self, samples: int, key: Tensor | None = None) -> _Pass:
        """With a `key` it is a training pass, with the masks that the plain module would draw."""
        plain, count = self.plain, len(self.plain.layers) + 1
        real = maps.real_lanes(samples)
        keep_all = DropoutKeys(NO_KEYS, self._multipliers, 0.0, real)
        if key is None:
            return _Pass(samples, False, keep_all, [keep_all] * count, np.stack([real * self._p_s] * count))
        layer_keys = masks.derive(key.numpy()[None], np.arange(count, dtype=np.int32))
        keys = masks.sample_keys(layer_keys, real.size).reshape(count, -1, LANES)
        gates = plain.gates(torch.from_numpy(keys)).numpy()[..., 0] * real
        gain = real * self._gain
        dropouts = [DropoutKeys(own, self._multipliers, self._below_p_h, gain) for own in keys]
        return _Pass(samples, True, keep_all, dropouts, gates)

    def _dense(self, h: np.ndarray, run: _Pass) -> Tensor:
        h = self._last.forward(h.reshape(len(h), 1, 1, -1, LANES), run.dropouts[-1], run.samples, run.training)
        return torch.from_numpy(maps.to_rows(h, run.samples))

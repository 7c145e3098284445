"""The plain module. It defines the network: the fused and SIMD engines must agree with it."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.engines import blocks
from paceline.models.sresnet import SResNetParams


class _Maxout(torch.autograd.Function):
    """Equation 3 over the two halves of the channels, times a dropout mask.

    Autograd's own backward of `max` scatters, which costs a CPU more than half as much as the convolutions.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, mask: Tensor | None) -> Tensor:
        first, second = z.chunk(2, 1)
        out = torch.maximum(first, second)
        won = torch.ge(first, second, out=torch.empty_like(out))
        ctx.save_for_backward(won, mask)
        ctx.layout = z.shape, z.stride()
        return out if mask is None else out.mul_(mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        won, mask = ctx.saved_tensors
        grad = grad if mask is None else grad * mask
        grad_z = grad.new_empty_strided(*ctx.layout)
        first, second = grad_z.chunk(2, 1)
        torch.sub(grad, torch.mul(grad, won, out=first), out=second)
        return grad_z, None


def _initialise(weight: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Normal, with a variance of 1 / fan-in."""
    return weight.normal_(0, math.prod(weight.shape[1:]) ** -0.5, generator=generator)


class Layer(nn.Module):
    """A convolution or a dense map, batch norm, then maxout or a rectifier."""

    def __init__(self, linear: nn.Conv2d | nn.Linear, norm: nn.Module, pieces: int) -> None:
        super().__init__()
        self.linear, self.norm, self.pieces = linear, norm, pieces

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        z = self.norm(self.linear(x))
        if self.pieces == 1:
            return z.relu_() if mask is None else z.relu_() * mask
        return _Maxout.apply(z, mask) if self.training else torch.maximum(*z.chunk(2, 1))


class SResNet(nn.Module):
    """`SResNetParams.blocks`, then a dense layer, which is numbered after the others.

    Masks are keyed by the layers' numbers: dropout by its layer's, a block's gate by its second layer's.
    """

    def __init__(self, params: SResNetParams, schema: Schema) -> None:
        super().__init__()
        self.blocks, self.width = params.blocks(schema), params.width
        # As buffers, these can change under a CUDA graph. They follow from the settings, so they are not saved.
        below_p_s, below_p_h = masks.threshold(torch.tensor([params.p_s, params.p_h]))
        self.p_s, self.gain, self.below_p_s, self.below_p_h = (
            nn.Buffer(torch.tensor(float(value)), persistent=False)
            for value in (params.p_s, 1 / params.p_h, below_p_s, below_p_h)
        )
        maps, units, size = params.pieces * params.width, params.pieces * params.dense, params.filter_size
        self.layers = nn.ModuleList(
            Layer(
                nn.Conv2d(unit.channels, maps, size, padding=size // 2, bias=False), nn.BatchNorm2d(maps), unit.pieces
            )
            for unit in blocks.units(self.blocks)
        )
        self.dense = Layer(
            nn.Linear(params.feature_count(schema), units, bias=False), nn.BatchNorm1d(units), params.pieces
        )
        self.output = nn.Linear(params.dense, schema.outputs)
        for weight in self.parameters():
            if weight.dim() > 1:
                _initialise(weight.detach())
        nn.init.zeros_(self.output.bias)
        self.to(memory_format=torch.channels_last)

    def features(self, x: Tensor, samples: Tensor | None = None) -> Tensor:
        """The last maps as rows, in (height, width, channel) order: what the SVM head reads."""
        h, layers, skipped = x, iter(self.layers), {unit.skip: x for unit in blocks.units(self.blocks)}
        x = x[:, torch.arange(self.width, device=x.device) % x.shape[1]].contiguous(memory_format=torch.channels_last)
        gates = None if samples is None else self.gates(samples)[..., None, None]
        for index, block in enumerate(self.blocks):
            if index in skipped:
                skipped[index] = h
            if not isinstance(block, blocks.Unit):
                h, x = functional.max_pool2d(h, 2), functional.max_pool2d(x, 2)
                continue
            mask = None if block.dropout is None else self._dropout(samples, block.dropout, h.shape[1:])
            h = next(layers)(h, mask).contiguous(memory_format=torch.channels_last)
            if block.gate is not None:
                h = (h + skipped.pop(block.skip)).addcmul_(x, self.p_s if gates is None else gates[block.gate])
        return h.permute(0, 2, 3, 1).flatten(1)

    def forward(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        """In training, `key` fixes the masks; without one they come from torch's generator."""
        samples = None
        if self.training:
            key = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device) if key is None else key
            numbers = torch.arange(len(self.layers) + 1, dtype=torch.int32, device=x.device)
            samples = masks.sample_keys(masks.derive(key, numbers), len(x))
        mask = self._dropout(samples, len(self.layers), (self.output.in_features,))
        return self.output(self.dense(self.features(x, samples), mask))

    def gates(self, samples: Tensor) -> Tensor:
        """[blocks, *batch, 1] from the layers' sample keys: 1.0 where an input shortcut is connected."""
        return masks.kept(samples[2::2], 1, self.below_p_s)

    def _dropout(self, samples: Tensor | None, number: int, shape: tuple[int, ...]) -> Tensor | None:
        """The scaled mask [B, *shape] of a layer's output. Its bits are counted with the channel running fastest."""
        if samples is None:
            return None
        mask = masks.kept(samples[number], math.prod(shape), self.below_p_h).mul_(self.gain)
        return mask.view(-1, *shape[1:], shape[0]).movedim(-1, 1)


@lru_cache(maxsize=8)
def _template(shape: Any, schema: Schema) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        return SResNet(SResNetParams.model_construct(**dict(shape)), schema).state_dict()


def initial_state(params: SResNetParams, schema: Schema, seed: int) -> dict[str, Tensor]:
    """A new module's state, without the cost of building one."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: _initialise(torch.empty(tensor.shape), generator) if tensor.dim() > 1 else tensor.clone()
        for name, tensor in _template(params.shape(), schema).items()
    }

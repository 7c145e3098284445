"""The plain module. It defines the network: the batched engine must agree with it."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.engine import State
from paceline.models.mlp import MLPParams, numbers
from paceline.models.training.subsets import Subset

CLIP = 3.0  # scaled inputs approach this smoothly
GAIN = 3.0  # on gates and on each wave's numbers, so that under AdamW they learn this much faster than the layers
DECADES = 2  # that a number's first frequencies span
QUARTILE_CELLS = 2**22  # that the scaling is fitted on


def robust_scaling(subset: Subset) -> State:
    """Each input's median, and its interquartile range. One that is mostly the same has its whole range instead."""
    stride = math.ceil(len(subset.train) / max(QUARTILE_CELLS // subset.data.x[0].numel(), 256))
    x = subset.inputs.apply(subset.data.x[subset.train[::stride]].float()).flatten(1).float().sort(0).values.cpu()
    low, lower, median, upper, high = x[torch.linspace(0, len(x) - 1, 5).round().long()]
    spread = torch.where(upper > lower, upper - lower, high - low)
    return {"centre": median.clone(), "spread": torch.where(spread > 0, spread, 1)}


def clipped(x: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    x = ((x - centre) / spread).clamp(-1e4, 1e4)
    return x * (x.square() / CLIP**2 + 1).rsqrt()


def dropout_masks(key: Tensor, width: int, depth: int, rows: int, keep: Tensor) -> Tensor:
    """[..., width, depth, rows]. Units come first, so that a unit's mask does not depend on how many there are."""
    return masks.keep_mask(key, (width, depth, rows), keep).div_(keep[..., None, None, None])


class MLP(nn.Module):
    """Gates and amplitudes are matrices, so weight decay closes those that do not help."""

    centre: Tensor
    spread: Tensor
    numbers: Tensor

    def __init__(self, params: MLPParams, schema: Schema) -> None:
        super().__init__()
        inputs, (count, waves) = math.prod(schema.input_shape), params.embedding(schema)
        self.keep, self.sharpness = params.p_h, params.sharpness
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))
        self.register_buffer("numbers", torch.tensor(numbers(schema), dtype=torch.int64), persistent=False)
        self.gate = nn.Parameter(torch.full((inputs, 1), 1 / GAIN))
        frequencies = params.frequency * torch.logspace(0, -DECADES, waves) * (1 + 0.2 * torch.randn(count, waves))
        self.frequency = nn.Parameter(frequencies.flatten() / GAIN)
        self.phase = nn.Parameter(torch.rand(count * waves) * math.tau / GAIN)
        self.amplitude = nn.Parameter(0.01 * torch.randn(count, waves))
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(params.sizes(schema)))

    def forward(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        """In training, `key` fixes the masks; without one they come from torch's generator."""
        x = clipped(x.flatten(1), self.centre, self.spread) * (GAIN * self.gate[:, 0])
        turns = x[:, self.numbers, None] * self.frequency.view_as(self.amplitude)
        waves = GAIN * self.amplitude * torch.cos(GAIN * (math.tau * turns + self.phase.view_as(self.amplitude)))
        h, (*hidden, last) = torch.cat([x, waves.flatten(1)], 1), self.layers
        if self.training:
            key = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device) if key is None else key
            kept = dropout_masks(
                key, hidden[0].get_parameter("bias").numel(), len(hidden), len(x), x.new_tensor(self.keep)
            )
        for number, layer in enumerate(hidden):
            h = layer(h)
            h = h * torch.sigmoid(self.sharpness * h)
            h = h * kept[:, number].T if self.training else h
        return last(h)

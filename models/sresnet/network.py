"""The plain module. It defines the network: the fused engine must agree with it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.models import masks
from paceline.models.data.dataset import Schema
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
        ctx.save_for_backward(z, won, mask)
        return out if mask is None else out.mul_(mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        z, won, mask = ctx.saved_tensors
        grad = grad if mask is None else grad * mask
        grad_z = torch.empty_like(z)
        first, second = grad_z.chunk(2, 1)
        torch.sub(grad, torch.mul(grad, won, out=first), out=second)
        return grad_z, None


class Layer(nn.Module):
    """A convolution or a dense map, batch norm, then maxout or a rectifier."""

    def __init__(self, linear: nn.Conv2d | nn.Linear, norm: nn.Module, maxout: bool) -> None:
        super().__init__()
        self.linear, self.norm, self.maxout = linear, norm, maxout

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        z = self.norm(self.linear(x))
        if not self.maxout:
            return z.relu_() if mask is None else z.relu_() * mask
        return _Maxout.apply(z, mask) if self.training else torch.maximum(*z.chunk(2, 1))


class SResNet(nn.Module):
    """Layer 0 is the stem, block b is layers 2b+1 and 2b+2, and the dense layer comes last.

    Masks are keyed by these numbers: dropout by its layer's, a block's gate by its second layer's.
    """

    def __init__(self, params: SResNetParams, schema: Schema) -> None:
        super().__init__()
        self.p_s, self.p_h, self.groups, self.width = params.p_s, params.p_h, params.groups, params.width
        maxout, size = params.activation == "maxout", params.filter_size
        maps, units = params.pieces * params.width, params.pieces * params.dense
        self.layers = nn.ModuleList(
            Layer(nn.Conv2d(inputs, maps, size, padding=size // 2, bias=False), nn.BatchNorm2d(maps), maxout)
            for inputs in [schema.input_shape[0], *[params.width] * (params.depth - 2)]
        )
        self.dense = Layer(nn.Linear(params.feature_count(schema), units, bias=False), nn.BatchNorm1d(units), maxout)
        self.output = nn.Linear(params.dense, schema.outputs)
        for weight in self.parameters():
            if weight.dim() > 1:
                nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        nn.init.zeros_(self.output.bias)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        """The last maps as rows, in (height, width, channel) order: what the SVM head reads."""
        h = self.layers[0](x).contiguous(memory_format=torch.channels_last)
        channels = torch.arange(self.width, device=x.device) % x.shape[1]
        x = x[:, channels].contiguous(memory_format=torch.channels_last)
        number = 1
        for group, blocks in enumerate(self.groups):
            if group:
                h, x = functional.max_pool2d(h, 2), functional.max_pool2d(x, 2)
            for _ in range(blocks):
                out = self.layers[number + 1](self.layers[number](h, self._dropout(keys, number, h))) + h
                if keys is None:
                    h = out.add_(x, alpha=self.p_s)
                else:  # equation 2
                    h = out.addcmul_(x, masks.keep_mask(keys[number + 1], (len(x), 1, 1, 1), x.new_tensor(self.p_s)))
                number += 2
        return h.permute(0, 2, 3, 1).flatten(1)

    def forward(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        """In training, `key` fixes the masks; without one they come from torch's generator."""
        keys = None
        if self.training:
            key = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device) if key is None else key
            keys = masks.derive(key, torch.arange(len(self.layers) + 1, dtype=torch.int32, device=x.device))
        mask = self._dropout(keys, len(self.layers), x.new_empty(len(x), self.output.in_features))
        return self.output(self.dense(self.features(x, keys), mask))

    def _dropout(self, keys: Tensor | None, number: int, like: Tensor) -> Tensor | None:
        """The scaled mask of a layer's output. Its bits are counted with the channel running fastest."""
        if keys is None or self.p_h == 1:
            return None
        mask = masks.keep_mask(keys[number], tuple(like.movedim(1, -1).shape), like.new_tensor(self.p_h))
        return mask.div_(self.p_h).movedim(-1, 1)

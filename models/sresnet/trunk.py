"""The convolutional layers of K members on the Triton kernels, with the backward pass written out."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.engines.stack import Stack
from paceline.models.sresnet import NORM_MOMENTUM, SResNetParams
from paceline.models.sresnet.kernels import activation, convolution, pooling
from paceline.models.sresnet.kernels.activation import Dropout, Norm, Shortcuts


class Saved(NamedTuple):
    """What a layer's backward pass needs."""

    x: Tensor
    z: Tensor
    dropout: Dropout | None


class Trunk:
    """The `Stack` holds the weights as the plain module shapes them. The kernels work on padded copies.

    A padded channel has zero weights, gamma and beta, so it carries zeros both ways.
    """

    def __init__(self, params: SResNetParams, schema: Schema, stack: Stack, live: Tensor, dtype: torch.dtype) -> None:
        self._params, self._stack, self._live, self._dtype = params, stack, live, dtype
        self._padded, (self._colours, height, width) = params.padded_width(schema), schema.input_shape
        layers, slots, size = params.depth - 1, len(live), params.filter_size
        maps, device = params.pieces * self._padded, live.device

        self._filters = torch.zeros(layers, slots, size, size, self._padded, maps, dtype=dtype, device=device)
        self._grad_filters = torch.zeros_like(self._filters, dtype=torch.float32)
        self._affine = torch.zeros(layers, slots, 2, maps, device=device)
        self._grad_affine, self._moments, self._running = (torch.zeros_like(self._affine) for _ in range(3))
        self._weights = self._pair(stack.values, self._filters, self._affine)
        self._grads = self._pair(stack.grads, self._grad_filters, self._grad_affine)
        self.running = self._unpadded(self._running)  # [layers, K, mean or variance, pieces, width]

        areas = [
            (height >> group) * (width >> group)
            for group, blocks in enumerate(params.groups)
            for _ in range(2 * blocks)
        ]
        self._areas = torch.tensor([height * width, *areas], dtype=torch.float32, device=device).view(-1, 1, 1)
        self._p_s, self._keep = torch.zeros(slots, 1, device=device), torch.zeros(slots, 2, device=device)
        self._records: list[Saved] = []
        self._unpooled: list[Tensor] = []

    def _unpadded(self, maps: Tensor) -> Tensor:
        return maps.unflatten(-1, (self._params.pieces, self._padded))[..., : self._params.width]

    def _pair(self, flat: Tensor, filters: Tensor, affine: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Matching views of a buffer of the stack and of its padded copy: the stem, all other filters, the norms."""
        views, layers, pieces = self._stack.views(flat), len(filters), (self._params.pieces, -1)

        def across(first: str, second: str, count: int) -> Tensor:
            """Parameters that lie at equal distances, as one tensor."""
            view, distance = views[first], views[second].storage_offset() - views[first].storage_offset()
            return view.as_strided((count, *view.shape), (distance, *view.stride()))

        stem = views["layers.0.linear.weight"].permute(0, 3, 4, 2, 1)
        rest = across("layers.1.linear.weight", "layers.2.linear.weight", layers - 1).permute(0, 1, 4, 5, 3, 2)
        norms = across("layers.0.norm.weight", "layers.0.norm.bias", 2 * layers).unflatten(0, (-1, 2)).transpose(1, 2)
        return [
            (stem.unflatten(-1, pieces), self._unpadded(filters[0, ..., : self._colours, :])),
            (rest.unflatten(-1, pieces), self._unpadded(filters[1:, ..., : self._params.width, :])),
            (norms.unflatten(-1, pieces), self._unpadded(affine)),
        ]

    def load(self, slot: int, params: SResNetParams) -> None:
        self._p_s[slot] = params.p_s
        self._keep[slot] = torch.tensor([masks.threshold(torch.tensor(params.p_h)).item(), 1 / params.p_h])
        self._running[:, slot] = 0  # a member that diverged leaves NaN in the padding too

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        """Features [K, B, features] of [K, B, C, H, W]. Given the masks' keys [layers, K], it is a training pass."""
        for stacked, padded in self._weights:
            padded.copy_(stacked)
        if keys is None:
            mean, variance = self._running.unbind(2)
            torch.stack([mean, torch.addcmul(variance, mean, mean)], 2, out=self._moments)
            gates = self._p_s.repeat(1, x.shape[1]).expand(sum(self._params.groups), -1, -1)
        else:
            self._moments.zero_()
            gates = masks.keep_mask(keys[2::2], (x.shape[1],), self._p_s[:, 0]).contiguous()

        training, images = keys is not None, x.movedim(2, -1).contiguous()
        h = self._layer(
            0, functional.pad(images.to(self._dtype), (0, self._padded - self._colours)).contiguous(), training
        )
        number = 1
        for group, blocks in enumerate(self._params.groups):
            if group:
                if training:
                    self._unpooled.append(h)
                h = pooling.forward(self._live, h)
                x = functional.max_pool2d(x.flatten(0, 1), 2).unflatten(0, x.shape[:2])
                images = x.movedim(2, -1).contiguous()
            for _ in range(blocks):
                dropout = None if keys is None else Dropout(keys[number], self._keep)
                inner = self._layer(number, h, training, dropout)
                h = self._layer(number + 1, inner, training, shortcuts=Shortcuts(h, images, gates[number // 2]))
                number += 2
        if training:
            self._update_running(x.shape[1])
        return h[..., : self._params.width].float().flatten(2)

    def _layer(
        self, number: int, x: Tensor, training: bool, dropout: Dropout | None = None, shortcuts: Shortcuts | None = None
    ) -> Tensor:
        norm = Norm(self._moments[number], self._affine[number])
        z = convolution.forward(self._live, x, self._filters[number], norm.moments if training else None)
        if training:
            self._records.append(Saved(x, z, dropout))
        return activation.forward(self._live, z, norm, self._params.width, self._params.pieces, dropout, shortcuts)

    def _update_running(self, batch: int) -> None:
        mean, square = self._moments.unbind(2)
        pixels = self._areas * batch
        unbiased = torch.addcmul(square, mean, mean, value=-1).clamp_min_(0).mul_(pixels / (pixels - 1))
        self._running.lerp_(torch.stack([mean, unbiased], 2), NORM_MOMENTUM)

    def backward(self, grad_features: Tensor) -> None:
        """Writes the gradients of the last training pass into the stack."""
        self._grad_filters.zero_()
        self._grad_affine.zero_()
        # Loss scaling without state: each member's largest element enters at 1. float16 then lets it grow
        # 65,000-fold, and keeps full precision for elements 16,000 times smaller.
        unit = grad_features.abs().amax((1, 2)).clamp_min_(1e-30)
        slots, batch, height, width, _ = self._unpooled[-1].shape
        grad = (grad_features / unit[:, None, None]).reshape(slots, batch, height // 2, width // 2, -1)
        grad = functional.pad(grad.to(self._dtype), (0, self._padded - self._params.width)).contiguous()
        number = len(self._filters) - 1
        for blocks in reversed(self._params.groups):
            for _ in range(blocks):
                inner = convolution.input_gradient(self._live, self._layer_backward(grad), self._filters[number], None)
                grad = convolution.input_gradient(
                    self._live, self._layer_backward(inner), self._filters[number - 1], grad
                )
                number -= 2
            if self._unpooled:
                grad = pooling.backward(self._live, self._unpooled.pop(), grad)
        self._layer_backward(grad)
        self._grad_filters *= unit.view(-1, 1, 1, 1, 1)
        self._grad_affine *= unit.view(-1, 1, 1)
        for stacked, padded in self._grads:
            stacked.copy_(padded)

    def _layer_backward(self, grad: Tensor) -> Tensor:
        """Takes the last record: finds its layer's own gradients, and returns that of its convolution's output."""
        x, z, dropout = self._records.pop()
        number = len(self._records)
        norm = Norm(self._moments[number], self._affine[number])
        grad_z = activation.backward(self._live, z, grad, norm, self._params.width, dropout, self._grad_affine[number])
        convolution.add_filter_gradient(self._live, x, grad_z, self._grad_filters[number])
        return grad_z

"""Greedy pre-training: restricted Boltzmann machines, trained by one step of contrastive divergence (CD-1)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from paceline.models.activity import beat
from paceline.models.data.dataset import Schema
from paceline.models.dbn import DBNParams
from paceline.models.engine import State
from paceline.models.training.subsets import Subset

MOMENTUM, WEIGHT_DECAY, BATCH_SIZE = 0.9, 2e-4, 128
EPOCHS, ENOUGH_STEPS = 5, 500
SAMPLE_ROWS = 2048  # enough for the statistics that the first weights are scaled by


class RBM:
    """Binary units, with equation 2's energy. `weight` is [hidden, visible]."""

    def __init__(self, sample: Tensor, hidden: int, spread: float, generator: torch.Generator) -> None:
        """On `sample` [N, visible], the hidden units' inputs start with mean 0 and an sd of about `spread`."""
        variance, mean = torch.var_mean(sample, 0, correction=0)
        self.weight = torch.randn(hidden, len(mean), generator=generator).to(sample.device)
        self.weight *= spread / variance.sum().clamp_min(0.01).sqrt()
        self.hidden_bias = -self.weight @ mean
        self.visible_bias = mean.logit(1e-3) - self.weight.sum(0) / 2
        self._velocities = [torch.zeros_like(value) for value in (self.weight, self.hidden_bias, self.visible_bias)]
        self._generator = torch.Generator(sample.device).manual_seed(generator.initial_seed() + 1000)

    def step(self, v0: Tensor, eta: float) -> None:
        """Equation 5. The hidden states that drive the reconstruction are sampled; all else is a probability."""
        h0 = linear(v0, self.weight, self.hidden_bias).sigmoid_()
        states = torch.rand(h0.shape, generator=self._generator, device=h0.device).lt_(h0)
        v1 = torch.addmm(self.visible_bias, states, self.weight).sigmoid_()
        h1 = linear(v1, self.weight, self.hidden_bias).sigmoid_()
        weight, hidden, visible = self._velocities
        weight.addmm_(torch.cat([h0, -h1]).T, torch.cat([v0, v1]), beta=MOMENTUM, alpha=1 / len(v0))
        weight.sub_(self.weight, alpha=WEIGHT_DECAY)
        hidden.mul_(MOMENTUM).add_((h0 - h1).mean(0))
        visible.mul_(MOMENTUM).add_((v0 - v1).mean(0))
        for value, velocity in zip((self.weight, self.hidden_bias, self.visible_bias), self._velocities, strict=True):
            value.add_(velocity, alpha=eta)


def schedule(params: DBNParams, schema: Schema, rows: int) -> tuple[int, int]:
    """Each RBM's epochs, and the steps in one."""
    steps, epochs = max(1, rows // BATCH_SIZE), params.pretrain_epochs
    if epochs is None:
        # Binary units take a table's continuous columns for noise, and CD-1 would learn to ignore them.
        epochs = max(EPOCHS, math.ceil(ENOUGH_STEPS / steps)) if len(schema.input_shape) == 3 else 0
    return epochs, steps


def pretrain(params: DBNParams, subset: Subset) -> State:
    """The plain module's two hidden layers. Each is trained once for all trials and seeds that agree up to it."""
    rows, device = subset.train, subset.data.device
    epochs, steps = schedule(params, subset.schema, len(rows))
    # Small weights make the best start for CD-1. Without enough of it, they would pass no signal to fine-tune.
    spread = 0.3 if epochs * steps >= ENOUGH_STEPS else 1.0

    def train(layer: int, visible: Callable[[Tensor], Tensor], hidden: int) -> State:
        generator = torch.Generator().manual_seed(layer)

        def shuffled() -> Tensor:
            return rows[torch.randperm(len(rows), generator=generator).to(device)]

        rbm = RBM(visible(shuffled()[:SAMPLE_ROWS]), hidden, spread, generator)
        for epoch in range(epochs):
            for step, batch in enumerate(shuffled().tensor_split(steps)):
                beat()
                done = (epoch + (step + 0.5) / steps) / epochs
                rbm.step(visible(batch), params.pretrain_eta * min(10 * done, 1, 2 - 2 * done))
        return {f"layers.{layer}.weight": rbm.weight.cpu(), f"layers.{layer}.bias": rbm.hidden_bias.cpu()}

    def pixels(batch: Tensor) -> Tensor:
        return subset.inputs.apply(subset.data.x[batch].float()).flatten(1)

    name = f"rbm-{epochs}-{params.pretrain_eta!r}-{params.hidden1}"
    first = subset.shared(name, lambda: train(0, pixels, params.hidden1))

    def train_second() -> State:
        weight, bias = (first[f"layers.0.{part}"].to(device) for part in ("weight", "bias"))
        return train(1, lambda batch: linear(pixels(batch), weight, bias).sigmoid_(), params.hidden2)

    return first | subset.shared(f"{name}-{params.hidden2}", train_second)

"""The engine that trains K S-ResNets with one launch per layer: a trunk of Triton kernels under a batched head."""

import torch
from torch import Tensor
from torch.nn import functional

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.engine import Batch, Engine, Memory, State
from paceline.models.engines.blocks import NORM_MOMENTUM, units
from paceline.models.engines.fused.coverage import EVALUATION_BATCHES
from paceline.models.engines.fused.trunk import STATISTICS, Trunk
from paceline.models.engines.reference import trainable
from paceline.models.engines.stack import Stack
from paceline.models.sresnet import SResNetParams
from paceline.models.sresnet.network import SResNet

HEAD = ("dense.linear.weight", "dense.norm.weight", "dense.norm.bias", "output.weight", "output.bias")


class FusedEngine(Engine):
    """`dtype` is that of the trunk's maps and working filters. Sums, the head and the optimizer are float32."""

    name = "fused"
    capturable = True

    def __init__(
        self,
        params: SResNetParams,
        schema: Schema,
        slots: int,
        device: torch.device,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        self._params, self._regression, self._multilabel = params, schema.regression, schema.multilabel
        self.rounding = max(self.rounding, torch.finfo(dtype).eps)
        self._stack = Stack(trainable(SResNet(params, schema)), params.optimizer, slots, device)
        self._live = torch.zeros(slots, dtype=torch.int32, device=device)
        self._trunk = Trunk(params.blocks(schema), self._stack, self._live, dtype)
        values, grads = self._stack.views(self._stack.values), self._stack.views(self._stack.grads)
        self._head_weights, self._head_grads = [values[name] for name in HEAD], [grads[name] for name in HEAD]
        self._head_running = torch.zeros(2, slots, params.pieces * params.dense, device=device)
        self._p_h, self._p_s = torch.ones(2, slots, device=device)
        self._batches = torch.zeros(slots, dtype=torch.int64, device=device)
        self._numbers = torch.arange(params.depth, dtype=torch.int32, device=device)[:, None]
        self._norms = [*(unit.norm for unit in units(self._trunk.blocks)), "dense.norm"]

    def load(self, slot: int, params: SResNetParams, state: State) -> None:
        self._stack.load(slot, params, state)
        self._trunk.set_dropout(slot, torch.tensor([params.p_h]))
        running = torch.empty(2, self._trunk.running.shape[2])
        for name, values in self._trunk.statistics(running).items():
            values.copy_(state[name])
        self._trunk.running[:, slot] = running
        self._head_running[:, slot] = torch.stack([state["dense.norm." + name] for name in STATISTICS])
        self._batches[slot] = int(state["dense.norm.num_batches_tracked"])
        self._p_h[slot], self._p_s[slot] = params.p_h, params.p_s
        self._live[slot] = 1

    def clear(self, slot: int) -> None:
        self._live[slot] = 0

    def state(self, slot: int) -> State:
        state, batches = self._stack.state(slot), self._batches[slot].cpu()
        statistics = self._trunk.statistics(self._trunk.running[:, slot].cpu())
        statistics |= zip((f"dense.norm.{name}" for name in STATISTICS), self._head_running[:, slot].cpu(), strict=True)
        statistics |= {f"{norm}.num_batches_tracked": batches for norm in self._norms}
        return state | {name: values.clone() for name, values in statistics.items()}

    def memory(self) -> Memory:
        statistics = [(running, NORM_MOMENTUM) for running in (self._trunk.running, self._head_running)]
        return self._stack.memory(statistics, [self._batches])

    def step(self, batch: Batch) -> Tensor:
        keys = masks.derive(batch.key, self._numbers)  # [depth, K]
        gates = masks.keep_mask(keys[2:-1:2], (batch.x.shape[1],), self._p_s).contiguous()
        maps = self._trunk.forward(batch.x, keys, gates).requires_grad_()
        weights = [weight.detach().requires_grad_() for weight in self._head_weights]
        mask = masks.keep_mask(keys[-1], (batch.x.shape[1], self._params.dense), self._p_h) / self._p_h[:, None, None]
        losses = self._losses(self._head(maps.flatten(2), weights, mask), batch.y)
        grad_maps, *grads = torch.autograd.grad(losses.sum(), [maps, *weights])
        for stacked, grad in zip(self._head_grads, grads, strict=True):
            stacked.copy_(grad)
        self._trunk.backward(grad_maps)
        self._stack.update(batch)
        self._batches += 1
        return self._blank_empty(losses.detach())

    def predict(self, x: Tensor) -> Tensor:
        return self._blank_empty(self._head(self.features(x), self._head_weights, None))

    def features(self, x: Tensor) -> Tensor:
        def of(chunk: Tensor) -> Tensor:
            gates = self._p_s[:, None].repeat(1, chunk.shape[1]).expand(self._params.depth // 2, -1, -1)
            return self._trunk.forward(chunk, None, gates).flatten(2)

        return self._blank_empty(torch.cat([*map(of, x.split(EVALUATION_BATCHES * self._params.batch_size, 1))], 1))

    def _head(self, features: Tensor, weights: list[Tensor], mask: Tensor | None) -> Tensor:
        """The dense and output layers. With a dropout mask it is a training pass."""
        dense, gamma, beta, output, bias = weights
        slots, rows, _ = features.shape
        mean, variance = self._head_running.flatten(1)
        z = torch.bmm(features, dense.mT).transpose(0, 1).reshape(rows, -1)  # all members' units side by side
        z = functional.batch_norm(z, mean, variance, gamma.flatten(), beta.flatten(), training=mask is not None)
        z = z.view(rows, slots, -1).transpose(0, 1)
        if self._params.pieces == 2:
            first, second = z.chunk(2, 2)
            h = torch.where((first >= second) | first.isnan(), first, second)  # a tie goes to the first piece
        else:
            h = z.relu()
        return torch.baddbmm(bias[:, None], h if mask is None else h * mask, output.mT)

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._multilabel:
            return functional.binary_cross_entropy_with_logits(outputs, targets.float(), reduction="none").mean((1, 2))
        if self._regression:
            return (outputs - targets).square().mean((1, 2))
        return (
            functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
            .view_as(targets)
            .mean(1)
        )

    def _blank_empty(self, values: Tensor) -> Tensor:
        """The kernels skip empty slots, whose results are whatever the memory held."""
        return values.masked_fill(self._live.view(-1, *[1] * (values.dim() - 1)) == 0, 0)

"""Several ways to train K copies of an unchanged module."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline.models.custom import dropout
from paceline.models.custom.constants import brought_to
from paceline.models.custom.generators import seeded
from paceline.models.data.dataset import Schema
from paceline.models.device import move
from paceline.models.engine import Batch, Engine, Memory, State, Unavailable
from paceline.models.engines import simd
from paceline.models.engines.graphs import fan_out
from paceline.models.engines.reference import ReferenceEngine, running_statistics, snapshot, trainable
from paceline.models.engines.stack import Stack
from paceline.models.params import Params

if TYPE_CHECKING:
    from paceline.models.custom import CustomModel

Tensors = dict[str, Tensor]
Masks = dict[int, Tensor]  # by their number in the pass


class OneByOne(ReferenceEngine):
    """One member after another, each with its own module. It trains anything."""

    name = "members"

    def __init__(self, model: CustomModel, params: Params, schema: Schema, slots: int, device: torch.device) -> None:
        super().__init__(model, params, schema, slots, device)
        self._trace = model.trace(params, schema)

    def _mode(self, key: Tensor) -> dropout.Masked:
        return dropout.Masked(dropout.keyed(key))

    def _differentiate(self, module: nn.Module, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        with seeded(int(key), x.device) if self._trace.obstacle else nullcontext(), brought_to(x.device):
            # A layer that runs again in the backward pass must meet the same mask, which only torch can arrange.
            with nullcontext() if self._trace.recomputes else self._mode(key):
                outputs = module(x)
            loss = self._model.loss(outputs, y)
            loss.backward()
        return loss.detach()

    def predict(self, x: Tensor) -> Tensor:
        def call(module: nn.Module, rows: Tensor) -> Tensor:
            key = rows.new_zeros((), dtype=torch.int32)
            with seeded(0, x.device), brought_to(x.device), self._mode(key):
                return module(rows)

        return self._evaluate(x, call)


class Taped(OneByOne):
    """The same, but replayed from a tape if the module allows it, and so checked as any faster engine is."""

    def __init__(self, model: CustomModel, params: Params, schema: Schema, slots: int, device: torch.device) -> None:
        super().__init__(model, params, schema, slots, device)
        self.replayable, self._draw = self._trace.replayable, dropout.quickest_draw(device)

    def _mode(self, key: Tensor) -> dropout.Masked:
        return dropout.Masked(dropout.keyed(key, self._draw))


class ChannelsLastOneByOne(Taped):
    """Convolutions, batch norm and pooling are all faster on a CPU in this layout."""

    label = "members (channels-last)"

    def _laid_out(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {name: w.to(memory_format=torch.channels_last) if w.dim() == 4 else w for name, w in weights.items()}

    def _mode(self, key: Tensor) -> dropout.Masked:
        return dropout.Masked(dropout.keyed(key, self._draw), channels_last=True)


class Simd(ChannelsLastOneByOne):
    """Convolutions, and the layers between them, run on Numba's kernels."""

    name = label = "simd"

    def __init__(self, model: CustomModel, params: Params, schema: Schema, slots: int, device: torch.device) -> None:
        if obstacle := simd.obstacle():
            raise Unavailable(f"the simd engine is not used: {obstacle}")
        from paceline.models.custom.lanes import InLanes
        from paceline.models.engines.simd.compiling import match_torch_threads

        super().__init__(model, params, schema, slots, device)
        match_torch_threads()
        self._in_lanes, self._uncovered = InLanes, set[str]()

    @property
    def notes(self) -> set[str]:
        names = ", ".join(sorted(self._uncovered))
        return {f"the simd engine leaves these calls to PyTorch, which is slower: {names}"} if names else set()

    def _mode(self, key: Tensor) -> dropout.Masked:
        return self._in_lanes(key, self._uncovered)


class _OneModule(Engine):
    """A single module runs on each member's weights, buffers and dropout masks in turn, or on all at once."""

    def __init__(self, model: CustomModel, params: Params, schema: Schema, slots: int, device: torch.device) -> None:
        self._model, self._schema, self._slots, self._device = model, schema, slots, device
        trace = model.trace(params, schema)
        self.capturable, self.replayable = device.type == "cuda", trace.replayable
        self._module = move(model.build(params, schema), device)
        self._stack = Stack(self._template(), params.optimizer, slots, device)
        self._weights, self._grads = self._stack.views(self._stack.values), self._stack.views(self._stack.grads)
        # A tied weight has several names in the state, and functional_call takes the first.
        first = {id(t): name for name, t in (*self._module.named_buffers(), *self._module.named_parameters())}
        saved = self._module.state_dict(keep_vars=True)
        self._names = {name: first[id(tensor)] for name, tensor in saved.items()}
        self._fixed = {
            first[id(tensor)]: torch.stack([tensor.detach()] * slots)
            for tensor in saved.values()
            if first[id(tensor)] not in self._weights
        }
        # Weights reached behind functional_call's back, say through a list, would be these: let that show.
        for tensor in saved.values():
            if tensor.is_floating_point():
                tensor.data.fill_(torch.nan)
        rates, varying = trace.rates, bool(model.rate_names(params, schema))
        self._rates = torch.zeros(slots, len(rates), device=device)
        self._dropping = [number for number, rate in enumerate(rates) if rate or varying]
        self._shapes: dict[torch.Size, list[tuple[int, int]]] = {}  # of the masks, by the shape of the batch
        self._occupied: set[int] = set()
        self._draw = dropout.quickest_draw(device)

    def load(self, slot: int, params: Params, state: State) -> None:
        self._stack.load(slot, params, state)
        for name, stacked in self._fixed.items():
            stacked[slot] = state[name]
        self._rates[slot] = torch.tensor(self._model.trace(params, self._schema).rates)
        self._occupied.add(slot)

    def clear(self, slot: int) -> None:
        self._occupied.remove(slot)

    def state(self, slot: int) -> State:
        state = self._stack.state(slot)
        own = state | {name: stacked[slot] for name, stacked in self._fixed.items()}
        return state | snapshot({name: own[first] for name, first in self._names.items() if name not in state})

    def memory(self) -> Memory:
        saved = [(self._fixed[name], rate) for name, rate in running_statistics(self._module) if name in self._fixed]
        return self._stack.memory(saved, self._fixed.values())

    def step(self, batch: Batch) -> Tensor:
        if not self._module.training:
            self._module.train()
        losses, rows = torch.zeros_like(batch.eta), self._rows()
        key, rates, shapes = batch.key[rows], self._rates[rows], self._mask_shapes(batch.x[0])
        masks = {number: self._draw(key, number, shapes[number], rates[:, number]) for number in self._dropping}
        self._differentiate(rows, batch, masks, losses)
        self._stack.update(batch, rows)
        return losses

    def _template(self) -> Mapping[str, Tensor]:
        return trainable(self._module)

    def _rows(self) -> slice:
        """The slots that a step computes. A graph cannot skip the empty ones."""
        return slice(0, self._slots) if self.capturable else slice(min(self._occupied), max(self._occupied) + 1)

    @abstractmethod
    def _differentiate(self, rows: slice, batch: Batch, masks: Masks, losses: Tensor) -> None:
        """Fills those rows of the stack's gradients and of `losses`."""

    def _select(self, rows: slice | int) -> tuple[Tensors, Tensors]:
        """The weights, as fresh leaves for autograd, and everything else."""
        weights = {name: stacked[rows].detach().requires_grad_() for name, stacked in self._weights.items()}
        return weights, {name: stacked[rows] for name, stacked in self._fixed.items()}

    def _call(self, tensors: Tensors, x: Tensor, source: dropout.Masks = lambda *_: None) -> Tensor:
        with brought_to(self._device), dropout.Masked(source):
            return functional_call(self._module, tensors, (x,))

    def _loss(self, tensors: Tensors, masks: Masks, x: Tensor, y: Tensor) -> Tensor:
        return self._model.loss(self._call(tensors, x, lambda number, shape, rate: masks.get(number)), y)

    def _store(self, rows: slice | int, loss: Tensor, weights: Tensors) -> None:
        grads = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
        torch._foreach_copy_([self._grads[name][rows] for name in weights], grads)

    def _differentiate_one(self, slot: int, batch: Batch, masks: Masks, losses: Tensor) -> None:
        weights, fixed = self._select(slot)
        own = {number: mask[slot - self._rows().start] for number, mask in masks.items()}
        loss = self._loss(weights | fixed, own, batch.x[slot], batch.y[slot])
        self._store(slot, loss, weights)
        losses[slot] = loss.detach()

    def _mask_shapes(self, x: Tensor) -> list[tuple[int, int]]:
        if x.shape not in self._shapes:
            shapes: list[tuple[int, int]] = []
            copies = {name: stacked[0].clone() for name, stacked in (self._weights | self._fixed).items()}
            self._call(copies, x.clone(), lambda number, shape, rate: shapes.append(shape))
            if len(shapes) != self._rates.shape[1]:
                raise ValueError("its dropout layers depend on the batch size")
            self._shapes[x.shape] = shapes
        return self._shapes[x.shape]


class Stacked(_OneModule):
    """Every operation runs once for all members, under `torch.func.vmap`."""

    name = "stacked"

    def _template(self) -> Mapping[str, Tensor]:
        """Dense layers' weights are kept transposed, which is how a batched product gives their gradients."""
        dense = {id(part.weight) for part in self._module.modules() if isinstance(part, nn.Linear)}
        return {name: w.T.contiguous().T if id(w) in dense else w for name, w in trainable(self._module).items()}

    def _differentiate(self, rows: slice, batch: Batch, masks: Masks, losses: Tensor) -> None:
        if rows.stop == rows.start + 1:
            self._differentiate_one(rows.start, batch, masks, losses)
            return
        weights, fixed = self._select(rows)
        with sdpa_kernel(SDPBackend.MATH):  # the others have no batching rule
            own = vmap(self._loss)(weights | fixed, masks, batch.x[rows], batch.y[rows])
        self._store(rows, own.sum(), weights)
        losses[rows] = own.detach()

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        self._module.eval()
        outputs, rows = x.new_zeros(*x.shape[:2], self._schema.outputs), self._rows()
        weights, fixed = self._select(rows)
        with sdpa_kernel(SDPBackend.MATH):
            outputs[rows] = vmap(self._call)(weights | fixed, x[rows])
        return outputs


class Streams(_OneModule):
    """Each member's kernels go to a stream of their own, so the cohort's CUDA graph has K parallel branches."""

    name = "streams"

    def _differentiate(self, rows: slice, batch: Batch, masks: Masks, losses: Tensor) -> None:
        fan_out(lambda slot: self._differentiate_one(slot, batch, masks, losses), range(rows.start, rows.stop))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        self._module.eval()
        outputs = x.new_zeros(*x.shape[:2], self._schema.outputs)

        def work(slot: int) -> None:
            weights, fixed = self._select(slot)
            outputs[slot] = self._call(weights | fixed, x[slot])

        fan_out(work, sorted(self._occupied))
        return outputs

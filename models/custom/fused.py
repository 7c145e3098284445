"""The engine for a user's network whose convolutions the Triton kernels cover. The rest of it runs stacked."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline.models import masks
from paceline.models.custom.constants import brought_to
from paceline.models.custom.engines import Masks, Stacked, Tensors
from paceline.models.custom.leading import Skipping
from paceline.models.data.dataset import Schema
from paceline.models.engine import Batch, State
from paceline.models.engines.blocks import Pool
from paceline.models.engines.fused.coverage import EVALUATION_BATCHES
from paceline.models.params import Params

if TYPE_CHECKING:
    from paceline.models.custom import CustomModel


class Fused(Stacked):
    """`dtype` is that of the kernels' maps and working filters."""

    name = "fused"

    def __init__(
        self,
        model: CustomModel,
        params: Params,
        schema: Schema,
        slots: int,
        device: torch.device,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        from paceline.models.engines.fused.trunk import Trunk

        super().__init__(model, params, schema, slots, device)
        self.replayable = False  # a tape does not see Triton's launches
        leading = model.leading(params, schema)
        assert leading
        self._leading, self._chunk = leading, EVALUATION_BATCHES * params.batch_size
        self.rounding = max(self.rounding, torch.finfo(dtype).eps)
        self._live = torch.zeros(slots, dtype=torch.int32, device=device)
        self._trunk = Trunk(leading.blocks, self._stack, self._live, dtype)
        self._fixed |= self._trunk.statistics(self._trunk.running)
        drawn = {block.dropout for block in leading.blocks if not isinstance(block, Pool)}
        self._dropping = [number for number in self._dropping if number not in drawn]
        self._numbers = torch.arange(self._rates.shape[1], dtype=torch.int32, device=device)[:, None]

    def load(self, slot: int, params: Params, state: State) -> None:
        super().load(slot, params, state)
        self._trunk.set_dropout(slot, 1 - torch.tensor([*self._model.trace(params, self._schema).rates, 0.0]))
        self._live[slot] = 1

    def clear(self, slot: int) -> None:
        super().clear(slot)
        self._live[slot] = 0

    def _differentiate(self, rows: slice, batch: Batch, drawn: Masks, losses: Tensor) -> None:
        def loss(tensors: Tensors, drawn: Masks, x: Tensor, maps: Tensor, y: Tensor) -> Tensor:
            return self._model.loss(self._rest(tensors, drawn, x, maps), y)

        maps = self._trunk.forward(batch.x, masks.derive(batch.key, self._numbers)).requires_grad_()
        weights, fixed = self._select(rows)
        with sdpa_kernel(SDPBackend.MATH):
            own = vmap(loss)(weights | fixed, drawn, batch.x, _as_images(maps), batch.y)
        grad, *grads = torch.autograd.grad(own.sum(), [maps, *weights.values()], materialize_grads=True)
        torch._foreach_copy_([self._grads[name] for name in weights], grads)
        self._trunk.backward(grad)
        losses.copy_(own.detach())

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        self._module.eval()
        weights, fixed = self._select(self._rows())
        maps = torch.cat([self._trunk.forward(chunk, None) for chunk in x.split(self._chunk, 1)], 1)
        with sdpa_kernel(SDPBackend.MATH):
            return vmap(self._rest)(weights | fixed, {}, x, _as_images(maps))

    def _rest(self, tensors: Tensors, drawn: Masks, x: Tensor, maps: Tensor) -> Tensor:
        with brought_to(self._device), Skipping(lambda number, *_: drawn.get(number), self._leading, x, maps):
            return functional_call(self._module, tensors, (x,))


def _as_images(maps: Tensor) -> Tensor:
    """A copy, which the module may view or change in place."""
    return maps.movedim(-1, 2).clone(memory_format=torch.contiguous_format)

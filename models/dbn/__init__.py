"""The deep belief network of Afzal et al.: two RBMs pre-trained by one-step contrastive divergence (CD-1), an output
layer, and three ways of fine-tuning.
"""

from collections.abc import Hashable
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError
from paceline.models.model import MAX_PARAMETERS, Model
from paceline.models.params import MAX_EPOCHS, Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from paceline.models.engine import Engine, Option, State
    from paceline.models.training.subsets import Subset


class DBNParams(Params):
    """The default sizes and keep probabilities are the paper's."""

    per_member: ClassVar[frozenset[str]] = Params.per_member | {"p_h", "p_input", "pretrain_epochs", "pretrain_eta"}
    applies_when: ClassVar[dict[str, dict[str, Any]]] = Params.applies_when | {
        "p_h": {"fine_tuning": "dropout"},
        "p_input": {"fine_tuning": "dropout"},
    }

    fine_tuning: Literal["backprop", "dropout", "noprop"] = "dropout"
    p_h: float = Field(0.5, gt=0, le=1, description="With dropout, the probability of keeping a hidden unit")
    p_input: float | None = Field(
        None, gt=0, le=1, description="Likewise for an input; if not given, 0.8 for images and 1 for tables"
    )
    hidden1: int = Field(1200, ge=1, le=16_384, description="Units of the first hidden layer")
    hidden2: int = Field(1200, ge=1, le=16_384, description="Units of the second hidden layer")
    pretrain_epochs: int | None = Field(
        None,
        ge=0,
        le=MAX_EPOCHS,
        description="Epochs of CD-1 for each RBM; if not given, 5 for images (more if they are few) and 0 for tables",
    )
    pretrain_eta: float = Field(0.05, gt=0, le=10, description="Learning rate of CD-1")

    def sizes(self, schema: Schema) -> tuple[int, ...]:
        return prod(schema.input_shape), self.hidden1, self.hidden2, schema.outputs

    def keep(self, schema: Schema) -> tuple[float, ...]:
        """The probability of keeping each layer's inputs, if they are dropped at all."""
        p_input = self.p_input or (0.8 if len(schema.input_shape) == 3 else 1)
        return (p_input, self.p_h, self.p_h) if self.fine_tuning == "dropout" else ()


class DBNModel(Model[DBNParams]):
    name = "dbn"
    params = DBNParams
    scaling = "unit"  # an RBM reads its inputs as probabilities

    def build(self, params: DBNParams, schema: Schema) -> nn.Module:
        from paceline.models.dbn.network import DBN

        return DBN(params, schema)

    def check(self, params: DBNParams, schema: Schema) -> None:
        super().check(params, schema)
        if (size := self.size(params, schema)) > MAX_PARAMETERS:
            raise InputError(
                f"params.hidden1: on {prod(schema.input_shape):,} inputs the network has {size:,} parameters, "
                f"over the limit of {MAX_PARAMETERS:,}; use fewer hidden units"
            )

    def effect(self, params: DBNParams, schema: Schema) -> Hashable:
        return repr(params.model_dump(exclude=set() if self.pretraining(params, schema, 1) else {"pretrain_eta"}))

    def size(self, params: DBNParams, schema: Schema) -> int:
        return sum((inputs + 1) * units for inputs, units in pairwise(params.sizes(schema)))

    def slots(self, params: DBNParams, schema: Schema, device: torch.device) -> int:
        # A member's weights, gradients, moments and activations. Lock-step pays on a CPU only while they fit its cache.
        floats = 5 * self.size(params, schema) + 6 * params.batch_size * sum(params.sizes(schema))
        most, room = (32, 2**28) if device.type == "cuda" else (8, 2**22)
        return max(1, min(most, room // floats))

    def engine(self, params: DBNParams, schema: Schema, slots: int, device: torch.device) -> Engine:
        from paceline.models.dbn.batched import BatchedEngine

        return BatchedEngine(params, schema, slots, device)

    def fallbacks(self, params: DBNParams, schema: Schema, device: torch.device) -> list[Option]:
        from paceline.models.dbn.batched import BatchedEngine
        from paceline.models.engine import Option

        def without_graph(slots: int) -> Engine:
            return BatchedEngine(params, schema, slots, device, capturable=False)

        return [Option(without_graph, lambda: self.slots(params, schema, device))] if device.type == "cuda" else []

    def training_loss(self, module: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        from paceline.models.dbn.network import lms_loss

        return lms_loss(outputs, targets) if module.lms else self.loss(outputs, targets)

    def pretraining(self, params: DBNParams, schema: Schema, rows: int) -> float:
        from paceline.models.dbn.rbm import schedule

        return schedule(params, schema, rows)[0]  # an epoch of both RBMs costs about as much as one of fine-tuning

    def initial(self, params: DBNParams, seed: int, subset: Subset) -> State:
        import torch

        from paceline.models.dbn.rbm import pretrain

        outputs, generator = subset.schema.outputs, torch.Generator().manual_seed(seed)
        return pretrain(params, subset) | {
            "layers.2.weight": 0.01 * torch.randn(outputs, params.hidden2, generator=generator),
            "layers.2.bias": torch.zeros(outputs),
        }

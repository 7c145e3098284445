"""A multilayer perceptron for tables, with robust scaling and learned embeddings of numbers.

The scaling and the gates on its inputs follow RealMLP (Holzmüller et al. 2024), and the waves follow the periodic
embeddings of Gorishniy et al. (2022).
"""

from collections.abc import Hashable
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from paceline.models.data import encoding
from paceline.models.data.dataset import Schema
from paceline.models.model import Model, padded_width
from paceline.models.params import MAX_EPOCHS, Optimizer, Params

if TYPE_CHECKING:
    import torch
    from torch import nn

    from paceline.models.engine import Engine, Option, State
    from paceline.models.training.subsets import Subset

MAX_WAVES = 1024  # over all numbers. In a wide table each number gets fewer


class MLPParams(Params):
    per_member: ClassVar[frozenset[str]] = Params.per_member | {"p_h", "sharpness", "frequency"}

    eta: float = Field(0.01, gt=0, description="Peak learning rate")
    lambda2: float = Field(0.3, ge=0, description="Weight decay; with sgd or adam, the weight of the L2 penalty")
    optimizer: Optimizer = "adamw"
    epochs: int = Field(32, ge=1, le=MAX_EPOCHS)
    width: int = Field(128, ge=1, le=16_384, description="Units of each hidden layer")
    depth: int = Field(2, ge=1, le=32, description="Hidden layers")
    p_h: float = Field(0.85, gt=0, le=1, description="Probability of keeping a hidden unit")
    sharpness: float = Field(
        3.0, gt=0, description="β of the activation x·sigmoid(βx): SiLU at 1, and ever more like ReLU"
    )
    waves: int = Field(16, ge=0, le=256, description="Cosines of each number that the first layer sees beside it")
    frequency: float = Field(5.0, gt=0, description="The fastest wave's first frequency, per interquartile range")

    def embedding(self, schema: Schema) -> tuple[int, int]:
        """The numbers among the inputs, and the waves of each."""
        count = len(numbers(schema))
        return count, min(self.waves, MAX_WAVES // max(count, 1))

    def sizes(self, schema: Schema) -> tuple[int, ...]:
        return prod(schema.input_shape) + prod(self.embedding(schema)), *[self.width] * self.depth, schema.outputs


def numbers(schema: Schema) -> list[int]:
    """The inputs that hold a table's numbers and dates, and not its categories or the marks of its blanks."""
    if not schema.encoding:
        return [*range(schema.input_shape[0])] if len(schema.input_shape) == 1 else []
    places, start = [], 0
    for column in schema.encoding:
        places += [start] * (column.kind != "category")
        start += encoding.width([column])
    return places


class MLPModel(Model[MLPParams]):
    name = "mlp"
    params = MLPParams
    pads_on_cpu = True

    def build(self, params: MLPParams, schema: Schema) -> nn.Module:
        from paceline.models.mlp.network import MLP

        return MLP(params, schema)

    def effect(self, params: MLPParams, schema: Schema) -> Hashable:
        count, waves = params.embedding(schema)
        return repr(params.model_dump(exclude={"waves"} if count * waves else {"waves", "frequency"})), count * waves

    def size(self, params: MLPParams, schema: Schema) -> int:
        layers = sum((inputs + 1) * units for inputs, units in pairwise(params.sizes(schema)))
        return prod(schema.input_shape) + 3 * prod(params.embedding(schema)) + layers

    def padded(self, params: MLPParams, schema: Schema) -> MLPParams | None:
        return params.model_copy(update={"width": padded_width(params.width)}) if "width" in self.ranged else None

    def shape(self, params: MLPParams, schema: Schema) -> Hashable:
        return (self.padded(params, schema) or params).shape()

    def slots(self, params: MLPParams, schema: Schema, device: torch.device) -> int:
        # A member's weights, gradients, moments and activations. Lock-step pays on a CPU only while they fit its cache.
        floats = 4 * self.size(params, schema) + 4 * params.batch_size * sum(params.sizes(schema))
        most, room = (64, 2**28) if device.type == "cuda" else (8, 2**21)
        return max(1, min(most, room // floats))

    def engine(self, params: MLPParams, schema: Schema, slots: int, device: torch.device) -> Engine:
        from paceline.models.mlp.batched import BatchedEngine

        return BatchedEngine(params, schema, slots, device)

    def fallbacks(self, params: MLPParams, schema: Schema, device: torch.device) -> list[Option]:
        from paceline.models.engine import Option
        from paceline.models.mlp.batched import BatchedEngine

        def without_graph(slots: int) -> Engine:
            return BatchedEngine(params, schema, slots, device, capturable=False)

        return [Option(without_graph, lambda: self.slots(params, schema, device))] if device.type == "cuda" else []

    def initial(self, params: MLPParams, seed: int, subset: Subset) -> State:
        from paceline.models.mlp.network import robust_scaling

        return super().initial(params, seed, subset) | subset.shared("quartiles", lambda: robust_scaling(subset))

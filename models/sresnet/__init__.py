"""The maxout residual network with stochastic input shortcuts, of Oyedotun et al."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, field_validator

from paceline.models.data.dataset import Schema
from paceline.models.engines.blocks import Block, Pool, Unit
from paceline.models.errors import InputError
from paceline.models.model import Model
from paceline.models.params import Params

if TYPE_CHECKING:
    import torch
    from torch import nn

    from paceline.models.engine import Engine, Option, State
    from paceline.models.engines.fused.coverage import Demand

SVM_C = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


class SResNetParams(Params):
    """The defaults are the paper's for USPS."""

    per_member: ClassVar[frozenset[str]] = Params.per_member | {"p_s", "p_h", "head", "svm_c"}

    p_s: float = Field(0.8, ge=0, le=1, description="Probability of keeping an input shortcut")
    p_h: float = Field(0.7, gt=0, le=1, description="Probability of keeping a hidden unit")
    lambda1: float = Field(1e-5, ge=0, description="Weight of the L1 penalty")
    lambda2: float = Field(1e-3, ge=0, description="Weight of the L2 penalty")
    epochs: int = Field(100, ge=1, le=10_000)
    schedule: Literal["cosine", "paper", "constant"] = "paper"
    depth: int = Field(54, ge=4, le=1000, description="Hidden layers: a stem, two per block, and a dense layer")
    width: int = Field(12, ge=1, le=1024, description="Channels")
    filter_size: int = Field(3, ge=1, le=11)
    dense: int = Field(80, ge=1, le=16_384, description="Units of the dense layer")
    activation: Literal["maxout", "relu"] = "maxout"
    head: Literal["auto", "softmax", "svm", "standardised_svm"] = "auto"
    svm_c: float | None = Field(None, gt=0, description="The SVM's C; chosen on validation data if not given")

    @field_validator("depth")
    @classmethod
    def _even(cls, depth: int) -> int:
        if depth % 2:
            raise ValueError(f"blocks have two layers, so the depth must be even, got {depth}")
        return depth

    @field_validator("filter_size")
    @classmethod
    def _odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"must be odd, got {size}")
        return size

    @property
    def pieces(self) -> int:
        return 2 if self.activation == "maxout" else 1

    @property
    def groups(self) -> tuple[int, ...]:
        """Blocks in each of the three groups, which a 2x2 max-pool separates: 9, 9, 8 at depth 54."""
        blocks = (self.depth - 2) // 2
        return tuple((blocks + 2 - group) // 3 for group in range(3))

    def feature_count(self, schema: Schema) -> int:
        _, height, width = schema.input_shape
        return self.width * (height // 4) * (width // 4)

    def blocks(self, schema: Schema) -> tuple[Block, ...]:
        """The topology, which the plain module and every engine follow. Residual block b is layers 2b+1 and 2b+2."""
        (channels, rows, columns), blocks = schema.input_shape, list[Block]()

        def add(layer: int, group: int, **more: Any) -> None:
            names, area = (f"layers.{layer}.linear", f"layers.{layer}.norm"), (rows >> group) * (columns >> group)
            blocks.append(
                Unit(*names, self.width if layer else channels, self.width, self.filter_size, area, self.pieces, **more)
            )

        add(layer := 0, 0)
        for group, count in enumerate(self.groups):
            blocks += [Pool()] * (group > 0)
            for _ in range(count):
                add(layer + 1, group, dropout=layer + 1)
                add(layer + 2, group, skip=len(blocks) - 1, gate=layer // 2)  # equation 2
                layer += 2
        return tuple(blocks)


class SResNetModel(Model[SResNetParams]):
    name = "sresnet"
    params = SResNetParams

    def build(self, params: SResNetParams, schema: Schema) -> nn.Module:
        from paceline.models.sresnet.network import SResNet

        return SResNet(params, schema)

    def random_state(self, params: SResNetParams, seed: int, schema: Schema) -> State:
        from paceline.models.sresnet.network import initial_state

        return super().random_state(params, seed, schema) if self._altered else initial_state(params, schema, seed)

    def engine(self, params: SResNetParams, schema: Schema, slots: int, device: torch.device) -> Engine:
        from paceline.models.engine import Unavailable

        if obstacle := self._obstacle(params, schema, device):
            raise Unavailable(f"the {'simd' if device.type == 'cpu' else 'fused'} engine is not used: {obstacle}")
        if device.type == "cpu":
            from paceline.models.sresnet.simd.engine import SimdEngine

            return SimdEngine(self, params, schema, slots, device)
        from paceline.models.sresnet.fused import FusedEngine

        return FusedEngine(params, schema, slots, device)

    def slots(self, params: SResNetParams, schema: Schema, device: torch.device) -> int:
        from paceline.models.engines.fused import coverage

        if device.type == "cpu":
            return 1  # the members would take turns, so more would gain nothing
        return self.demand(params, schema).slots(*coverage.capacity(device))

    def fallbacks(self, params: SResNetParams, schema: Schema, device: torch.device) -> list[Option]:
        from paceline.models.engine import Option
        from paceline.models.engines.fused import coverage
        from paceline.models.sresnet.streams import StreamsEngine

        if device.type == "cpu" or self._altered:  # a graph would fix whatever such a module keeps in Python
            return []
        return [
            Option(
                lambda slots: StreamsEngine(self, params, schema, slots, device),
                lambda: self.demand(params, schema).stream_slots(coverage.capacity(device)[1]),
            )
        ]

    def demand(self, params: SResNetParams, schema: Schema) -> Demand:
        from paceline.models.engines.fused.coverage import Demand

        return Demand(params.blocks(schema), params.batch_size, self.size(params, schema), 10 * params.dense)

    @property
    def _altered(self) -> bool:
        """Whether a subclass trains something other than what the kernels compute."""
        return any(
            getattr(type(self), name) is not getattr(SResNetModel, name)
            for name in ("build", "forward", "loss", "training_loss")
        )

    def _obstacle(self, params: SResNetParams, schema: Schema, device: torch.device) -> str | None:
        from paceline.models.device import triton_obstacle
        from paceline.models.engines import simd

        if self._altered:
            return f"{type(self).__name__} has a network or a loss of its own"
        if device.type == "cpu":
            return simd.obstacle()
        return self.demand(params, schema).obstacle() or triton_obstacle(device)

    def check(self, params: SResNetParams, schema: Schema) -> None:
        if len(schema.input_shape) != 3:
            raise InputError("model: sresnet needs images; give flat rows of pixels a data.shape, or use model: mlp")
        if min(schema.input_shape[1:]) < 4:
            raise InputError(f"model: sresnet pools twice, so images must be 4x4 or more, got {schema.input_shape[1:]}")
        if schema.task != "classification" and params.head not in ("auto", "softmax"):
            raise InputError(f"params.head: an SVM head needs one class a row, and this data's task is {schema.task}")
        super().check(params, schema)

    def effect(self, params: SResNetParams, schema: Schema) -> Hashable:
        return repr(params.model_dump(exclude={"head", "svm_c"}))  # heads are fitted only after the search

    def size(self, params: SResNetParams, schema: Schema) -> int:
        convolutions, maps, units = params.depth - 1, params.pieces * params.width, params.pieces * params.dense
        inputs = schema.input_shape[0] + (convolutions - 1) * params.width
        trunk = maps * (inputs * params.filter_size**2 + 2 * convolutions)
        return trunk + units * (params.feature_count(schema) + 2) + (params.dense + 1) * schema.outputs

    def heads(self, params: SResNetParams) -> tuple[str, ...]:
        kinds = ("softmax", "standardised_svm", "svm") if params.head == "auto" else (params.head,)
        costs = (params.svm_c,) if params.svm_c else SVM_C
        return tuple(
            name for kind in kinds for name in ([kind] if kind == "softmax" else [f"{kind}@{c}" for c in costs])
        )

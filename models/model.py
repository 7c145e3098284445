"""What paceline needs to know of a kind of model.

Specs are checked without torch, so a subclass imports it inside the methods that need it.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError, nearest
from paceline.models.metrics import BUILT_IN
from paceline.models.params import Params, balances

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from paceline.models.engine import Engine, Option, State
    from paceline.models.engines.reference import ReferenceEngine
    from paceline.models.training.subsets import Subset


METRICS = ("train_loss", "val_loss", "val_error", "parameters")
AVERAGED = "averaged/"  # begins the name of a metric of an epoch's mean weights
MAX_PARAMETERS = 200_000_000  # of one network


def padded_width(width: int) -> int:
    """One of few: 64, 128, 192, 256, 384, 512, 768 and so on."""
    step = max(64, 1 << (width - 1).bit_length() >> 2)
    return -(-width // step) * step


class Model[P: Params](ABC):
    name: str  # as a spec names it
    params: type[P]
    scaling: Literal["standard", "unit"] = "standard"  # inputs get mean 0 and sd 1, or the range 0 to 1
    metrics: tuple[str, ...] = METRICS  # what an objective or a constraint can name
    fingerprint: str = ""  # a hash of the user's source, if the model has any
    ranged: frozenset[str] = frozenset()  # the parameters that may be padded
    pads_on_cpu = False  # there, the padding's arithmetic usually costs more than lock-step saves

    @abstractmethod
    def build(self, params: P, schema: Schema) -> nn.Module:
        """The plain module: it defines the network, and is what gets exported."""

    def check(self, params: P, schema: Schema) -> None:
        """Raises `InputError` if these settings cannot be trained on such data."""
        if params.augment and len(schema.input_shape) != 3:
            raise InputError("params.augment: only images can be augmented; give flat rows of pixels a data.shape")
        if params.eta_factor != 1 and not params.eta_prefix:
            raise InputError("params.eta_factor: name the part of the network that it applies to, in params.eta_prefix")
        if params.eta_prefix:
            from paceline.models.engines.reference import trainable
            from paceline.models.engines.stack import with_prefix

            if not with_prefix(names := trainable(self.build(params, schema)), params.eta_prefix):
                advice = nearest(params.eta_prefix, dict.fromkeys(name.partition(".")[0] for name in names))
                raise InputError(f"params.eta_prefix: no trainable weight begins with {params.eta_prefix!r}; {advice}")

    def takes_integers(self, params: P, schema: Schema) -> bool:
        """Whether the module takes its inputs for indices. They then reach it as they are, in float32."""
        return False

    def check_meaning(self, params: P, schema: Schema) -> None:
        """Raises `InputError` for what would train, but not as the user means it. A study that has begun is spared."""
        if balances(params) and schema.task != "classification":
            raise InputError(f"params.class_weight: it needs one class a row, and this data's task is {schema.task}")

    def effect(self, params: P, schema: Schema) -> Hashable:
        """Equal for settings that would give a trial the same scores."""
        return repr(params)

    def size(self, params: P, schema: Schema) -> int:
        """The number of parameters."""
        return sum(weight.numel() for weight in self.build(params, schema).parameters())

    def expect_ranges(self, names: Iterable[str], device: torch.device) -> None:
        """Trials will draw these parameters from ranges, so that few would share a cohort unless they are `padded`."""
        self.ranged = frozenset(names if device.type == "cuda" or self.pads_on_cpu else ())

    def padded(self, params: P, schema: Schema) -> P | None:
        """Wider settings that hold this network unchanged (see `padding`), if it is to share a cohort with others."""
        return None

    def shape(self, params: P, schema: Schema) -> Hashable:
        """Trials for which this is equal can share a cohort."""
        return params.shape()

    def slots(self, params: P, schema: Schema, device: torch.device) -> int:
        """The smallest cohort that keeps the device busy and fits its memory."""
        return 8 if device.type == "cuda" else 1

    def engine(self, params: P, schema: Schema, slots: int, device: torch.device) -> Engine:
        """The fastest engine. If it raises, or fails its check against the plain module, the `fallbacks` follow."""
        return self.plain_engine()(self, params, schema, slots, device)

    def fallbacks(self, params: P, schema: Schema, device: torch.device) -> list[Option]:
        """What is slower than `engine`, but faster than the plain module."""
        return []

    def plain_engine(self) -> type[ReferenceEngine]:
        """What trains the plain module itself, in eager PyTorch."""
        from paceline.models.engines.reference import ReferenceEngine

        return ReferenceEngine

    def initial(self, params: P, seed: int, subset: Subset) -> State:
        """The plain module's state before training."""
        return self.random_state(params, seed, subset.schema)

    def random_state(self, params: P, seed: int, schema: Schema) -> State:
        """The state of a newly built module, which has seen no data."""
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return dict(self.build(params, schema).state_dict())

    def pretraining(self, params: P, schema: Schema, rows: int) -> float:
        """About how many epochs' time `initial` takes on that many rows, once for all trials."""
        return 0

    def forward(self, module: nn.Module, x: Tensor, key: Tensor) -> Tensor:
        """A training pass whose randomness derives from `key` alone (see `masks`)."""
        return module(x, key)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of one member's batch. Regression targets arrive standardised."""
        from torch.nn import functional

        if targets.is_floating_point():
            return functional.mse_loss(outputs, targets)
        if targets.dim() > 1:
            return functional.binary_cross_entropy_with_logits(outputs, targets.float())
        return functional.cross_entropy(outputs, targets)

    def training_loss(self, module: nn.Module, outputs: Tensor, targets: Tensor) -> Tensor:
        """What training minimises, where that is not the loss that trials are compared by."""
        return self.loss(outputs, targets)

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Validation metrics besides the loss. Regression outputs and targets are in the user's units."""
        if targets.is_floating_point():
            return {"val_error": (outputs - targets).square().mean().sqrt().item()}
        wrong = (outputs > 0) != targets.bool() if targets.dim() > 1 else outputs.argmax(-1) != targets
        return {"val_error": int(wrong.sum()) / wrong.numel()}

    def scores(self, outputs: Tensor, targets: Tensor, wanted: Iterable[str]) -> dict[str, float]:
        """`score`, and those of the built-in metrics that are wanted and that the model has no version of."""
        own = self.score(outputs, targets)
        return own | {
            name: BUILT_IN[name].compute(outputs, targets) for name in wanted if name in BUILT_IN and name not in own
        }

    def heads(self, params: P) -> tuple[str, ...]:
        """The heads that confirmation chooses among, the preferred first (see `heads`)."""
        return ("softmax",)

    def export(self, folder: Path) -> str:
        """Writes the code that the model needs into `folder`, and returns the name that finds it there."""
        return self.name

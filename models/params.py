"""The settings that every model is trained with."""

from collections.abc import Hashable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_EPOCHS = 10_000

Optimizer = Literal["sgd", "adam", "adamw"]


class Params(BaseModel):
    """One trial's settings. A model adds its own in a subclass."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # These may differ between the members of a cohort. Every other field selects a cohort.
    per_member: ClassVar[frozenset[str]] = frozenset(
        {"eta", "lambda1", "lambda2", "momentum", "epochs", "schedule", "annealed", "augment", "augment_strength"}
        | {"class_weight", "eta_factor"}
    )
    # A field named here is searched only while the other fields have these values.
    applies_when: ClassVar[dict[str, dict[str, Any]]] = {
        "augment_strength": {"augment": True},
        "annealed": {"schedule": "paper"},
    }

    eta: float = Field(0.1, gt=0, description="Peak learning rate")
    eta_prefix: str = Field("", description="Names the part of the network whose learning rate `eta_factor` scales")
    eta_factor: float = Field(1.0, ge=0)
    lambda1: float = Field(0.0, ge=0, description="Weight of the L1 penalty")
    lambda2: float = Field(0.0, ge=0, description="Weight of the L2 penalty; with adamw, its weight decay")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum; with adam or adamw, the first beta")
    optimizer: Optimizer = "sgd"
    epochs: int = Field(20, ge=1, le=MAX_EPOCHS)
    batch_size: int = Field(128, ge=2, le=65_536)
    schedule: Literal["cosine", "paper", "constant"] = "cosine"
    annealed: float = Field(0.2, gt=0, le=1, description="Share of the epochs that the paper's schedule anneals")
    augment: bool | Literal["photo"] = Field(
        False, description="Random affine warps of the training images; or with photo, flips and shifted crops"
    )
    augment_strength: float = Field(1.0, ge=0, le=4)
    class_weight: Annotated[Literal["none", "balanced"], BeforeValidator(lambda value: value or "none")] = Field(
        "none", description="With balanced, an epoch draws equally many rows of each class"
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """A model may have a `class_weight` of its own, which is then an ordinary parameter of that model."""
        if cls.model_fields["class_weight"].annotation != Params.model_fields["class_weight"].annotation:
            cls.per_member -= {"class_weight"}

    def shape(self) -> Hashable:
        return tuple((name, value) for name, value in self if name not in self.per_member)


def balances(params: Params) -> bool:
    """Whether training is to weigh all classes equally."""
    return "class_weight" in params.per_member and params.class_weight == "balanced"

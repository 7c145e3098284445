"""All that is stored of a study besides its trials. Each field of `StudyRecord` is an Optuna user attribute."""

import math
import operator
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from paceline.search.storage.status import Status

FORMAT = 2
MEMBER = "member/"  # begins the name of the attribute that holds one member's result


def finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None


def omitted(description: str) -> Any:
    """A field that JSON leaves out while it is None."""
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class Identity(Value):
    id: str = Field(description="Names the study's folder in the store")
    created: float = Field(description="Unix time")


class DataReading(Value):
    """What a user's files were taken for."""

    label: list[str] = Field(description="A table's label columns")
    columns: list[str] = Field(description="The named columns that the model learns from")
    left_out: dict[str, str] = Field(description="The other columns, each with the reason")
    rows: dict[str, int] = Field(description="By split")


class Origin(Value):
    """What the study began with."""

    data: str = Field("", description="The data's fingerprint")
    code: str = Field("", description="The fingerprint of the model's source")
    task: str | None = None
    reading: DataReading | None = None
    notes: list[str] = []
    folder: str = Field("", description="Where its relative paths start")
    versions: dict[str, str] | None = None

    @property
    def from_first_release(self) -> bool:
        """Release 0.1.0 split rows in another way, and stored no `reading`."""
        return "reading" not in self.model_fields_set


class MemberResult(Value):
    """Of one network of the confirmation or the refit."""

    diverged: bool
    metrics: dict[str, float | None]
    heads: dict[str, float | None] = Field(description="Validation error by head")
    curve: list[dict[str, float | None]] = Field([], description="Of a confirmation that scores the best epoch")
    picks: list[str] = Field([], description="Of the choice of an ensemble: its trials' keys", exclude_if=operator.not_)


class Spread(Value):
    mean: float = Field(examples=[0.0231])
    sd: float | None = Field(description="Null for one seed", examples=[0.0012])
    seeds: int = Field(examples=[5])


class Leader(Spread):
    """A confirmed trial's first objective on validation data."""

    number: int


class RunnerUp(Leader):
    within_noise: bool = Field(description="Whether a t-test at the 5% level cannot tell it from the winner")


class TestFigure(Spread):
    """Of the refitted seeds on the test split."""

    ensemble: float
    interval: list[float] | None = omitted("The ensemble's 95% interval, from resampling the test rows")
    trivial: float | None = omitted("The figure of always predicting the training targets' mean, or class shares")


class TestObjective(TestFigure):
    name: str = Field(examples=["auc"])


class TestError(TestFigure):
    """A fraction, or the RMSE for regression."""

    objective: TestObjective | None = omitted("The first objective, unless the error already tells it")
    diverged: int = Field(0, description="Further seeds, which have no error to report")
    errors: list[float] = Field([], description="Each seed's")
    metrics: dict[str, float | None] = Field({}, description="Of the ensemble")
    classes: list[Any] | None = omitted("The labels, in the order of `confusion`")
    confusion: list[list[int]] | None = omitted("Of the ensemble. Rows are true labels")


class Ensemble(Value):
    """The trials that make up the model, in place of the winner's seeds."""

    trials: list[int] = Field(description="Their numbers. One that is listed again is refitted with another seed")
    value: float = Field(description="The first objective of such an ensemble, on rows that its picks did not see")
    seeds_value: float = Field(description="That of the winner's confirmed seeds together. Both have as many members")


class Selection(Value):
    """What the confirmation found, on validation data."""

    confirmed: Spread = Field(description="The winner's first objective over fresh seeds")
    head: str = Field(description="softmax, svm@C or standardised_svm@C. Empty for a training function")
    heads: dict[str, float | None] = Field(description="Validation error by head, where there was a choice")
    leaders: list[Leader] = Field(description="Every trial that was confirmed, best first")
    runner_up: RunnerUp | None
    epoch: int | None = omitted("The epoch whose weights are the model, unless the study scores the last")
    averaged: bool | None = omitted("Whether those are the epoch's mean weights")
    ensemble: Ensemble | None = omitted("Unless the model is the winner's seeds")


class Verdict(Selection):
    test_error: TestError | None = Field(description="Null for a training function")


class Conclusion(Value):
    winner: int = Field(description="Its trial's number")
    trials: int = Field(description="How many trials the study had then")
    model: str = Field(description="The winner's folder, within the study's. Empty for a training function")
    best: Verdict


class Ticket(Value):
    """The Ray job that the service submitted."""

    id: str
    attempt: int
    queued: float = Field(description="Unix time: its place in the queue")
    stage: Literal["waiting", "submitted", "closed"] = "waiting"


class MirrorState(Value):
    """Where the study is in MLflow."""

    experiment_id: str | None = None
    run_id: str | None = None
    model: str | None = Field(None, description="The registered winner's models:/ address")
    caught_up: bool = False


class StudyRecord(Value):
    format: int = FORMAT
    identity: Identity
    spec: dict[str, Any] = Field(description="The `StudySpec` as it was given")
    origin: Origin | None = None
    warm_start: list[dict[str, Any]] | None = Field(None, description="Settings from the study that the spec names")
    lease: str | None = Field(None, description="The token of the driver that may write")
    stop: str | None = Field(None, description="The token of a driver that is asked to stop")
    status: Status | None = Field(None, description="As last written, even if its driver has died since")
    out_of_time: dict[str, float] = Field({}, description="The `budget.time` that has cut each stage short")
    members: dict[str, MemberResult] = {}
    result: Conclusion | None = None
    test_reads: int = 0
    job: Ticket | None = None
    mlflow: MirrorState | None = None

    @property
    def allows_repeats(self) -> bool:
        """A study of release 0.1.0 may try the same settings twice, and confirm both."""
        return self.format == 1

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> StudyRecord:
        members = {name.removeprefix(MEMBER): value for name, value in attrs.items() if name.startswith(MEMBER)}
        return cls.model_validate({**attrs, "members": members})

"""The bodies of requests and responses, as the OpenAPI schema describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from paceline.search.results.summary import Summary
from paceline.search.spec.study_spec import Budget, Range, Section
from paceline.search.storage.trials import TrialStateName

EXAMPLE_SPEC = {
    "name": "first",
    "model": "sresnet",
    "data": "digits",
    "params": {"eta": {"low": 0.01, "high": 0.5, "log": True}, "p_s": {"low": 0, "high": 1}, "depth": 8, "epochs": 8},
    "budget": {"trials": 16},
}


class Complaint(BaseModel):
    field: str = Field(examples=["params.eta"])
    cause: str = Field(examples=["a log range needs low > 0, got 0"])


class Refusal(BaseModel):
    detail: str = Field(examples=["params.eta: a log range needs low > 0, got 0"])
    problems: list[Complaint]


class Resumption(Section):
    budget: Budget | None = Field(None, description="Limits to raise. Those left out stay as they are")
    params: dict[str, Range] | None = Field(None, max_length=100, description="Ranges to widen")


class ServedSummary(Summary):
    """What `paceline show --json` prints, and a link. Errors are fractions, or RMSE where `task` is regression."""

    mlflow_url: str | None = Field(description="The study's parent run in the MLflow UI")


class TrialRow(BaseModel):
    number: int = Field(examples=[17])
    state: TrialStateName
    value: float | None = Field(description="Of the first objective, at its best epoch", examples=[0.021])
    params: dict[str, Any] = Field(description="The searched ones", examples=[{"eta": 0.08}])
    metrics: dict[str, float | None] = Field(examples=[{"val_loss": 0.021, "val_error": 0.005}])
    epochs: int
    best_epoch: int | None = Field(description="Whose metrics it has. Null if those are the last epoch's by rule")
    seed: int | None
    feasible: bool = Field(description="Whether it meets the constraints")
    origin: str = Field(examples=["sampler"])
    reason: str | None = Field(description="Why it failed, or was skipped")
    started: float | None = Field(description="Unix time")
    ended: float | None


class TrialDetail(TrialRow):
    curve: dict[str, list[float | None]] = Field(description="By metric, from epoch 1, once the trial has ended")
    mlflow_url: str | None = Field(description="Its run in the MLflow UI")


class TrialPage(BaseModel):
    total: int = Field(description="Trials that match, on all pages")
    offset: int
    trials: list[TrialRow]


class Upload(BaseModel):
    id: str = Field(examples=["3f9a1c0b7d2e4f6a8b5c9d0e"])
    path: str = Field(description="What a spec gives as `data.path`", examples=["upload:3f9a1c0b7d2e4f6a8b5c9d0e"])
    name: str = Field(examples=["iris.csv"])
    bytes: int


class InstalledModel(BaseModel):
    name: str = Field(examples=["sresnet"])
    params: dict[str, Any] = Field(description="The JSON schema of each parameter, with its default")
    metrics: list[str] = Field(examples=[["val_loss", "val_error"]])
    error: str | None = Field(None, description="Why it cannot be loaded")


class Links(BaseModel):
    mlflow: str | None = Field(examples=["http://127.0.0.1:5000"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"

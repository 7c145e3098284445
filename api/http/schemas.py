"""The bodies of requests and responses, as the OpenAPI schema describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, JsonValue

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
    """What `paceline show --json` prints, a name and a link. Errors are fractions, or a regression's RMSE."""

    data_name: str | None = Field(description="An upload's file name, or else the data as the spec gives it")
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
    curve: dict[str, list[float | None]] = Field(
        description="By metric, from epoch 1. A running trial's is seconds old"
    )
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


class DraftRequest(Section):
    text: str = Field("", description="A spec as YAML or JSON. If empty, a file gets the default model and ranges")
    name: str | None = Field(None, description="Replaces its name")
    suggest_name: bool = Field(False, description="Gives it a free name, after its upload if it has one")
    data: dict[str, JsonValue] | None = Field(
        None, description="Keys of its `data` to replace. Null removes one", examples=[{"label": "species"}]
    )


class TableColumn(BaseModel):
    name: str = Field(description="Its number, in a table without a header")
    cells: list[str] = Field(description="Of the first rows")
    taken_for: str | None = Field(None, examples=["label", "category, of 3", "left out: it numbers the rows"])


class Draft(BaseModel):
    text: str | None = Field(None, description="The spec after the changes. Null if it could not be parsed")
    problem: str | None = Field(None, description="Why it could not start")
    name: str = ""
    model: str = ""
    data: dict[str, Any] | None = Field(None, description="As given, for your own files")
    data_name: str | None = None
    columns: list[TableColumn] = []
    labels: list[str] = Field([], description="The values that `data.label` can take")
    label: str = Field("", description="The columns that were taken for the label")
    task: str | None = None
    rows: dict[str, int] = Field({}, description="By split")
    notes: list[str] = []
    spec: dict[str, Any] | None = Field(None, description="As it would be stored")
    completed: str | None = Field(None, description="The same as YAML")


class Forecast(BaseModel):
    seconds: float | None = Field(description="Null where the service cannot time it", examples=[45])


class InstalledModel(BaseModel):
    name: str = Field(examples=["sresnet"])
    params: dict[str, Any] = Field(description="The JSON schema of each parameter, with its default")
    metrics: list[str] = Field(examples=[["val_loss", "val_error"]])
    error: str | None = Field(None, description="Why it cannot be loaded")


class Links(BaseModel):
    mlflow: str | None = Field(examples=["http://127.0.0.1:5000"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"

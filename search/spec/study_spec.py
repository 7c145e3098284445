"""A study's spec: the YAML file, the request body and the Python argument. Validating one runs no model code."""

import json
import math
import operator
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    StrictBool,
    StrictInt,
    StrictStr,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from paceline.models.data.source import BuiltIn, Files
from paceline.models.errors import InputError, nearest
from paceline.models.metrics import BUILT_IN as BUILT_IN_METRICS
from paceline.search.spec import foreign

STORED = "stored"  # the context in which a spec from the storage is validated
AUTO = "auto"  # as a model: the one that suits the data, with its default ranges
MAX_TRIALS = 100_000
NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"

Scalar = StrictBool | StrictInt | float | StrictStr | None
Value = Annotated[
    Annotated[Scalar, Tag("<value>")] | Annotated[JsonValue, Tag("<nested>")],
    Discriminator(lambda value: "<nested>" if isinstance(value, list | tuple | Mapping) else "<value>"),
    BeforeValidator(lambda value: list(value) if isinstance(value, tuple) else value),
]


def flat(value: Any) -> Any:
    """Optuna's choices are scalars, so a list or a mapping stands there as its JSON."""
    return json.dumps(value, sort_keys=True) if isinstance(value, list | tuple | Mapping) else value


class SpecError(InputError):
    def __init__(self, *problems: tuple[str, str]) -> None:
        super().__init__("\n".join(f"{field}: {cause}" for field, cause in problems))
        self.problems = problems  # (field, cause)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecError, self.problems


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _unset(value: Any) -> bool:
    return value is None


class Range(Section):
    """Whole numbers if the parameter takes whole numbers. Equal bounds fix the value."""

    low: float
    high: float
    log: bool = False
    step: float | None = Field(None, gt=0)
    whole: bool | None = Field(None, description="Whether it takes whole numbers only", exclude_if=_unset)
    when: dict[str, Value] = Field({}, description="Searched only while these parameters have these values")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g})")
        if self.log and self.low <= 0:
            raise ValueError(f"a log range needs low > 0, got {self.low:g}")
        if self.log and self.step:
            raise ValueError("a range takes log or step, not both")
        if self.whole and not self.has_whole_ends:
            raise ValueError("takes whole numbers, so low, high and step must be whole")
        return self

    @property
    def has_whole_ends(self) -> bool:
        return all(float(number).is_integer() for number in (self.low, self.high, self.step or 1))

    def share(self, value: float) -> float:
        """Where the value lies, from 0 at `low` to 1 at `high`."""
        low, high, at = (math.log(x) if self.log else x for x in (self.low, self.high, value))
        return (at - low) / (high - low) if high > low else 0.5

    def covers(self, other: Range) -> bool:
        """Whether it holds all of the other's values, and draws them in the same way."""
        steps = (other.low - self.low) / self.step if self.step else 0
        alike = (self.log, self.step, self.when) == (other.log, other.step, other.when)
        return alike and self.low <= other.low and other.high <= self.high and abs(steps - round(steps)) < 1e-8


class Choice(Section):
    choices: list[Value] = Field(min_length=1, max_length=1000)
    when: dict[str, Value] = Field({}, description="Searched only while these parameters have these values")


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", value)
    if not match:
        raise ValueError(f"expected seconds, or a duration such as 90s, 10m or 2h, got {value!r}")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


Duration = Annotated[float | None, BeforeValidator(_seconds, json_schema_input_type=float | str | None)]


class Budget(Section):
    """The search ends when any of these is reached."""

    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    time: Duration = Field(None, gt=0, description="For the whole study: seconds, or a duration such as 10m")
    target: float | None = Field(None, description="A value of the first objective that is good enough")
    trial_time: Duration = Field(None, gt=0, description="A trial that has trained for longer is pruned")

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.trials is None and self.time is None and self.target is None:
            raise ValueError("give trials, time or target")
        return self


class Confirm(Section):
    top: int = Field(4, ge=1, le=32)
    seeds: int = Field(5, ge=1, le=32)
    racing: bool = Field(True, description="If false, every leader gets all seeds, and that is outside `budget.time`")
    ensemble: bool = Field(True, description="Whether several trials may be the model, if they beat the winner's seeds")


class Limit(Section):
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min or max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g})")
        return self

    def excess(self, value: float) -> float:
        """Positive when the value breaks the limit."""
        return max(self.min - value if self.min is not None else 0, value - self.max if self.max is not None else 0)


class Resources(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers: int | None = Field(None, ge=1, le=256, description="The most workers to use")
    threads: int | None = Field(None, ge=1, le=256, description="Cores for each worker")
    cohort: int | None = Field(None, ge=1, le=512, description="K, the number of slots on each worker")
    gpus: float | None = Field(
        None, ge=0, le=64, description="For each trial of `train`: a whole number, or a fraction", exclude_if=_unset
    )

    @field_validator("gpus")
    @classmethod
    def _shareable(cls, gpus: float | None, info: ValidationInfo) -> float | None:
        if gpus and not (0.01 <= gpus < 1 or gpus.is_integer()):
            raise ValueError(f"expected a whole number, or a fraction from 0.01 to 1, got {gpus:g}")
        if gpus is not None and info.data.get("device") == ("cpu" if gpus else "gpu"):
            raise ValueError(f"{gpus:g} contradicts `device: {info.data['device']}`")
        return gpus


def _form(value: Any) -> str:
    """Tells the forms of a parameter apart, so that an error speaks only of the one that was meant."""
    if isinstance(value, Mapping):
        return "<choice>" if "choices" in value else "<range>"
    forms: dict[type, str] = {Choice: "<choice>", Range: "<range>", list: "<list>", tuple: "<list>"}
    return forms.get(type(value), "<value>")


Parameter = Annotated[
    Annotated[Scalar, Tag("<value>")]
    | Annotated[list[Value], Field(min_length=1, max_length=1000), Tag("<list>")]
    | Annotated[Range, Tag("<range>")]
    | Annotated[Choice, Tag("<choice>")],
    Discriminator(_form),
    BeforeValidator(foreign.plain),
]
Data = Annotated[
    Annotated[BuiltIn, Tag("<name>")] | Annotated[Files, Tag("<files>")],
    Discriminator(lambda value: "<name>" if isinstance(value, str) else "<files>"),
]
Objectives = Annotated[
    list[str],
    Field(min_length=1, max_length=4),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]),
]
Confirmation = Annotated[
    Confirm | None,
    BeforeValidator(
        lambda value: None if value == "none" else value, json_schema_input_type=Confirm | Literal["none"] | None
    ),
]


class StudySpec(Section):
    name: str = Field(pattern=NAME)
    train: str | None = Field(
        None, min_length=1, max_length=1024, description="A function, in place of model and data", exclude_if=_unset
    )
    model: str = Field(
        "sresnet", min_length=1, max_length=1024, description="If not given, mlp for a table", exclude_if=operator.not_
    )
    data: Data | None = Field(None, validate_default=True, description="Required without `train`", exclude_if=_unset)
    params: dict[str, Parameter] = Field({}, max_length=100, description="A value fixes, a range or a list searches")
    objective: Objectives = ["val_loss"]
    scored_at: Literal["best", "last"] = Field("best", description="The epoch whose metrics are a trial's")
    maximize: list[str] = Field([], max_length=4, description="Your own objectives of which more is better")
    constraints: dict[str, Limit] = Field({}, max_length=16, description="Limits on metrics that a winner must meet")
    sampler: Literal["tpe", "gp", "cmaes", "qmc", "random", "grid", "nsga2"] = "tpe"
    pruner: Literal["auto", "asha", "hyperband", "median", "none"] = "auto"
    grace: int | None = Field(None, ge=1, description="Epochs before a trial can first be pruned")
    folds: int = Field(1, ge=1, le=20, description="Above 1, validate over this many folds")
    baseline: dict[str, Value] = Field({}, description="Settings to beat: the first trial, never pruned")
    enqueue: list[dict[str, Value]] = Field([], max_length=1000, description="Trials to run first, never pruned")
    warm_start: str | None = Field(None, pattern=NAME, description="A study whose best settings are tried first")
    stop: dict[str, float] = Field(
        {}, max_length=16, description="A Tune trial is complete once it reaches any of these", exclude_if=operator.not_
    )
    budget: Budget = Budget(trials=64)
    confirm: Confirmation = Confirm()
    resources: Resources = Resources()
    seed: int = Field(0, ge=0, lt=2**31)

    @field_validator("model", "data", "params", "scored_at", "folds", "stop", "resources")
    @classmethod
    def _suits_its_kind(cls, value: Any, info: ValidationInfo) -> Any:
        if "train" not in info.data:  # it has an error of its own
            return value
        own, objective = bool(info.data["train"]), info.data.get("params") == {}
        match info.field_name:
            case "data" if value is None and not own:
                raise ValueError("is required")
            case "model" | "data" | "folds" if own and value not in (None, 1):
                raise ValueError("has no use beside `train`, whose function has its own")
            case "scored_at" if own and objective and value == "best":
                raise ValueError("an Optuna objective is scored by what it returns")
            case "stop" if value and (objective or not own):
                raise ValueError("is only for a Tune function: `train` with `params`")
            case "resources" if own and value.cohort:
                raise ValueError("cohort has no use beside `train`; to share a GPU, give gpus a fraction")
            case "resources" if not own and value.gpus is not None:
                raise ValueError("gpus is only for `train`; a model's trials share each GPU by themselves")
        return value

    @field_validator("params", mode="before")
    @classmethod
    def _as_config(cls, params: Any, info: ValidationInfo) -> Any:
        return dict(foreign.of_config(params)) if info.data.get("train") and isinstance(params, Mapping) else params

    @model_validator(mode="after")
    def _defaults_of_a_function(self) -> Self:
        if self.train:
            defaults = {"model": "", "scored_at": "last"} | ({} if self.params else {"objective": ["value"]})
            vars(self).update({name: value for name, value in defaults.items() if name not in self.model_fields_set})
        return self

    @model_validator(mode="after")
    def _built_in_directions(self, info: ValidationInfo) -> Self:
        """A stored spec already lists all that it maximises."""
        if info.context != STORED:
            more = [
                name for name in self.objective if name in BUILT_IN_METRICS and BUILT_IN_METRICS[name].more_is_better
            ]
            vars(self)["maximize"] = [*dict.fromkeys([*self.maximize, *more])]
        return self

    @property
    def metrics(self) -> list[str]:
        """Those that it names."""
        return [*dict.fromkeys([*self.objective, *self.constraints])]

    @property
    def refits(self) -> int:
        """How many networks make up its model."""
        return self.confirm.seeds if self.confirm and not self.train else 0

    def takes_ranges(self, model: str) -> bool:
        """Whether, if that is its model, default ranges stand in for the parameters that it does not name."""
        if self.train:
            return False
        if self.model == AUTO or "model" not in self.model_fields_set:
            return self.model == AUTO or model == "mlp"
        return self.model == model == "mlp" and all(_form(value) == "<value>" for value in self.params.values())

    def sign(self, objective: str) -> int:
        """The factor that makes less of an objective better."""
        return -1 if objective in self.maximize else 1

    def values(self, searched: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's settings: the fixed parameters and its searched ones."""
        fixed = {name: value for name, value in self.params.items() if _form(value) == "<value>"}
        return fixed | {name: self._unflattened(name, value) for name, value in searched.items()}

    def _unflattened(self, name: str, value: Any) -> Any:
        domain = self.params.get(name)
        choices = domain.choices if isinstance(domain, Choice) else domain if isinstance(domain, list) else ()
        return next((c for c in choices if flat(c) == value), value) if isinstance(value, str) else value


def parse_spec(content: Any) -> StudySpec:
    try:
        return content if isinstance(content, StudySpec) else StudySpec.model_validate(content)
    except ValidationError as error:
        raise SpecError(*problems(error, StudySpec)) from None


_SECTIONS: dict[str, type[BaseModel]] = {
    "<range>": Range,
    "<choice>": Choice,
    "<files>": Files,
    "budget": Budget,
    "confirm": Confirm,
    "constraints": Limit,
    "resources": Resources,
}


def problems(error: ValidationError, root: type[BaseModel], prefix: str = "") -> list[tuple[str, str]]:
    """Pydantic's findings as (field, cause), one for each field."""
    found: dict[str, str] = {}
    # A misspelt key also leaves the right one missing; the suggestion goes first.
    for item in sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden"):
        place = [str(part) for part in item["loc"]]
        cause = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            section = next((_SECTIONS[part] for part in reversed(place[:-1]) if part in _SECTIONS), root)
            cause = f"unknown key; {nearest(place[-1], section.model_fields)}"
        elif item["type"] == "string_pattern_mismatch":
            cause = "use up to 63 letters, digits, '.', '_' and '-', and begin with a letter or digit"
        elif item["type"] == "missing":
            cause = "is required"
        elif len(place) > 1 and place[-1] in ("bool", "int", "float", "str") and root is StudySpec:
            place, cause = place[:-1], "expected a finite number, a word, true or false"
        elif item["type"] != "value_error":
            cause = f"{cause[0].lower()}{cause[1:]}, got {reprlib.repr(item['input']):.80}"
        field = ".".join(part for part in [prefix, *place] if part and not part.startswith("<"))
        found.setdefault(field or "spec", cause)
    return list(found.items())[:20]

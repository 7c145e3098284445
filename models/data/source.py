"""The `data` entry of a spec."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from paceline.models.errors import InputError

BuiltIn = Literal["digits", "usps", "mnist"]


class Moments(BaseModel):
    """Inputs become (value - mean) / sd. Each is one number, or one for each channel or column."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: float | list[float]
    sd: PositiveFloat | list[PositiveFloat]


class Files(BaseModel):
    """A user's own data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str = Field(min_length=1, max_length=4096)
    label: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        None, description="The column that holds the label or target: its name, first or last. Or several columns"
    )
    sheet: str | None = Field(None, description="The sheet of a workbook to read, where several could be meant")
    classes: list[str] = Field([], description="Labels to take as they are written, such as NA, or both a and A")
    keep: list[str] = Field([], description="Columns to learn from although they look like row numbers")
    ignore: list[str] = Field([], description="Columns not to learn from")
    categorical: list[str] = Field([], description="Columns to take as categories, whatever they hold")
    group: str | None = Field(None, description="A column whose equal values keep rows in one split and fold")
    time: str | None = Field(None, description="A column of dates or numbers, by which the latest rows are held out")
    shape: tuple[PositiveInt, ...] | None = Field(
        None, description="Image shape of flat rows of pixels, or the shape that photos are resized to"
    )
    normalise: Literal["none"] | Moments | None = Field(
        None, description="In place of the mean and sd of the training rows: none, or a mean and sd"
    )
    first_index: Literal[0, 1] | None = Field(None, description="Where LIBSVM feature indices start")
    task: Literal["classification", "multilabel", "regression"] = Field(
        "classification", description="If it is not given, a label of many different numbers makes a regression"
    )
    validation: float = Field(
        0.15, gt=0, lt=0.5, description="Share of rows held out, where the data has no such split"
    )
    test: float = Field(0.15, gt=0, lt=0.5, description="Likewise for the test split")

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.group and self.time:
            raise ValueError("give either group or time: the one holds out whole groups, the other the latest rows")
        return self

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def task_is_open(self) -> bool:
        return "task" not in self.model_fields_set and not self.classes

    def refuse_columns(self) -> None:
        """For data that is not a table."""
        for key in ("sheet", "group", "time", "ignore", "categorical"):
            if getattr(self, key):
                raise InputError(f"data.{key}: this is only for tables")


Source = BuiltIn | Files

"""The `data` entry of a spec."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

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

    def refuse_columns(self) -> None:
        """For data that is not a table."""
        for key in ("group", "time", "ignore", "categorical"):
            if getattr(self, key):
                raise InputError(f"data.{key}: only a table has named columns")


Source = BuiltIn | Files

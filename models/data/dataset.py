"""Data in the one form that the rest of paceline sees."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from paceline.models.data import splits

Label = str | int | float | bool
Normalise = tuple[tuple[float, ...], tuple[float, ...]]  # shifts and scales: one for all, or one a channel or column
AS_IS: Normalise = (0.0,), (1.0,)


@dataclass(frozen=True)
class Column:
    """How one column of a table becomes inputs. See `encoding`."""

    kind: Literal["number", "category", "date"] = "number"
    categories: tuple[str, ...] = ()  # trimmed and in lower case. A blank cell is the category ""
    date_format: str = ""
    blanks: bool = False  # whether it has an input that marks its blank cells


@dataclass(frozen=True)
class Schema:
    """What a model takes and gives."""

    input_shape: tuple[int, ...]  # (channels, height, width) for images, (features,) for tables
    classes: tuple[Label, ...] = ()  # the user's labels, by class index; empty for regression
    targets: int = 0  # values to predict per row; 0 for classification
    columns: tuple[str, ...] = ()  # a table's feature names, where it has any
    # How the training files were laid out, so that files to predict on are read the same way.
    label: str | None = None  # a table's label column: its name, or "first" or "last"
    channels_last: bool = False  # flat rows of pixels run (height, width, channels)
    first_index: int | None = None  # of LIBSVM features
    skipped: tuple[int, ...] = ()  # the places, among the files' features, of columns that only number the rows
    multilabel: bool = False  # a row has any number of the classes
    encoding: tuple[Column, ...] = ()  # one for each column, unless all of them held numbers and no blanks
    normalise: Normalise | None = None  # in the file's units. By default, each member fits it on its training rows
    highest: tuple[int, ...] = ()  # each column's largest value, if all values are whole and could be indices
    eight_bits: bool = False  # it was trained on image files with pixels from 0 to 255

    @property
    def task(self) -> str:
        return "regression" if self.regression else "multilabel" if self.multilabel else "classification"

    @property
    def regression(self) -> bool:
        return self.targets > 0

    @property
    def outputs(self) -> int:
        return self.targets or len(self.classes)


@dataclass(frozen=True)
class Split:
    x: np.ndarray  # [rows, *input_shape], uint8 or float32, in the file's own units; NaN for a blank
    y: np.ndarray  # [rows] int64 class indices, [rows, classes] int64 of 0 and 1, or [rows, targets] float32
    groups: np.ndarray | None = None  # equal for the rows of one `data.group`


@dataclass(frozen=True)
class Reading:
    """What a user's files were taken for, to show to that user."""

    label: tuple[str, ...]  # a table's label columns
    columns: tuple[str, ...]  # the named columns that the model learns from
    left_out: dict[str, str]  # the others, each with the reason
    rows: dict[str, int]  # by split
    notes: tuple[str, ...]
    own_validation: bool = False  # the files came with a validation split


@dataclass(frozen=True)
class Dataset:
    """All that a worker may see: the training rows, then the validation rows. Never the test split."""

    schema: Schema
    x: np.ndarray
    y: np.ndarray
    train_size: int
    groups: np.ndarray | None = None  # equal for rows with equal inputs, if there are any
    reading: Reading | None = None
    times: np.ndarray | None = None  # each row's `data.time`

    def fold(self, folds: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that this fold trains on, and those that it is scored on. All folds have the same two sizes."""
        if self.times is not None:
            return splits.fold_in_time(self.times, folds, number)
        return splits.fold(self.y, folds, number, self.groups)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.x.shape, self.schema.classes, self.train_size)).encode())
        for array in (self.x, self.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

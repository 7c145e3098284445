"""Data in the one form that the rest of paceline sees."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Label = str | int | float | bool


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

    @property
    def regression(self) -> bool:
        return self.targets > 0

    @property
    def outputs(self) -> int:
        return self.targets or len(self.classes)


@dataclass(frozen=True)
class Split:
    x: np.ndarray  # [rows, *input_shape], uint8 or float32, in the file's own units
    y: np.ndarray  # [rows] int64 class indices, or [rows, targets] float32


@dataclass(frozen=True)
class Dataset:
    """All that a worker may see: the training rows, then the validation rows. Never the test split."""

    schema: Schema
    x: np.ndarray
    y: np.ndarray
    train_size: int

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.x.shape, self.schema.classes, self.train_size)).encode())
        for array in (self.x, self.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

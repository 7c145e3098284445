"""The data on the device, and the rows of it that a member trains and is scored on."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.models import checksums
from paceline.models.data.dataset import AS_IS, Dataset, Normalise, Schema
from paceline.models.engine import State


class Shelf(Protocol):
    """Keeps results that several workers, or a resumed study, would otherwise compute again."""

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, content: bytes) -> None: ...


@dataclass(frozen=True)
class Scaling:
    """Maps values to (value - shift) / scale, with one pair per channel or column."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, values: Tensor, rows: Tensor, kind: str, constant: float = math.inf) -> Scaling:
        """From those rows alone. It reads them in chunks, so that the data is never held twice.

        What never varies gets the scale `constant`. By default it is then always 0: nothing was learnt about it.
        """
        axes = [0, *range(2, values.dim())]
        lows, highs = [], []
        origin = values[rows[:1]].double().mean(axes, keepdim=True).nan_to_num()  # keeps the squares well conditioned
        count = total = squares = torch.zeros_like(origin)
        for chunk in rows.split(max(1, 2**21 // values[0].numel())):
            part = values[chunk].double() - origin
            count = count + part.isnan().logical_not().sum(axes, keepdim=True)
            total, squares = total + part.nansum(axes, keepdim=True), squares + part.square().nansum(axes, keepdim=True)
            lows.append(part.nan_to_num(math.inf).amin(axes, keepdim=True))
            highs.append(part.nan_to_num(-math.inf).amax(axes, keepdim=True))
        if kind == "unit":
            shift = torch.cat(lows).amin(0, keepdim=True)
            scale = torch.cat(highs).amax(0, keepdim=True) - shift
        else:
            shift = total / count
            scale = (squares / count - shift.square()).clamp_min(0).sqrt()
        return cls((shift + origin)[0].nan_to_num(0, 0, 0).float(), torch.where(scale > 0, scale, constant)[0].float())

    @classmethod
    def fixed(cls, values: Tensor, normalise: Normalise) -> Scaling:
        shape = (values.shape[1], *[1] * (values.dim() - 2))
        shift, scale = (torch.tensor(own, device=values.device).expand(shape[0]).reshape(shape) for own in normalise)
        return cls(shift, scale)

    def apply(self, values: Tensor, blanks: bool = True) -> Tensor:
        """A blank, which is NaN, becomes 0. Without `blanks`, the values are known to have none."""
        scaled = (values - self.shift).div_(self.scale)
        return scaled.nan_to_num_(0, math.inf, -math.inf) if blanks else scaled

    def invert(self, values: Tensor) -> Tensor:
        return values * self.scale.to(values.device) + self.shift.to(values.device)


@dataclass(frozen=True)
class Rows:
    """Which rows a member trains on: the training split, all but one fold, or everything (the refit)."""

    folds: int = 1
    fold: int = 0
    refit: bool = False


@dataclass(frozen=True)
class Subset:
    data: DeviceData
    rows: Rows
    train: Tensor  # row numbers
    validation: Tensor  # empty in a refit
    inputs: Scaling
    targets: Scaling | None  # for regression

    @property
    def schema(self) -> Schema:
        return self.data.schema

    def shuffle(self, seed: int, epoch: int, balanced: bool = False) -> np.ndarray:
        """An epoch's places among the training rows: each once, or as many in all but equally many of each class."""
        random = np.random.default_rng([seed, epoch])
        order = random.permutation(len(self.train))
        if not balanced:
            return order
        # Systematic sampling: a row is drawn as often as its weight says, rounded up or down.
        order = order[np.argsort(self._classes[order], kind="stable")]
        ends = np.cumsum(1 / np.bincount(self._classes)[self._classes[order]])
        marks = (np.arange(len(order)) + random.random()) * (ends[-1] / len(order))
        return random.permutation(order[np.searchsorted(ends[:-1], marks)])

    @cached_property
    def _classes(self) -> np.ndarray:
        return self.data.y[self.train].cpu().numpy()

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        """`compute()`, done once for these rows however many trials ask for it under this name."""
        return self.data.shared(f"{name}-{self.rows.folds}-{self.rows.fold}-{int(self.rows.refit)}", compute)


class DeviceData:
    def __init__(self, dataset: Dataset, scaling: str, device: torch.device, shelf: Shelf | None = None) -> None:
        self.schema, self.device = dataset.schema, device
        with warnings.catch_warnings(action="ignore"):  # arrays in Ray's object store are read-only, as these stay
            self.x, self.y = torch.as_tensor(dataset.x, device=device), torch.as_tensor(dataset.y, device=device)
        self._dataset, self._scaling, self._shelf = dataset, scaling, shelf
        self._subsets: dict[tuple[Rows, bool], Subset] = {}
        self._shared: dict[str, State] = {}

    def on(self, device: torch.device) -> DeviceData:
        return DeviceData(self._dataset, self._scaling, device, self._shelf)

    def subset(self, rows: Rows, as_is: bool = False) -> Subset:
        """With `as_is`, its inputs are not scaled, whatever the data asks for."""
        if (rows, as_is) not in self._subsets:
            train, validation = (torch.from_numpy(part).to(self.device) for part in self._split(rows))
            fixed = AS_IS if as_is else self.schema.normalise
            inputs = Scaling.fixed(self.x, fixed) if fixed else Scaling.fit(self.x, train, self._scaling)
            targets = Scaling.fit(self.y, train, "standard", constant=1) if self.schema.regression else None
            self._subsets[rows, as_is] = Subset(self, rows, train, validation, inputs, targets)
        return self._subsets[rows, as_is]

    def _split(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        dataset = self._dataset
        if rows.folds > 1:
            return dataset.fold(rows.folds, rows.fold)
        size = len(dataset.y) if rows.refit else dataset.train_size
        return np.arange(size), np.arange(size, len(dataset.y))

    def shared(self, name: str, compute: Callable[[], State]) -> State:
        if name not in self._shared:
            state = checksums.loads(self._shelf.get(name) if self._shelf is not None else None)
            if state is None:
                state = compute()
                if self._shelf is not None:
                    self._shelf.put(name, checksums.dumps(state))
            self._shared = dict([*self._shared.items()][-15:]) | {name: state}
        return self._shared[name]

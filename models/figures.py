"""A figure on the test split: over the seeds, of their ensemble with its interval, and of a trivial model."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.models.activity import beat
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError

RESAMPLES, FEWEST, SECONDS = 400, 40, 2.0  # of the bootstrap, which stops early where the measure is slow
RESAMPLED_ROWS = 20_000  # a larger split is resampled at this size, and the interval is scaled to the whole

type Measure = Callable[[Tensor, Tensor], float]  # of outputs and targets


def constant(known: np.ndarray, schema: Schema) -> Tensor:
    """The outputs that predict the mean of these targets, or how often each class occurs among them."""
    if schema.regression:
        return torch.tensor(known.mean(0, np.float64), dtype=torch.float32)
    if schema.multilabel:
        return torch.tensor(known.mean(0)).logit(1e-9).float()
    return torch.tensor(np.bincount(known, minlength=schema.outputs) / len(known)).clamp_min(1e-9).log().float()


def describe(
    measure: Measure,
    members: Tensor,
    ensemble: Tensor,
    targets: Tensor,
    trivial: Tensor | None,
    groups: np.ndarray | None = None,
) -> dict[str, Any]:
    values, whole = [measure(own, targets) for own in members], measure(ensemble, targets)
    return {
        "mean": statistics.fmean(values),
        "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
        "seeds": len(values),
        "ensemble": whole,
        "interval": _interval(measure, ensemble, targets, whole, groups),
        "trivial": None if trivial is None else _attempt(measure, trivial.expand_as(ensemble), targets),
    }


def _interval(
    measure: Measure, outputs: Tensor, targets: Tensor, whole: float, groups: np.ndarray | None
) -> list[float] | None:
    """The central 95% of the figure over resampled rows, or whole groups of them."""
    unit = np.arange(len(targets)) if groups is None else np.unique(groups, return_inverse=True)[1]
    order, sizes, random = np.argsort(unit), np.bincount(unit), np.random.default_rng(0)
    draws, end = math.ceil(len(sizes) * min(RESAMPLED_ROWS / len(targets), 1)), time.monotonic() + SECONDS
    ends = sizes.cumsum()
    values = []
    for count in range(RESAMPLES):
        if count >= FEWEST and time.monotonic() > end:
            break
        beat()
        drawn = random.integers(len(sizes), size=draws)
        shifts = np.repeat(ends[drawn] - sizes[drawn].cumsum(), sizes[drawn])
        rows = torch.from_numpy(order[np.arange(len(shifts)) + shifts])
        if (value := _attempt(measure, outputs[rows], targets[rows])) is not None:
            values.append(value)
    if len(values) < FEWEST // 2:
        return None
    return (whole + (np.quantile(values, [0.025, 0.975]) - whole) * math.sqrt(draws / len(sizes))).tolist()


def of_a_share(share: float, count: int, resampled: list[float] | None) -> list[float] | None:
    """Rows without one mistake give none however they are resampled. For them, this is the exact binomial interval."""
    reach = 1 - 0.025 ** (1 / count)
    return [0, reach] if share == 0 else [1 - reach, 1] if share == 1 else resampled


def _attempt(measure: Measure, outputs: Tensor, targets: Tensor) -> float | None:
    """A user's metric may refuse rows that lack a class, or outputs that are all alike."""
    try:
        value = measure(outputs, targets)
    except InputError:
        return None
    return value if math.isfinite(value) else None

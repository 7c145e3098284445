"""The values of one searched parameter, given as an Optuna distribution."""

import math
from collections.abc import Iterable
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import Trial


def size(domain: BaseDistribution) -> float:
    if isinstance(domain, CategoricalDistribution):
        return len(domain.choices)
    assert isinstance(domain, IntDistribution | FloatDistribution)
    return 1 if domain.single() else round((domain.high - domain.low) / domain.step) + 1 if domain.step else math.inf


def values(domain: BaseDistribution) -> Iterable[Any]:
    """All of a finite one."""
    if isinstance(domain, CategoricalDistribution):
        return domain.choices
    assert isinstance(domain, IntDistribution | FloatDistribution)
    return (min(domain.low + index * (domain.step or 0), domain.high) for index in range(int(size(domain))))


def value_at(domain: BaseDistribution, share: float) -> Any:
    """The value that a uniform draw of `share`, from 0 to 1, stands for."""
    if isinstance(domain, CategoricalDistribution):
        return domain.choices[min(int(share * len(domain.choices)), len(domain.choices) - 1)]
    assert isinstance(domain, IntDistribution | FloatDistribution)
    low, high = _span(domain)
    value = math.exp(low + share * (high - low)) if domain.log else low + share * (high - low)
    if domain.step:
        value = domain.low + round((value - domain.low) / domain.step) * domain.step
    return min(max(value, domain.low), domain.high)


def share_of(domain: BaseDistribution, value: Any) -> float:
    """The inverse of `value_at`."""
    if isinstance(domain, CategoricalDistribution):
        return (domain.to_internal_repr(value) + 0.5) / len(domain.choices)
    assert isinstance(domain, IntDistribution | FloatDistribution)
    low, high = _span(domain)
    return ((math.log(value) if domain.log else value) - low) / (high - low) if high > low else 0.5


def _span(domain: IntDistribution | FloatDistribution) -> tuple[float, float]:
    """Half a step wider at each end, so that the ends are drawn as often as other values."""
    low, high = domain.low - (domain.step or 0) / 2, domain.high + (domain.step or 0) / 2
    return (math.log(low), math.log(high)) if domain.log else (low, high)


def edges(distribution: BaseDistribution) -> list[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    second = min(distribution.low + (distribution.step or 0), distribution.high)
    return list(dict.fromkeys([distribution.low, second, distribution.high]))


def suggest(trial: Trial, name: str, domain: BaseDistribution) -> Any:
    if isinstance(domain, IntDistribution):
        return trial.suggest_int(name, domain.low, domain.high, step=domain.step, log=domain.log)
    if isinstance(domain, FloatDistribution):
        return trial.suggest_float(name, domain.low, domain.high, step=domain.step, log=domain.log)
    assert isinstance(domain, CategoricalDistribution)
    return trial.suggest_categorical(name, domain.choices)


def contains(domain: BaseDistribution, value: Any) -> bool:
    if isinstance(domain, CategoricalDistribution):
        return value in domain.choices
    assert isinstance(domain, IntDistribution | FloatDistribution)
    if not isinstance(value, int | float) or not domain.low <= value <= domain.high:
        return False
    steps = (value - domain.low) / domain.step if domain.step else 0
    return abs(steps - round(steps)) < 1e-8

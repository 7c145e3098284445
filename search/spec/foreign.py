"""Parameters as Tune and Optuna write them, turned into a spec's own forms. Imports neither library."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

SEPARATOR = "/"  # between the keys of a nested config, as in Tune
_OWN_KEYS = {"low", "high", "choices", "grid_search"}


def plain(domain: Any) -> Any:
    """A range or a choice for a distribution object. Anything else is returned as it is."""
    homes = {kind.__module__ for kind in type(domain).__mro__}
    if "optuna.distributions" in homes:
        if hasattr(domain, "choices"):
            return {"choices": list(domain.choices)}
        whole = any(kind.__name__ == "IntDistribution" for kind in type(domain).__mro__)
        return _range(domain.low, domain.high, domain.log, domain.step, whole)
    if "ray.tune.search.sample" in homes:
        return _from_tune(domain)
    if isinstance(domain, Mapping) and list(domain) == ["grid_search"]:
        return {"choices": list(domain["grid_search"])}
    return domain


def _from_tune(domain: Any) -> dict[str, Any]:
    if hasattr(domain, "categories"):
        return {"choices": [value.item() if hasattr(value, "dtype") else value for value in domain.categories]}
    if not math.isfinite(getattr(domain, "upper", math.inf) - getattr(domain, "lower", 0)):
        raise ValueError("sample_from and randn have no bounds to search within; use uniform, randint or choice")
    sampler = domain.get_sampler()
    step, whole = getattr(sampler, "q", None), type(domain).__name__ == "Integer"
    log = "LogUniform" in type(getattr(sampler, "sampler", sampler)).__name__
    low, high = domain.lower, domain.upper - (whole and step in (None, 1))  # randint leaves out its upper end
    if step:  # Tune draws multiples of it
        low, high = math.ceil(round(low / step, 8)) * step, math.floor(round(high / step, 8)) * step
        low, high = round(low, 12), round(high, 12)
    return _range(low, high, log, step, whole)


def _range(low: float, high: float, log: bool, step: float | None, whole: bool) -> dict[str, Any]:
    return {"low": low, "high": high, "log": log, "step": None if whole and step == 1 else step, "whole": whole}


def of_config(params: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The parameters of a function's config. Nothing declares their types, so a range is taken as it is written."""
    for name, domain in params.items():
        if isinstance(domain, Mapping) and domain and not _OWN_KEYS & domain.keys():
            yield from of_config(domain, f"{prefix}{name}{SEPARATOR}")
        elif isinstance(domain, Mapping) and "low" in domain and domain.get("whole") is None:
            ends = [domain["low"], domain.get("high")]
            whole = all(isinstance(number, int) for number in (*ends, domain.get("step") or 1))
            yield f"{prefix}{name}", {**domain, "whole": whole and (ends != [0, 1] or bool(domain.get("step")))}
        else:
            yield f"{prefix}{name}", domain


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """A trial's config."""
    config: dict[str, Any] = {}
    for name, value in values.items():
        *parents, last = name.split(SEPARATOR)
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return config

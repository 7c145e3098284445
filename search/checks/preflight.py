"""Tries a study's networks on made-up rows before the search starts, and notes what its user should know."""

from collections.abc import Callable
from typing import Any

from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError
from paceline.models.model import MAX_PARAMETERS, Model
from paceline.models.params import Params
from paceline.search.checks.user_process import Died
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import SpecError

HOPELESS = 3  # networks that crash or stall, with none that works, after which no more are tried

type Call = Callable[..., Any]  # runs a function with its arguments, here or in another process


def here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def check(space: Space, schema: Schema, call: Call = here, legacy: bool = False) -> list[str]:
    """Raises `InputError`, or returns notes. One network that crashes among others is left to fail as a trial."""
    deaths: dict[str, Died] = {}
    worked = False
    for params in space.corners:
        own = str({name: value for name, value in params if name not in Params.model_fields})
        if own not in deaths and (worked or len(deaths) < HOPELESS):
            try:
                call(_check, space.model, dict(params), schema, legacy)
                worked = True
            except Died as error:
                deaths[own] = error
    failures = [f"{space.model.name} fails with {own}: {error}" for own, error in deaths.items()]
    if not worked:
        raise InputError(f"model: {failures[0]}")
    if failures:
        return failures
    return [
        f"params.{name} is searched, but seems to change nothing: the ends of its range give a trial the same scores"
        for name in space.distributions
        if _is_idle(space, name, schema, call)
    ]


def _check(model: Model[Any], values: dict[str, Any], schema: Schema, legacy: bool) -> None:
    params = model.params(**values)
    model.check(params, schema)
    if (size := model.size(params, schema)) > MAX_PARAMETERS:
        raise SpecError(("params", f"the network could have {size:,} parameters; the limit is {MAX_PARAMETERS:,}"))
    if not legacy:
        model.check_meaning(params, schema)


def _is_idle(space: Space, name: str, schema: Schema, call: Call) -> bool:
    try:
        return all(len(row) > 1 and call(_same, space.model, row, schema) for row in space.variations(name))
    except InputError:  # a combination that cannot be built, for which this parameter matters
        return False


def _same(model: Model[Any], settings: list[dict[str, Any]], schema: Schema) -> bool:
    first, *others = (model.params(**values) for values in settings)
    return all(model.effect(params, schema) == model.effect(first, schema) for params in others)

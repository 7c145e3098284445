"""Tries a study's networks on made-up rows before the search starts, and notes what its user should know."""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError, Unbuildable
from paceline.models.metrics import BUILT_IN
from paceline.models.model import MAX_PARAMETERS, Model
from paceline.models.params import Params
from paceline.search.checks.user_process import Died
from paceline.search.spec import domains
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import SpecError

HOPELESS = 3  # networks that crash or stall, with none that works, after which no more are tried
DRAWS = 32  # random settings to try, when none at the ends of the ranges can be built

type Call = Callable[..., Any]  # runs a function with its arguments, here or in another process


def here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def check(space: Space, schema: Schema, call: Call = here, legacy: bool = False) -> list[str]:
    """Raises `InputError`, or returns notes.

    A network that cannot be built or that crashes is left to its trials, as long as another one works.
    """
    for name in space.spec.metrics:
        if name not in space.model.metrics and BUILT_IN[name].regression != schema.regression:
            field = "objective" if name in space.spec.objective else "constraints"
            raise SpecError((field, f"{name} does not suit this data, whose task is {schema.task}"))
    deaths: dict[str, Died] = {}
    refusals: dict[str, InputError] = {}
    worked = False
    for index, params in enumerate(itertools.chain(space.corners, _draws(space))):
        if index >= len(space.corners) and (worked or deaths):
            break
        own = str({name: value for name, value in params if name not in Params.model_fields})
        if own not in deaths and own not in refusals and (worked or len(deaths) < HOPELESS):
            try:
                if refusal := call(_check, space.model, dict(params), schema, legacy):
                    refusals[own] = refusal
                worked |= not refusal
            except Died as error:
                deaths[own] = error
    failures = [f"{space.model.name} fails with {own}: {error}" for own, error in deaths.items()]
    if not worked:
        raise InputError(f"model: {failures[0]}") if failures else next(iter(refusals.values()))
    if failures:
        return failures
    return [
        f"params.{name} is searched, but seems to change nothing: the ends of its range give a trial the same scores"
        for name in space.distributions
        if _is_idle(space, name, schema, call)
    ]


def _draws(space: Space) -> Iterator[Params]:
    share = random.Random(0).random
    for _ in range(DRAWS):
        with suppress(InputError):
            yield space.params(space.point(lambda name: domains.value_at(space.distributions[name], share())))


def _check(model: Model[Any], values: dict[str, Any], schema: Schema, legacy: bool) -> InputError | None:
    """Returns why the network cannot be built, and raises for any other fault."""
    params = model.params(**values)
    try:
        size = model.size(params, schema)
    except Unbuildable as error:
        return error
    except ValueError:  # such as for data that does not suit the model, which its check puts better
        model.check(params, schema)
        raise
    model.check(params, schema)
    if size > MAX_PARAMETERS:
        raise SpecError(("params", f"the network could have {size:,} parameters; the limit is {MAX_PARAMETERS:,}"))
    if not legacy:
        model.check_meaning(params, schema)
    return None


def _is_idle(space: Space, name: str, schema: Schema, call: Call) -> bool:
    try:
        return all(len(row) > 1 and call(_same, space.model, row, schema) for row in space.variations(name))
    except InputError:  # a combination that cannot be built, for which this parameter matters
        return False


def _same(model: Model[Any], settings: list[dict[str, Any]], schema: Schema) -> bool:
    first, *others = (model.params(**values) for values in settings)
    return all(model.effect(params, schema) == model.effect(first, schema) for params in others)

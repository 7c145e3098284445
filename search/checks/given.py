"""Objects that a program gives `run` in place of names. The stored spec only says that there were such."""

import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from paceline.models import registry
from paceline.models.data.source import BuiltIn
from paceline.models.errors import InputError, one_line
from paceline.models.model import Model
from paceline.search.checks.essence import fingerprint
from paceline.search.checks.reading import MEMORY
from paceline.search.spec.study_spec import StudySpec, parse_spec
from paceline.search.worker.own.function import Function

MAX_PICKLED = 2**31  # bytes of a function with all that it refers to


@dataclass(frozen=True)
class Given:
    model: Model[Any] | None = None
    data: Any = None
    function: Function | None = None


NOTHING = Given()


def with_objects(spec: Any, folder: Path, model: Any, data: Any, train: Any) -> tuple[StudySpec, Given]:
    """Each may be None, a name as a spec has it, or an object. A name in `__main__` stands for that object."""
    content = spec.model_dump(exclude_unset=True) if isinstance(spec, StudySpec) else spec
    if not isinstance(content, Mapping):
        return parse_spec(spec), NOTHING
    model, train = _named(model, content.get("model")), _named(train, content.get("train"))
    network = None if model is None or isinstance(model, str) else registry.of_object(model)
    function = None if train is None or isinstance(train, str) else _function(train, folder)
    changes = {"model": network.name if network else model, "train": function.name if function else train}
    settings = content.get("data") if isinstance(content.get("data"), Mapping) else {}
    if isinstance(data, str) and data in get_args(BuiltIn):
        changes["data"] = data
    elif data is not None:
        changes["data"] = {**(settings or {}), "path": str(data) if isinstance(data, str | Path) else MEMORY}
    changes = {key: value for key, value in changes.items() if value is not None and value != content.get(key)}
    return parse_spec({**content, **changes} if changes else spec), Given(network, data, function)


def _named(argument: Any, in_spec: Any) -> Any:
    """The argument, or else whatever object the spec holds or names."""
    value = in_spec if argument is None and (callable(in_spec) or isinstance(in_spec, str)) else argument
    if isinstance(value, str) and value.startswith("__main__:"):
        return getattr(sys.modules["__main__"], value.removeprefix("__main__:"), value)
    return value


def _function(train: Any, folder: Path) -> Function:
    from paceline.search.worker.own.trainable import dumps

    if not callable(train):
        raise InputError(f"train: expected a function or a Trainable class, got a {type(train).__name__}")
    own = getattr(train.func if isinstance(train, functools.partial) else train, "__name__", type(train).__name__)
    try:
        pickled = dumps(train)
    except Exception as error:
        cause = f"it refers to something that cannot be sent to another process ({one_line(error)})"
        raise InputError(f"train: {own}: {cause}. Make that inside the function") from None
    if len(pickled) > MAX_PICKLED:
        raise InputError(f"train: {own} refers to over {MAX_PICKLED // 2**30} GiB of data; read that from a file")
    name, path = f"{MEMORY}:{own if own.isidentifier() else 'objective'}", tuple(map(os.path.abspath, sys.path))
    return Function(name, folder.absolute(), fingerprint(train), pickled=pickled, path=path)

"""Finds a model by the name that a spec gives it."""

import inspect
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from paceline.models.custom import CustomModel
from paceline.models.custom.blame import blame
from paceline.models.custom.code import Code
from paceline.models.errors import InputError, nearest
from paceline.models.model import Model

BUILT_IN = {
    "sresnet": "paceline.models.sresnet:SResNetModel",
    "dbn": "paceline.models.dbn:DBNModel",
    "mlp": "paceline.models.mlp:MLPModel",
}
GROUP = "paceline.models"


def installed() -> list[str]:
    """The built-in models and those behind a `paceline.models` entry point: all that the service may run."""
    return [*BUILT_IN, *sorted(entry_points(group=GROUP).names - BUILT_IN.keys())]


def find(name: str, folder: Path | None = None) -> Model[Any]:
    """An installed model, `nets.py:build` or `package.module:build`.

    A relative file is looked up in `folder`, by default the working directory. Finding a user's model runs its file.
    """
    if name in BUILT_IN:
        return resolve_name(BUILT_IN[name])()
    with blame(f"cannot load {name}"):
        code, attribute = _source(name, (folder or Path()).absolute())
        found = code.find(attribute)
        if not (inspect.isclass(found) and issubclass(found, Model)):
            return CustomModel(name, code, attribute)
        if code.root:
            raise InputError(f"model: {name} is a Model subclass, so it must be installed, with a {GROUP} entry point")
        model = found()
        model.name, model.fingerprint = name, code.fingerprint
        return model


def _source(name: str, folder: Path) -> tuple[Code, str]:
    where, _, attribute = name.rpartition(":")
    if where.endswith(".py"):
        file = folder / Path(where).expanduser()
        if not file.is_file():
            raise InputError(f"model: there is no file {file}")
        return Code.of_file(file, folder), attribute
    if where:
        return Code.of_module(where, folder), attribute
    for entry in entry_points(group=GROUP, name=name):
        return Code.of_module(entry.module, None), entry.attr or "build"
    if name.endswith(".py"):
        raise InputError(f"model: name the function too, as in {name}:build")
    raise InputError(f"model: unknown model {name!r}; {nearest(name, installed())}")

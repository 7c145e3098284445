"""Finds a model by the name that a spec gives it."""

import inspect
import sys
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from paceline.models import objects
from paceline.models.custom import CustomModel, signature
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
DEFINED = "defined_in_python"  # the module that a class or function from memory is written to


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


def of_object(build: Any) -> CustomModel:
    """A user's class or function. One from a cell or a running script travels as the source of what it refers to."""
    if not callable(build) or hasattr(type(build), "state_dict"):
        raise InputError(f"model: expected a class or a function that builds the network, got a {type(build).__name__}")
    own = getattr(build, "__name__", "")
    attribute, home = own if own.isidentifier() else "build", sys.modules.get(getattr(build, "__module__", ""))
    if objects.is_importable(build) and home and "site-packages" in Path(getattr(home, "__file__", "") or "").parts:
        return CustomModel(f"{home.__name__}:{own}", Code.of_module(home.__name__, None), own)
    if objects.is_importable(build) and home and (file := Path(getattr(home, "__file__", None) or "")).suffix == ".py":
        root = file.parents[home.__name__.count(".") + (file.stem == "__init__")]
        return CustomModel(f"{home.__name__}:{own}", Code.of_module(home.__name__, root), own)
    name, values = f"{DEFINED}.py:{attribute}", {attribute: build}
    if home:
        beside = {"loss": signature.read_loss(home), "metrics": signature.read_metrics(name, home)}
        values |= {key: value for key, value in beside.items() if value}

    def model(pickled: bool) -> CustomModel:
        with blame(f"cannot save {attribute} with all that it refers to"):
            source = objects.as_source(values, pickled).encode()
        return CustomModel(name, Code.of_source(DEFINED, source, Path.cwd()), attribute)

    try:
        return model(pickled=False)
    except InputError:  # such as where two definitions need each other
        return model(pickled=True)


def _source(name: str, folder: Path) -> tuple[Code, str]:
    where, _, attribute = name.rpartition(":")
    if where.endswith(".py"):
        file = folder / Path(where).expanduser()
        if not file.is_file():
            raise InputError(f"model: there is no file {file}")
        return Code.of_file(file, folder), attribute
    if where == "__main__":
        raise InputError(f"model: other processes have no {name}; pass the object, as in run(spec, model={attribute})")
    if where:
        return Code.of_module(where, folder), attribute
    for entry in entry_points(group=GROUP, name=name):
        return Code.of_module(entry.module, None), entry.attr or "build"
    if name.endswith(".py"):
        raise InputError(f"model: name the function too, as in {name}:build")
    raise InputError(f"model: unknown model {name!r}; {nearest(name, installed())}")

"""Finds a model by the name that a spec gives it."""

from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from paceline.models.errors import InputError, nearest
from paceline.models.model import Model

BUILT_IN = {"sresnet": "paceline.models.sresnet:SResNetModel", "dbn": "paceline.models.dbn:DBNModel"}


def installed() -> list[str]:
    """The built-in models and those behind a `paceline.models` entry point: all that the service may run."""
    return [*BUILT_IN, *sorted(entry_points(group="paceline.models").names - BUILT_IN.keys())]


def find(name: str, folder: Path | None = None) -> Model[Any]:
    """A relative file is looked up in `folder`, by default the working directory."""
    if name in BUILT_IN:
        return resolve_name(BUILT_IN[name])()
    raise InputError(f"model: unknown model {name!r}; {nearest(name, installed())}")

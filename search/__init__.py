"""Studies: `run` one, `load` a stored one, or use the Trainables in a `tune.Tuner` of your own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.models.errors import InputError
    from paceline.models.export.folders import load_model
    from paceline.search.driver.running import run
    from paceline.search.results.result import Result, load
    from paceline.search.spec.study_spec import StudySpec
    from paceline.search.worker.trainables import DBNTrainable, SResNetTrainable

__all__ = ["DBNTrainable", "InputError", "Result", "SResNetTrainable", "StudySpec", "load", "load_model", "run"]

# Imported on first use, so that reading a study loads neither torch nor Ray.
_HOMES = {
    "DBNTrainable": "search.worker.trainables",
    "InputError": "models.errors",
    "Result": "search.results.result",
    "SResNetTrainable": "search.worker.trainables",
    "StudySpec": "search.spec.study_spec",
    "load": "search.results.result",
    "load_model": "models.export.folders",
    "run": "search.driver.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"paceline.{_HOMES[name]}"), name)

"""A user's training function as a value, which runs on any node."""

import inspect
import multiprocessing
import os
import pickle
import re
import sys
import traceback
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from paceline.models.errors import InputError


@dataclass(frozen=True)
class Function:
    name: str  # as the spec gives it
    folder: Path  # where its relative paths start
    fingerprint: str = ""
    # Either it is named,
    module: str = ""
    attribute: str = ""
    files: tuple[tuple[str, bytes], ...] = ()  # as in `Code`
    root: Path | None = None  # where the files were read; None if they are installed
    arguments: tuple[str, ...] = ()  # of its script
    # or it was an object in a program with this `sys.path`.
    pickled: bytes = b""
    path: tuple[str, ...] = ()
    stop: dict[str, float] = field(default_factory=dict)  # when a Tune trial is complete

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern.encode(), text) for text in (self.pickled, *dict(self.files).values()))

    def load(self) -> Any:
        """Takes over this process: its working directory, its arguments and its imports."""
        if self.folder.is_dir():
            os.chdir(self.folder)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        multiprocessing.set_start_method("fork", force=True)  # a fresh process would not find what is loaded here
        set_method = multiprocessing.set_start_method
        multiprocessing.set_start_method = lambda method, force=True: set_method(method, True)
        try:
            if self.mentions(r"torch|lightning"):  # even if only the function imports it, so that it can be seeded
                import_module("torch")
            if self.pickled:
                return pickle.loads(self.pickled)
            from paceline.search.worker.own.script import find

            return find(self)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            advice = f". Give the script's arguments after the function, as in `train: {self.name} --epochs 3`"
            parses = isinstance(error, SystemExit) and self.mentions("argparse|click|argv")
            raise InputError(f"train: cannot load {self.name}: {self.describe(error)}{advice * parses}") from None

    def describe(self, error: BaseException) -> str:
        """The error, and the last line of the user's own code that it passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        files = tuple(f"/{path}" for path, _ in self.files)
        own = [frame for frame in frames if frame.filename.endswith(files)] or [
            frame for frame in frames if not re.search(r"-packages/|/lib/python|/worker/own/|<frozen", frame.filename)
        ]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        return f"{type(error).__name__}: {error!s:.1500}{place}"


def examine(function: Function, tuned: bool) -> bool:
    """Loads it, and returns whether it is a class. Raises `InputError` unless it can be called as the spec says."""
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    loaded, name = function.load(), function.name
    if inspect.isclass(loaded) and not any(kind.__name__ == "Trainable" for kind in loaded.__mro__):
        raise InputError(f"train: {name} is a class, but no `tune.Trainable`. A network belongs under `model`")
    if not takes_one_argument(loaded):
        advice = (
            "give the others defaults, or bind them with functools.partial" if callable(loaded) else "it is no function"
        )
        raise InputError(f"train: {name} must take one argument, the {'config' if tuned else 'trial'}; {advice}")
    first = "config" if inspect.isclass(loaded) else next(iter(inspect.signature(loaded).parameters))
    if first == "config" and not tuned:
        raise InputError(f"params: {name} takes a config, so give its values and ranges under `params`")
    if first == "trial" and tuned:
        raise InputError(f"params: {name} takes an Optuna trial and suggests its own parameters, so leave `params` out")
    return inspect.isclass(loaded)


def takes_one_argument(function: Any) -> bool:
    """Or is a Trainable class whose `setup` does."""
    try:
        if inspect.isclass(function):
            inspect.signature(cast(Any, function).setup).bind(None, None)
        else:
            inspect.signature(function).bind(None)
    except TypeError, ValueError, AttributeError:
        return False
    return True

"""What a user's code takes from the caches of torch.hub and Hugging Face travels in its model's folder.

Loading the model runs that code again, which then finds its files there, and downloads nothing.
"""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

FOLDER = "pretrained"

_opened: dict[str, set[str]] = defaultdict(set)  # by the code's fingerprint, since a process imports it only once
_watched: ContextVar[set[str] | None] = ContextVar("watched", default=None)


@cache
def _listen() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (paths := _watched.get()) is not None and isinstance(arguments[0], str | Path):
            paths.add(os.fspath(arguments[0]))

    sys.addaudithook(hear)


@contextmanager
def watching(fingerprint: str) -> Iterator[None]:
    """Notes the files that are opened within the block."""
    _listen()
    with _watched.set(_opened[fingerprint]):
        yield


def copy(fingerprint: str, folder: Path) -> None:
    roots = {"torch": Path(torch.hub.get_dir())}
    if hub := sys.modules.get("huggingface_hub.constants"):
        roots["huggingface"] = Path(hub.HF_HUB_CACHE)
    for kind, root in roots.items():
        paths = (Path(path).relative_to(root) for path in _opened[fingerprint] if Path(path).is_relative_to(root))
        # Of a repository, libraries read some files without Python's `open`, so the whole of it goes.
        parts = {Path(*path.parts[: 2 if path.parts[0] == "checkpoints" else 1]) for path in paths if path.parts}
        for part in parts:
            (target := folder / FOLDER / kind / part).parent.mkdir(parents=True, exist_ok=True)
            if (root / part).is_file():
                shutil.copyfile(root / part, target)
            elif (root / part).is_dir() and not part.name.startswith("."):
                shutil.copytree(root / part, target, ignore=shutil.ignore_patterns("blobs", "__pycache__"))


@contextmanager
def served_from(folder: Path) -> Iterator[None]:
    with ExitStack() as undo:
        if (own := folder / FOLDER / "torch").is_dir():
            undo.callback(torch.hub.set_dir, torch.hub.get_dir())
            torch.hub.set_dir(own)
        if (own := folder / FOLDER / "huggingface").is_dir() and find_spec("huggingface_hub"):
            hub = import_module("huggingface_hub.constants")
            for name, value in (("HF_HUB_CACHE", str(own)), ("HF_HUB_OFFLINE", True)):
                undo.callback(setattr, hub, name, getattr(hub, name))
                setattr(hub, name, value)
        yield

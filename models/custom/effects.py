"""Tells whether a user's Python does anything but compute, which a tape would leave out.

The test is of the code that runs, with its branches that were not taken. It errs towards an effect, at a cost in speed.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

_OURS = {"torch", "numpy", "paceline"}
_CALM = {"math", "operator", "_operator", "itertools", "functools", "_functools", "collections", "typing", "contextlib"}
_ACTING = {"print", "open", "input", "next", "setattr", "delattr", "exec", "eval", "globals", "vars", "breakpoint"}
_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"}
_PEEKS = [("LOAD_ATTR", name) for name in ("numpy", "tolist", "data_ptr")]
_CONSTANTS = (int, float, str, tuple, frozenset, range, slice, type(None), torch.Tensor, torch.dtype, torch.device)


@contextmanager
def watched() -> Iterator[list[str]]:
    """Yields a list, which gains the name of the first function that runs and may have an effect."""
    acting: list[str] = []
    importing: FrameType | None = None  # an import runs only once, whatever it does

    def notice(frame: FrameType, event: str, _: object) -> None:
        nonlocal importing
        if importing:
            if event == "return" and frame is importing:
                importing = None
        elif event == "call" and not acting:
            if _package(frame) == "importlib":
                importing = frame
            elif _has_effect(frame):
                acting.append(frame.f_code.co_name)

    before = sys.getprofile()
    sys.setprofile(notice)
    try:
        yield acting
    finally:
        sys.setprofile(before)


def _has_effect(frame: FrameType) -> bool:
    """The user's code is read. The standard library's is judged by its package, where the user's code calls it."""
    if _is_users(package := _package(frame)):
        return _acts(frame)
    return _may_act(package) and frame.f_back is not None and _is_users(_package(frame.f_back))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(package: str) -> bool:
    """Their libraries count as theirs. A named tuple's constructor has a package to itself."""
    return package not in _OURS and package not in sys.stdlib_module_names and not package.startswith("namedtuple_")


def _may_act(package: str) -> bool:
    return package in sys.stdlib_module_names and package not in _CALM


def _acts(frame: FrameType) -> bool:
    code, (acts, names) = frame.f_code, _read(frame.f_code)
    outer = [frame.f_globals.get(name) for name in names] + [frame.f_locals.get(name) for name in code.co_freevars]
    return acts or bool(names & _ACTING - frame.f_globals.keys()) or not all(map(_is_calm, outer))


@lru_cache(4096)
def _read(code: CodeType) -> tuple[bool, frozenset[str]]:
    """Whether it assigns to more than its own variables or peeks into a tensor, and the global names that it reads."""
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    shared = [("STORE_DEREF", name) for name in code.co_freevars]
    acts = any(step[0] in _STORES or step in (*shared, *_PEEKS) for step in steps)
    return acts, frozenset(name for kind, name in steps if kind == "LOAD_GLOBAL")


def _is_calm(value: Any) -> bool:
    """Whether using it can have no effect, but through code that is itself watched."""
    if isinstance(value, ModuleType) or callable(value):
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        return isinstance(home, str) and not _may_act(home.partition(".")[0])
    return isinstance(value, _CONSTANTS)

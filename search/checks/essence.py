"""Fingerprints a function in memory by the code and the data that it refers to. A pickle differs in each kernel."""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np


def fingerprint(function: Any) -> str:
    digest = hashlib.sha256()
    for part in _essence(function, {}):
        digest.update(part)
    return digest.hexdigest()


def _essence(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    if isinstance(value, bool | int | float | str | bytes | np.generic | Path | None):
        yield repr(value).encode()
    elif id(value) not in seen and not inspect.ismodule(value):
        seen[id(value)] = value
        yield type(value).__name__.encode()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield np.ascontiguousarray(value).tobytes()
        else:
            for part in _parts(value):
                yield from _essence(part, seen)


def _parts(value: Any) -> Iterable[Any]:
    package = type(value).__module__.partition(".")[0]
    match value:
        case CodeType():
            return value.co_code, value.co_names, *value.co_consts
        case _ if (inspect.isfunction(value) or inspect.isclass(value)) and _is_installed(value):
            return value.__module__, value.__qualname__, *_closed_over(value)
        case FunctionType():
            used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
            return value.__code__, value.__defaults__, value.__kwdefaults__, *_closed_over(value), *used
        case type():
            own = [part for name, part in vars(value).items() if not name.startswith(("__", "_abc")) or callable(part)]
            return *value.__bases__, *own
        case functools.partial():
            return value.func, value.args, value.keywords
        case staticmethod() | classmethod() | MethodType():
            return value.__func__, getattr(value, "__self__", None)
        case dict():
            return [part for pair in value.items() for part in pair]
        case list() | tuple():
            return value
        case set() | frozenset():
            return sorted(part for part in map(repr, value) if " at 0x" not in part)
        case _ if package == "pandas" and hasattr(value, "to_csv"):
            with suppress(TypeError):  # its cells are lists, say
                return [sys.modules["pandas"].util.hash_pandas_object(value).to_numpy()]
        case _ if package == "torch" and hasattr(value, "detach") and not value.is_sparse:
            return [value.detach().cpu().float().numpy()]
    return [] if _is_installed(type(value)) else [type(value), getattr(value, "__dict__", None)]


def _is_installed(value: Any) -> bool:
    file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    top = (value.__module__ or "").partition(".")[0]
    return top != "__main__" and (top in sys.stdlib_module_names or "-packages" in file)


def _closed_over(function: Any) -> Iterator[Any]:
    """Of a library's function, only those that it wraps."""
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            if inspect.isfunction(cell.cell_contents) or not _is_installed(function):
                yield cell.cell_contents


def _names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()

"""Turns a class or function in memory, such as one from a notebook's cell, into a source file.

The file holds its definition, and those of all that it refers to. What has no source goes into it as a pickle.
"""

import ast
import base64
import builtins
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

LISTED = 100_000  # values of an array that are written out, which unlike a pickle is the same in every process
HEADER = "from math import inf, nan"


class _NoSource(Exception):
    pass


def is_importable(value: Any) -> bool:
    """Whether another process finds this very object under its module's name and its own."""
    module = sys.modules.get(getattr(value, "__module__", None) or "__main__")
    named = getattr(module, getattr(value, "__name__", ""), None)
    return module is not None and module.__name__ != "__main__" and named is value


def as_source(values: dict[str, Any], pickled: bool = False) -> str:
    """A module that defines those names. If `pickled`, it uses none of their source."""
    if not pickled:
        with suppress(_NoSource):
            writer = _Writer()
            for name, value in values.items():
                writer.bind(name, value)
            return "\n\n".join([HEADER, *writer.statements]) + "\n"
    return f"globals().update({_pickled(values)})\n"


class _Writer:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self._bound: dict[str, Any] = {}

    def bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:  # two scopes use the name
                raise _NoSource
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self.statements.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif inspect.isclass(value) or inspect.isfunction(value):
            self._define(name, value)
        else:
            self.statements.append(f"{name} = {self._expression(value)}")

    def _define(self, name: str, value: Any) -> None:
        own = value.__name__
        if is_importable(value):
            self.statements.append(f"from {value.__module__} import {own}" + f" as {name}" * (name != own))
        elif own not in (name, "<lambda>"):
            self.bind(own, value)
            self.statements.append(f"{name} = {own}")
        else:
            node, scope = _definition(value)
            source = f"{name} = {ast.unparse(node)}" if isinstance(node, ast.Lambda) else ast.unparse(node)
            for used in sorted(set(_globals(symtable.symtable(source, "", "exec"))) - {name}):
                if used in scope:
                    self.bind(used, scope[used])
                elif not hasattr(builtins, used) and not used.startswith("__"):
                    raise _NoSource
            for dotted in sorted({*_submodules(node, scope)}):
                self.statements.append(f"__import__({dotted!r})")
            self.statements.append(source)

    def _expression(self, value: Any) -> str:
        kind, torch = type(value), sys.modules.get("torch")
        if value is None or kind in (bool, int, float, str, bytes):
            return repr(value)
        if kind in (list, tuple):
            items = "".join(f"{self._expression(item)}, " for item in value)
            return f"[{items}]" if kind is list else f"({items})"
        if kind is dict:
            return "{" + ", ".join(f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items()) + "}"
        if kind is np.ndarray and value.dtype.kind in "biuf" and 0 < value.size <= LISTED:
            return f"__import__('numpy').array({value.tolist()}, {value.dtype.name!r})"
        if torch and kind is torch.Tensor and 0 < value.numel() <= LISTED and not value.requires_grad:
            dtype = str(value.dtype).removeprefix("torch.")
            return f"__import__('torch').tensor({value.tolist()}, dtype=__import__('torch').{dtype})"
        if inspect.isclass(value) or inspect.isfunction(value):
            self.bind(name := value.__name__.replace("<lambda>", f"_lambda_{len(self._bound)}"), value)
            return name
        return _pickled(value)


def _definition(value: Any) -> tuple[ast.AST, dict[str, Any]]:
    """Its syntax, and the names that it can see. A cell's class has no file, but its methods know their cell."""
    members = (
        [getattr(member, "fget", member) for member in vars(value).values()] if inspect.isclass(value) else [value]
    )
    functions = [own for member in members if isinstance(own := inspect.unwrap(member), FunctionType)]
    functions = [own for own in functions if own.__name__ not in ("__annotate__", "__annotate_func__")]
    if not functions:
        raise _NoSource
    code = functions[0].__code__
    line = getattr(value, "__firstlineno__", code.co_firstlineno)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, functions[0].__globals__)))
    except SyntaxError:
        raise _NoSource from None
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == value.__name__
        and min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) == line
    ]
    places = [(own.__code__.co_filename, own.__code__.co_firstlineno) for own in functions]
    # A method that was added to its class later is not in that class's source.
    if len(nodes) != 1 or any(file != code.co_filename or not line <= at <= nodes[0].end_lineno for file, at in places):  # type: ignore[operator]
        raise _NoSource
    scope = dict(functions[0].__globals__)
    for own in functions:
        scope |= inspect.getclosurevars(own).nonlocals
    return nodes[0], scope


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _globals(child)


def _submodules(node: ast.AST, scope: dict[str, Any]) -> Iterator[str]:
    """Those that it reaches as attributes, such as `scipy.special`, which importing their package may not load."""
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute):
            first, _, rest = ast.unparse(part).partition(".")
            if isinstance(top := scope.get(first), ModuleType) and f"{top.__name__}.{rest}" in sys.modules:
                yield f"{top.__name__}.{rest}"


def _pickled(value: Any) -> str:
    import cloudpickle

    text = base64.b64encode(cloudpickle.dumps(value)).decode()
    return f"__import__('cloudpickle').loads(__import__('base64').b64decode({text!r}))"

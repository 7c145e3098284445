"""Reads what a script tells its own search, without running it."""

import ast
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from paceline.search.worker.own.function import Function

UNKNOWN = object()  # a value that only running the script would tell


def settings(function: Function, calls: set[str], keywords: set[str]) -> Iterator[Any]:
    """The value of each of those keywords in each of those calls."""
    for _, source in function.files[:1]:
        nodes = [*ast.walk(ast.parse(source))]
        constants = _constants(nodes)
        for call in nodes:
            if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in calls:
                for keyword in (keyword for keyword in call.keywords if keyword.arg in keywords):
                    value = UNKNOWN
                    with suppress(ValueError, TypeError, RecursionError):
                        value = _value(keyword.value, constants)
                    yield value


def _constants(nodes: list[ast.AST]) -> dict[str, ast.expr]:
    """The names that are bound only once, by an assignment."""
    bindings = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    bindings.update(node.arg for node in nodes if isinstance(node, ast.arg))
    return {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and bindings[target.id] == 1
    }


def _value(node: ast.expr, constants: Mapping[str, ast.expr]) -> Any:
    match node:
        case ast.Name(name) if name in constants:
            return _value(constants[name], constants)
        case ast.Dict(keys, values) if all(keys):
            names = [_value(key, constants) for key in keys if key]
            return {name: _value(own, constants) for name, own in zip(names, values, strict=True)}
        case ast.IfExp(_, one, other):  # as in `2 if args.smoke_test else 100`, where the larger is the real run
            both = _value(one, constants), _value(other, constants)
            if all(isinstance(own, int | float) for own in both):
                return max(both)
    return ast.literal_eval(node)

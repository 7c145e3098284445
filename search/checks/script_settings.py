"""Reads what a script tells its own search, without running it."""

import ast
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from paceline.search.worker.own.function import Function

UNKNOWN = object()  # a value that only running the script would tell


class Script:
    """The function's own file. One that was an object in Python has none, and says nothing."""

    def __init__(self, function: Function) -> None:
        self._nodes = [node for _, source in function.files[:1] for node in ast.walk(ast.parse(source))]
        self._known = _constants(self._nodes) | _defaults(self._nodes, function.arguments)

    def settings(self, calls: set[str], keywords: set[str]) -> list[Any]:
        """The value of each of those keywords in each of those calls."""
        values = []
        for call in _calls(self._nodes, calls):
            for keyword in (keyword for keyword in call.keywords if keyword.arg in keywords):
                values.append(UNKNOWN)
                with suppress(ValueError, TypeError, RecursionError):
                    values[-1] = _value(keyword.value, self._known)
        return values

    def reports_for_ever(self) -> bool:
        """Whether it reports in a loop that has no way out."""
        loops = ([*ast.walk(node)] for node in self._nodes if _is_endless(node))
        return any(
            _calls(inside, {"report"}) and not any(isinstance(node, ast.Break | ast.Return) for node in inside)
            for inside in loops
        )


def _calls(nodes: Iterable[ast.AST], names: set[str]) -> list[ast.Call]:
    return [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names]


def _is_endless(node: ast.AST) -> bool:
    if isinstance(node, ast.While):
        return isinstance(node.test, ast.Constant) and bool(node.test.value)
    return isinstance(node, ast.For) and bool(_calls([node.iter], {"count", "cycle"}))


def _defaults(nodes: list[ast.AST], arguments: tuple[str, ...]) -> dict[str, ast.expr]:
    """Of argparse's options, as `.name`. With `arguments`, only running the script would tell."""
    options = [] if arguments else _calls(nodes, {"add_argument"})
    return {
        "." + flag.value.removeprefix("--").replace("-", "_"): keyword.value
        for option in options
        for flag in option.args
        if isinstance(flag, ast.Constant) and isinstance(flag.value, str) and flag.value.startswith("--")
        for keyword in option.keywords
        if keyword.arg == "default"
    }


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
        case ast.Attribute(ast.Name(), name) if f".{name}" in constants:
            return _value(constants[f".{name}"], constants)
        case ast.Dict(keys, values) if all(keys):
            names = [_value(key, constants) for key in keys if key]
            return {name: _value(own, constants) for name, own in zip(names, values, strict=True)}
        case ast.IfExp(_, one, other):  # as in `2 if args.smoke_test else 100`, where the larger is the real run
            both = _value(one, constants), _value(other, constants)
            if all(isinstance(own, int | float) for own in both):
                return max(both)
    return ast.literal_eval(node)

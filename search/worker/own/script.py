"""Takes a training function from a script, which runs only as far as the start of its own search."""

import __future__

import ast
import builtins
import importlib
import importlib.abc
import importlib.util
import linecache
import re
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType
from typing import Any

import optuna

from paceline.models.errors import InputError, nearest
from paceline.search.worker.own.function import Function, takes_one_argument


class _SearchBegins(BaseException):
    pass


def find(function: Function) -> Any:
    sys.argv = [function.files[0][0] if function.files else function.module, *function.arguments]
    script = _Script(function)
    with script.held_back():
        if function.root:
            sys.path[:0] = [str(function.root), str(function.folder)]
            sys.meta_path.insert(0, script)
            sys.modules.pop(function.module, None)
        module = importlib.import_module(function.module)
        if function.root and not script.handed and not script.is_whole(module):
            script.run_main_block(module)
    found = _attribute(module, function.attribute)
    if script.handed:  # a pool's fresh processes must not import it, and so begin its search
        for name in {"cloudpickle", "joblib.externals.cloudpickle"} & sys.modules.keys():
            with suppress(ValueError):
                sys.modules[name].register_pickle_by_value(module)
    for handed in script.handed:
        if _stands_for(handed, function.attribute):
            return handed
    if found is None:
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
        advice = nearest(function.attribute, own) if own else "it defines no function"
        raise InputError(f"train: {function.module} has no {function.attribute!r}; {advice}")
    return found


def _stands_for(handed: Any, name: str) -> bool:
    """Whether what the script gave its search is that function, perhaps with more arguments bound, or of that class."""
    if isinstance(handed, partial):
        return _stands_for(handed.func, name)
    own = getattr(handed, "__name__", type(handed).__name__)
    return own == name or (own == "<lambda>" and name in (*handed.__code__.co_names, *handed.__code__.co_freevars))


def _attribute(module: ModuleType, name: str) -> Any:
    with suppress(AttributeError):
        return attrgetter(name)(module)


class _Script(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the files under their own names, as they were when the study began."""

    def __init__(self, function: Function) -> None:
        self._function, self._flags = function, 0
        self._files = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): (path, source)
            for path, source in function.files[1:]
        } | ({function.module: function.files[0]} if function.files else {})
        self.handed: list[Any] = []  # to each search that the script began

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        assert self._function.root
        file, _ = self._files.get(fullname, ("", b""))
        if not file and not any(name.startswith(f"{fullname}.") for name in self._files):
            return None
        spec = ModuleSpec(fullname, self, origin=str(self._function.root / file))
        spec.has_location = bool(file)
        if not file or file.endswith("__init__.py"):
            spec.submodule_search_locations = [str(self._function.root.joinpath(*fullname.split(".")))]
        return spec

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._files[fullname][1])

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in self._files:
            return
        file, source = str(module.__file__), self.get_source(module.__name__)
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        if module.__name__ == self._function.module:
            self._run(module, ast.parse(source, file).body)
        else:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))

    def run_main_block(self, module: ModuleType) -> None:
        self._run(module, _main_block(self.get_source(module.__name__)))

    def is_whole(self, module: ModuleType) -> bool:
        """Whether the function can do without what the script's `if __name__ == "__main__":` sets up."""
        own, source = self._function.attribute, self.get_source(module.__name__)
        if (found := _attribute(module, own)) is None:
            return not re.search(rf"\b(def {own}\(|class {own}\b|{own} *=)", source)
        tables = symtable.symtable(source, str(module.__file__), "exec").get_children()
        names = [own.partition(".")[0]]
        for name in names:
            used = {used for table in tables if table.get_name() == name for used in _globals_of(table)}
            names += used - set(names)
        known = vars(module).keys() | vars(builtins).keys()
        if not (takes_one_argument(found) and all(name in known or name.startswith("__") for name in names)):
            return False
        # It would run, but perhaps on other values than the script's own search gives it.
        block = symtable.symtable(ast.unparse(ast.Module(_main_block(source), [])), "", "exec")
        changed = {symbol.get_name() for symbol in block.get_symbols() if symbol.is_assigned()}
        for table in tables:
            symbols = table.get_symbols() if table.get_name() not in names else ()
            changed |= {symbol.get_name() for symbol in symbols if symbol.is_declared_global()}
        binds = re.search(rf"(partial|with_parameters)\(\s*{own}\b|lambda \w+:\s*{own}\(", source)
        return not ((binds or changed & set(names)) and re.search(r"\.optimize\(|Tuner\(|tune\.run\(", source))

    def _run(self, module: ModuleType, statements: list[ast.stmt]) -> None:
        """Past a search it goes on only to reach the function, and what needs that search's result is left out."""
        for statement in statements:
            if self.handed and _attribute(module, self._function.attribute):
                return
            code = compile(ast.Module([statement], []), str(module.__file__), "exec", self._flags, dont_inherit=True)
            self._flags |= code.co_flags & __future__.annotations.compiler_flag
            try:
                exec(code, vars(module))
            except BaseException:
                if not self.handed:
                    raise

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Meanwhile the script starts no search and no Ray, and leaves its stored studies alone."""

        def begin(*arguments: Any, **options: Any) -> None:
            self.handed.append(next(filter(callable, (*arguments, *options.values())), None))
            raise _SearchBegins

        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce a study that never runs
        create: Any = optuna.create_study
        studies: dict[str, Callable[..., Any]] = {
            "create_study": lambda **options: create(**options | {"storage": None}),
            "load_study": lambda **options: create(),
            "delete_study": lambda **options: None,
        }
        changes: list[Any] = [(home, *change) for home in (optuna, optuna.study) for change in studies.items()]
        changes += [(optuna.Study, "optimize", begin), (optuna.Study, "ask", begin)]
        if self._function.mentions(r"(import|from) +ray\b"):
            import ray
            from ray import tune

            changes += [(tune.Tuner, "__init__", begin), (tune.Tuner, "restore", begin), (tune, "run", begin)]
            changes += [(ray, "init", lambda *_, **__: None)]
        with ExitStack() as undo:
            for change in changes:
                undo.enter_context(_replaced(*change))
            yield


@contextmanager
def _replaced(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Afterwards it is the real one again, even for a script that has imported it by name."""
    real, stored = getattr(owner, name), vars(owner)[name]
    current = stand_in

    @wraps(real)
    def either(*arguments: Any, **options: Any) -> Any:
        return current(*arguments, **options)

    setattr(owner, name, either)
    try:
        yield
    finally:
        current = real
        setattr(owner, name, stored)


def _main_block(source: str) -> list[ast.stmt]:
    guards = (
        one for one in ast.parse(source).body if isinstance(one, ast.If) and "'__main__'" in ast.unparse(one.test)
    )
    return [statement for guard in guards for statement in guard.body]


def _globals_of(table: symtable.SymbolTable) -> Iterator[str]:
    if table.get_type() in (symtable.SymbolTableType.FUNCTION, symtable.SymbolTableType.CLASS):
        yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
        for child in table.get_children():
            yield from _globals_of(child)

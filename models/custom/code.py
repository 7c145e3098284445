"""A user's source files as a value, which runs in any process whatever its disk holds."""

import ast
import builtins
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import multiprocessing
import sys
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from paceline.models.errors import InputError, nearest


@dataclass(frozen=True)
class Code:
    """A module and the neighbours that it imports. An installed module is only named: its files give the hash."""

    module: str
    files: tuple[tuple[str, bytes], ...]  # paths as an import sees them, the module's own first
    root: Path | None  # where the files were read; None if installed

    @classmethod
    def of_file(cls, file: Path, folder: Path) -> Code:
        """Imports resolve beside the file, as they do for a script, and then in `folder`."""
        return cls(_module(file.name), _gather(file.name, (file.parent, folder)), file.parent)

    @classmethod
    def of_module(cls, name: str, folder: Path | None) -> Code:
        """A module under `folder` if there is one, or else an installed one."""
        if folder and (path := _locate(name, (folder,))):
            return cls(name, _gather(path, (folder,)), folder)
        file = Path(importlib.import_module(name).__file__ or "")
        if file.suffix != ".py":
            return cls(name, (), None)
        root = file.parents[name.count(".") + (file.stem == "__init__")]
        return cls(name, _gather(file.relative_to(root).as_posix(), (root,), name.partition(".")[0]), None)

    @classmethod
    def of_source(cls, name: str, source: bytes, folder: Path) -> Code:
        """A module that has no file. Its imports resolve in `folder`."""
        return cls(name, _gather(f"{name}.py", (folder,), source=source), folder)

    @cached_property
    def digest(self) -> str:
        """Of the files' bytes."""
        return _hash(self.files)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that comments and layout do not change, then the `digest`, which is all that release 0.1.0 stored."""
        return f"{_hash([(path, _tokens(source)) for path, source in self.files])}:{self.digest}"

    def load(self) -> ModuleType:
        """Runs the files in a package named for their hash, so that no two versions or projects meet."""
        if self.root is None:
            return importlib.import_module(self.module)
        from paceline.models.custom.generators import seeded
        from paceline.models.export.pretrained import watching

        package = f"_paceline_{self.digest[:16]}"
        if package not in sys.modules:
            sys.meta_path.insert(0, _Importer(package, dict(self.files), self.root))
        with seeded(0), watching(self.fingerprint):  # a random global is then the same in every process
            module = importlib.import_module(f"{package}.{self.module}")
        # Only a forked process has this package. Under Python's default, a pool or a DataLoader would not find it.
        if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
            multiprocessing.set_start_method("fork")
        return module

    def find(self, attribute: str) -> Any:
        module = self.load()
        try:
            return attrgetter(attribute)(module)
        except AttributeError:
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
            advice = nearest(attribute, own) if own else "it defines no function"
            raise InputError(f"model: {self.module} has no {attribute!r}; {advice}") from None

    def write(self, folder: Path) -> str:
        """Saves the files under `folder`, and returns the module's name as seen from there."""
        if self.root is None:
            return self.module
        alone = "/" not in self.files[0][0]
        for path, source in self.files:
            file = folder / "source" / path if alone else folder / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(source)
        return f"source/{self.files[0][0]}" if alone else self.module


def same_code(one: str, other: str) -> bool:
    """Of two fingerprints."""
    return not set(one.split(":")).isdisjoint(other.split(":"))


def _hash(files: Iterable[tuple[str, object]]) -> str:
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()


def _tokens(source: bytes) -> object:
    """Without comments, docstrings, blank lines and spacing."""
    lines: list[list[tuple[int, str]]] = [[]]
    try:
        for kind, text, *_ in tokenize.tokenize(io.BytesIO(source).readline):
            if kind in (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT):
                lines += [[(kind, tokenize.tok_name[kind])]] * (kind != tokenize.NEWLINE) + [[]]
            elif kind not in (tokenize.COMMENT, tokenize.NL, tokenize.ENCODING):
                lines[-1].append((kind, text))
    except tokenize.TokenError, SyntaxError, ValueError:  # reported if the file is ever run
        return source
    return [[text for _, text in line] for line in lines if any(kind != tokenize.STRING for kind, _ in line)]


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace(".", "_").replace("/", ".")


def _lineage(name: str) -> list[str]:
    """a, a.b and a.b.c for a.b.c."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count("."), -1, -1)]


def _locate(name: str, roots: Sequence[Path]) -> str | None:
    paths = [name.replace(".", "/") + ending for ending in ("/__init__.py", ".py")]
    return next((path for root in roots for path in paths if (root / path).is_file()), None)


def imports(path: str, source: bytes) -> Iterator[str]:
    """Every module that the file may import, even from inside a function."""
    yield _module(path)
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # reported if the file is ever run
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = PurePosixPath(path).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


def _gather(
    first: str, roots: Sequence[Path], within: str | None = None, source: bytes | None = None
) -> tuple[tuple[str, bytes], ...]:
    files, waiting = {}, [first]
    for path in waiting:
        own = source if path == first else None
        files[path] = own or next(root / path for root in roots if (root / path).is_file()).read_bytes()
        names = {parent for name in imports(path, files[path]) for parent in _lineage(name)}
        found = {_locate(name, roots) for name in names if within in (None, name.partition(".")[0])}
        waiting += sorted(path for path in found if path and path not in waiting)
    return tuple(files.items())


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the files as `package`, and leads their imports of each other into it."""

    def __init__(self, package: str, files: dict[str, bytes], root: Path) -> None:
        self._package, self._files, self._root = package, files, root
        self._paths = {f"{package}.{_module(path)}": path for path in files}
        self._names = {parent for name in self._paths for parent in _lineage(name)}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self._names:
            return None
        is_package = self._paths.get(fullname, "__init__.py").endswith("__init__.py")
        return importlib.machinery.ModuleSpec(fullname, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        if path := self._paths.get(module.__name__):
            file = str(self._root / path)
            vars(module).update(__file__=file, __builtins__=vars(builtins) | {"__import__": self._import})
            exec(compile(self._files[path], file, "exec", dont_inherit=True), vars(module))

    def get_source(self, fullname: str) -> str:
        """For tracebacks, on a machine without the file."""
        return importlib.util.decode_source(self._files[self._paths[fullname]])

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = f"{self._package}.{name.partition('.')[0]}"
        if level or top not in self._names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[top]

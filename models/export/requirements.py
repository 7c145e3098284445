"""The packages that a saved model needs besides paceline's own: those that its code imports."""

import sys
from importlib.metadata import entry_points, packages_distributions, version
from pathlib import Path

from paceline.models import registry
from paceline.models.custom.code import imports

FILE = "requirements.txt"


def pinned(package: str) -> str:
    """A local version such as +cpu is on no public index."""
    return f"{package}=={version(package).partition('+')[0]}"


def read(folder: Path) -> list[str]:
    """A model of format 1 lists none."""
    return (folder / FILE).read_text().split() if (folder / FILE).exists() else []


def write(folder: Path, model: str) -> None:
    """`model` is the name that finds the model from the folder, which already holds its source."""
    sources = {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.py")}
    names = {name for path, source in sources.items() for name in imports(path.as_posix(), source)}
    if model not in registry.BUILT_IN and not sources:
        names = {entry.module for entry in entry_points(group=registry.GROUP, name=model)} or {model.partition(":")[0]}
    own = {Path(part).stem for path in sources for part in path.parts}
    modules = {name.partition(".")[0] for name in names} - own - sys.stdlib_module_names - {"paceline", "torch"}
    providers = packages_distributions() if modules else {}  # it reads every package's list of files
    packages = {"torch", *(package for module in modules for package in providers.get(module, ()))}
    (folder / FILE).write_text("".join(f"{pinned(package)}\n" for package in sorted(packages)))

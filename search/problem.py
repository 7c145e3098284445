"""Turns a spec into what it names: the model, the space and the data. All bad input shows here, before Ray starts."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Split
from paceline.models.data.loading import load
from paceline.models.errors import InputError
from paceline.search.space import Space
from paceline.search.spec import SpecError, StudySpec
from paceline.search.store import Store

# `data: {path: upload:ID}` names the one file in the store's folder datasets/ID.
UPLOAD = "upload:"


@dataclass(frozen=True)
class Problem:
    space: Space
    dataset: Dataset
    read_test: Callable[[], Split]
    folder: Path

    @classmethod
    def of(cls, spec: StudySpec, folder: Path) -> Problem:
        """A relative path is looked for in `folder`, then in the working directory."""
        code = spec.model.rpartition(":")[0]
        top = code.partition(".")[0]  # of package.module
        beside = any((folder / name).exists() for name in (code, top, f"{top}.py"))
        space = Space(spec, registry.find(spec.model, folder if beside else None))
        dataset, read_test = _load(spec, folder)
        space.check_data(dataset.schema)
        if len(dataset.y) < 2 * spec.folds:
            raise SpecError(("folds", f"{len(dataset.y)} rows are too few for {spec.folds} folds"))
        return cls(space, dataset, read_test, folder)

    def origin(self) -> dict[str, Any]:
        return {
            "data": self.dataset.fingerprint,
            "code": self.space.model.fingerprint,
            "task": "regression" if self.dataset.schema.regression else "classification",
            "folder": str(self.folder),
            "versions": {"python": python_version()} | _versions(),
        }


def _load(spec: StudySpec, folder: Path) -> tuple[Dataset, Callable[[], Split]]:
    data = spec.data
    if isinstance(data, str):
        return load(data)
    if not data.path.startswith(UPLOAD):
        path = Path(data.path).expanduser()
        return load(data.model_copy(update={"path": str(folder / path if (folder / path).exists() else path)}))
    upload, copy = data.path.removeprefix(UPLOAD), tempfile.TemporaryDirectory()
    if upload.isalnum():
        (Store.configured() / "datasets" / upload).download(Path(copy.name))
    if not (file := next(Path(copy.name).iterdir(), None)):
        raise InputError(f"data.path: no data set was uploaded as {upload}")
    dataset, read_test = load(data.model_copy(update={"path": str(file)}))

    def read_test_from_copy() -> Split:
        with copy:
            return read_test()

    return dataset, read_test_from_copy


def _versions() -> dict[str, str]:
    found = {}
    for package in ("paceline", "torch", "triton", "numba", "ray", "optuna", "mlflow", "numpy", "scikit-learn"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found

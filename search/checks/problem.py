"""Turns a spec into what it names: the model, the space and the data. All bad input shows here, before Ray starts."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Split
from paceline.models.errors import InputError
from paceline.search.checks import defaults, outline, preflight
from paceline.search.checks.given import NOTHING, Given
from paceline.search.checks.reading import read_data
from paceline.search.checks.user_process import Died, UserProcess
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import SpecError, StudySpec
from paceline.search.storage.record import DataReading, Origin


@dataclass(frozen=True)
class Problem:
    space: Space
    dataset: Dataset
    read_test: Callable[[], Split]
    folder: Path
    legacy: bool  # the study began under release 0.1.0, and keeps the rows that it began with
    notes: list[str]
    process: UserProcess | None  # where a user's code runs

    @classmethod
    def of(
        cls,
        spec: StudySpec,
        folder: Path,
        legacy: bool = False,
        process: UserProcess | None = None,
        given: Given = NOTHING,
    ) -> Problem:
        """A relative path is looked for in `folder`, then in the working directory.

        Given a `process`, none of a user's code runs in this one.
        """
        data = cache(partial(read_data, spec, folder, legacy, given.data))
        if defaults.leaves_network_open(spec):
            spec = defaults.filled(spec, data()[0])
        code = spec.model.rpartition(":")[0]
        top = code.partition(".")[0]  # of package.module
        beside = folder if any((folder / name).exists() for name in (code, top, f"{top}.py")) else None
        process = None if spec.model in registry.BUILT_IN else process
        model = given.model or (outline.find(spec, beside, process) if process else registry.find(spec.model, beside))
        space = Space(spec, model)
        if not legacy:
            space.check_baseline()
        dataset, read_test = data()  # only now, so that a slip in the spec does not wait for a large file
        space = Space(spec := defaults.filled(spec, dataset), space.model)
        notes = preflight.check(space, dataset.schema, process.call if process else preflight.here, legacy)
        if spec.folds > 1 and len(dataset.fold(spec.folds, 0)[1]) < 2:
            different = len(dataset.y if dataset.groups is None else set(dataset.groups.tolist()))
            raise SpecError(("folds", f"{different} different rows are too few for {spec.folds} folds"))
        return cls(
            space,
            dataset,
            read_test,
            folder,
            legacy,
            [*(dataset.reading.notes if dataset.reading else ()), *notes],
            process,
        )

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """For a function that runs the model's code."""
        try:
            return self.process.call(function, *arguments) if self.process else function(*arguments)
        except Died as error:
            raise InputError(f"model: {self.space.model.name} fails on the test split: {error}") from None

    def origin(self) -> Origin:
        reading = self.dataset.reading
        return Origin(
            data=self.dataset.fingerprint,
            code=self.space.model.fingerprint,
            task=self.dataset.schema.task,
            reading=reading and DataReading.model_validate(asdict(reading)),
            notes=self.notes,
            folder=str(self.folder),
            versions=versions(),
        )


def versions() -> dict[str, str]:
    found = {"python": python_version()}
    for package in ("paceline", "torch", "triton", "numba", "ray", "optuna", "mlflow", "numpy", "scikit-learn"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found

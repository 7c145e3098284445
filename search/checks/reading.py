"""Reads the data that a spec names."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.models.data.dataset import Dataset, Split
from paceline.models.data.loading import from_memory, load
from paceline.models.errors import InputError
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store

# `data: {path: upload:ID}` names the one file in the store's folder datasets/ID.
UPLOAD = "upload:"
MEMORY = "<memory>"  # as a path: the object that `run` was given


def read_data(
    spec: StudySpec, folder: Path, legacy: bool = False, given: Any = None
) -> tuple[Dataset, Callable[[], Split]]:
    """With a function that gives the test split. A relative path starts in `folder`, or else the working directory."""
    data = spec.data
    assert data, "a training function reads its own"
    if isinstance(data, str):
        return load(data)
    if data.path == MEMORY:
        if given is None:
            raise InputError("data: this study's data was an object in Python; pass it, as in run(spec, data=frame)")
        return from_memory(given, data)
    if not data.path.startswith(UPLOAD):
        path = Path(data.path).expanduser()
        return load(data.model_copy(update={"path": str(folder / path if (folder / path).exists() else path)}), legacy)
    upload, copy = data.path.removeprefix(UPLOAD), tempfile.TemporaryDirectory()
    if upload.isalnum():
        (Store.configured() / "datasets" / upload).download(Path(copy.name))
    if not (file := next(Path(copy.name).iterdir(), None)):
        raise InputError(f"data.path: no data set was uploaded as {upload}")
    dataset, read_test = load(data.model_copy(update={"path": str(file)}), legacy)

    def read_test_from_copy() -> Split:
        with copy:
            return read_test()

    return dataset, read_test_from_copy

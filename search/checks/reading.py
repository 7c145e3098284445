"""Reads the data that a spec names."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from paceline.models.data.dataset import Dataset, Split
from paceline.models.data.loading import load
from paceline.models.errors import InputError
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store

# `data: {path: upload:ID}` names the one file in the store's folder datasets/ID.
UPLOAD = "upload:"


def read_data(spec: StudySpec, folder: Path, legacy: bool = False) -> tuple[Dataset, Callable[[], Split]]:
    """With a function that gives the test split. A relative path starts in `folder`, or else the working directory."""
    data = spec.data
    assert data, "a training function reads its own"
    if isinstance(data, str):
        return load(data)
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

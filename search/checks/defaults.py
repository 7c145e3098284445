"""Fills in what a spec leaves to its data: the task, the model, the ranges and the folds. The result is stored."""

import math
from pathlib import Path
from typing import Any

from paceline.models.data.dataset import Dataset
from paceline.models.data.source import Files
from paceline.search.checks.reading import read_data
from paceline.search.spec.changes import continued
from paceline.search.spec.study_spec import AUTO, StudySpec, parse_spec
from paceline.search.studies import Studies, Study, UnknownStudy

SMALL_TABLE, FOLDS = 2000, 5  # rows outside the test split, below which one validation split says too little


def complete(spec: StudySpec, folder: Path) -> tuple[StudySpec, Dataset | None]:
    """The spec that would be stored, with its data unless it names a function. Runs none of a user's code."""
    try:
        stored: Study | None = Studies().get(spec.name)
    except UnknownStudy:
        stored = None
    spec = continued(stored.spec, spec) if stored else spec
    if spec.train:
        return spec, None
    dataset, _ = read_data(spec, folder, bool(stored and stored.record().format == 1))
    return filled(spec, dataset), dataset


def leaves_network_open(spec: StudySpec) -> bool:
    return spec.model == AUTO or spec.takes_ranges("mlp")


def filled(spec: StudySpec, dataset: Dataset) -> StudySpec:
    given, schema, data = spec.model_fields_set, dataset.schema, spec.data
    model = spec.model
    if model == AUTO or "model" not in given:
        model = "sresnet" if len(schema.input_shape) == 3 else "mlp"
    changes: dict[str, Any] = {"model": model}
    if spec.takes_ranges(model):
        ranges = _table_ranges(dataset) if model == "mlp" else _image_ranges(dataset)
        changes["params"] = parse_spec({"name": spec.name, "data": data, "params": ranges}).params | spec.params
    if isinstance(data, Files):
        changes["data"] = data.model_copy(update={"task": schema.task})
        if "folds" not in given and "validation" not in data.model_fields_set and _is_small_table(dataset):
            changes["folds"] = FOLDS
    if "objective" not in given and spec.params.get("class_weight") == "balanced":
        changes["objective"] = ["val_balanced_error"]  # the loss would favour the trial that ignores the weights most
    return spec.model_copy(update=changes)


def _is_small_table(dataset: Dataset) -> bool:
    if len(dataset.schema.input_shape) > 1 or len(dataset.y) >= SMALL_TABLE or dataset.times is not None:
        return False
    if not dataset.reading or dataset.reading.own_validation:
        return False
    scored = len(dataset.fold(FOLDS, 0)[1])  # large groups can leave a fold with next to nothing
    return scored >= max(len(dataset.y) / FOLDS / 2, 2)


def _log(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high, "log": True}


def _pacing(dataset: Dataset, batches: tuple[int, int], steps: int, epochs: tuple[int, int]) -> dict[str, int]:
    """A batch size for about 48 steps an epoch, and the epochs for about that many steps, each within its limits."""
    batch = min(max(2 ** round(math.log2(dataset.train_size / 48)), batches[0]), batches[1])
    return {"batch_size": batch, "epochs": min(max(round(steps * batch / dataset.train_size), epochs[0]), epochs[1])}


def _table_ranges(dataset: Dataset) -> dict[str, Any]:
    pacing = _pacing(dataset, (32, 1024), 2200, (8, 48))
    return {
        "eta": _log(0.003, 0.03),
        "lambda2": _log(0.03, 1),
        "p_h": {"low": 0.7, "high": 1},
        "sharpness": _log(1, 8),
        "frequency": _log(0.2, 20),
        "depth": [2, 3],  # few shapes, so that many trials share a cohort
        "batch_size": pacing["batch_size"],
        "epochs": _log(max(pacing["epochs"] // 4, 3), pacing["epochs"]),
    }


def _image_ranges(dataset: Dataset) -> dict[str, Any]:
    return {
        "eta": _log(0.01, 0.3),
        "lambda2": _log(1e-5, 1e-2),
        "p_s": {"low": 0, "high": 1},
        "p_h": {"low": 0.6, "high": 1},
        "augment": [False, "photo"],
        "depth": 8,
        "width": 16,
        "dense": 64,
        "schedule": "cosine",
    } | _pacing(dataset, (32, 128), 2000, (8, 24))

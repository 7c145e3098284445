"""Logs a study's winner as an MLflow model from code, and registers it."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, TensorSpec
from mlflow.types import Schema as Columns
from mlflow.types.schema import AnyType
from pydantic import TypeAdapter

import paceline.models
from paceline.models.data.dataset import Schema
from paceline.search.studies import Study
from paceline.search.tracking.records import RESULT, STUDY

# What paceline.models imports in order to predict.
REQUIREMENTS = ("mlflow", "torch", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "filelock", "rich")


def register(client: MlflowClient, study: Study, result: Mapping[str, Any], key: str, run_id: str) -> str:
    """The models:/ address of this result's one version. `key` tells results apart."""

    def versions() -> list[int]:
        found = client.search_model_versions(f"name = '{study.name}' and tags.`{RESULT}` = '{key}'")
        return sorted(int(model.version) for model in found)

    if not versions():
        path = f"models/{key}"
        with tempfile.TemporaryDirectory() as scratch:
            (study.store / result["model"]).download(Path(scratch, "winner"))
            save(Path(scratch, "winner"), Path(scratch, "model"))
            client.log_artifacts(run_id, str(Path(scratch, "model")), path)
        try:
            client.create_registered_model(study.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
        tags = {RESULT: key, STUDY: study.attrs()["identity"]["id"], "paceline.winner": result["winner"]}
        client.create_model_version(study.name, source, run_id, tags)
    first, *repeats = versions()
    for repeat in repeats:  # from a request that arrived after it was given up
        client.delete_model_version(study.name, str(repeat))
    return f"models:/{study.name}/{first}"


def save(winner: Path, target: Path) -> None:
    """Wraps a folder that `Predictor.save` wrote, without importing torch."""
    schema = TypeAdapter(Schema).validate_python(json.loads((winner / "model.json").read_bytes())["schema"])
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "library", "paceline")
        shutil.copytree(paceline.models.__path__[0], package / "models", ignore=shutil.ignore_patterns("__pycache__"))
        (package / "__init__.py").touch()
        mlflow.pyfunc.save_model(
            target,
            python_model=str(Path(__file__).with_name("pyfunc_model.py")),
            artifacts={"winner": str(winner), "library": str(package.parent)},
            signature=_signature(schema),
            # A local version such as +cpu is on no public index.
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS],
        )


def _signature(schema: Schema) -> ModelSignature:
    if schema.columns:
        # As doubles, MLflow would refuse the whole numbers of the very table that the model was trained on.
        inputs = Columns([ColSpec(AnyType(), name) for name in schema.columns])
    else:  # rows may come with or without the training file's row numbers
        inputs = Columns([TensorSpec(np.dtype(np.float32), (-1, -1) if schema.skipped else (-1, *schema.input_shape))])
    if schema.multilabel:
        return ModelSignature(inputs, Columns([TensorSpec(np.dtype(np.int64), (-1, schema.outputs))]))
    if schema.regression:
        return ModelSignature(inputs, Columns([TensorSpec(np.dtype(np.float32), (-1, schema.targets))]))
    return ModelSignature(inputs, Columns([TensorSpec(np.dtype(np.array(schema.classes).dtype.type), (-1,))]))

"""Logs a study's winner as an MLflow model from code, and registers it."""

import json
import shutil
import tempfile
from pathlib import Path
from uuid import uuid4

import mlflow.pyfunc
import numpy as np
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.types import ColSpec, ParamSchema, ParamSpec, TensorSpec
from mlflow.types import Schema as Columns
from mlflow.types.schema import AnyType
from pydantic import TypeAdapter

import paceline.models
from paceline.models.data.dataset import Schema
from paceline.models.export import requirements
from paceline.search.storage.file_store import Store
from paceline.search.storage.record import Conclusion
from paceline.search.storage.scratch import scratch_folder
from paceline.search.studies import Study
from paceline.search.tracking.links import embedded_uri
from paceline.search.tracking.records import OWNER, RESULT, STUDY, describe_model

# What paceline.models imports in order to predict.
REQUIREMENTS = ("mlflow", "torch", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "filelock", "rich")


def register(client: MlflowClient, study: Study, result: Conclusion, key: str, run_id: str) -> str:
    """The models:/ address of this result's one version. `key` tells results apart."""
    identity = study.record().identity.id
    name = _own_name(client, study)

    def versions() -> list[ModelVersion]:
        found = client.search_model_versions(f"name = '{name}' and tags.`{RESULT}` = '{key}'")
        return sorted(found, key=lambda model: int(model.version))

    earlier = versions()
    source = str(earlier[0].source) if earlier else f"{client.get_run(run_id).info.artifact_uri}/models/{key}"
    files = get_artifact_repository(source, tracking_uri=client.tracking_uri)
    if not earlier or not files.list_artifacts():  # `mlflow gc` takes a deleted run's files, and leaves the version
        with scratch_folder() as scratch:
            (study.store / result.model).download(scratch / "winner")
            save(scratch / "winner", scratch / "model")
            files.log_artifacts(str(scratch / "model"))
    if not earlier:
        tags = {RESULT: key, STUDY: identity, "paceline.winner": result.winner}
        client.create_model_version(name, source, run_id, tags, description=describe_model(result.winner, result.best))
    first, *repeats = versions()
    for repeat in repeats:  # from a request that arrived after it was given up
        client.delete_model_version(name, repeat.version)
    return f"models:/{name}/{first.version}"


def _own_name(client: MlflowClient, study: Study) -> str:
    """The study's name, unless a model of that name is somebody else's: their `latest` must not become our winner.

    A model is ours if it was made from this store, which a deleted study of the same name may have done.
    """
    identity, store = study.record().identity.id, Store(study.store.root)
    if not store.get("id"):
        store.put("id", uuid4().hex.encode())
    owner = (store.get("id") or b"").decode()
    if client.search_registered_models(f"name = '{identity}'"):
        return identity
    if _create(client, study.name, owner) or (tags := client.get_registered_model(study.name).tags).get(OWNER) == owner:
        return study.name
    # Release 0.1.0 marked only the versions. In the local database, all of those are this user's own.
    makers = {model.tags.get(STUDY) for model in client.search_model_versions(f"name = '{study.name}'")}
    local = client.tracking_uri == embedded_uri() and OWNER not in tags
    if identity in makers or (local and makers and None not in makers):
        return study.name
    _create(client, identity, owner)
    return identity


def _create(client: MlflowClient, name: str, owner: str) -> bool:
    try:
        client.create_registered_model(name, {OWNER: owner})
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return False
    return True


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
            pip_requirements=[*dict.fromkeys([*map(requirements.pinned, REQUIREMENTS), *requirements.read(winner)])],
        )


def _signature(schema: Schema) -> ModelSignature:
    if schema.columns:
        # As doubles, MLflow would refuse the whole numbers of the very table that the model was trained on.
        inputs = Columns([ColSpec(AnyType(), name) for name in schema.columns])
    elif schema.encoding:
        inputs = Columns([ColSpec(AnyType()) for _ in schema.encoding])
    else:  # rows may come with or without the training file's row numbers
        inputs = Columns([TensorSpec(np.dtype(np.float32), (-1, -1) if schema.skipped else (-1, *schema.input_shape))])
    if schema.regression:
        return ModelSignature(inputs, Columns([TensorSpec(np.dtype(np.float32), (-1, schema.targets))]))
    labels = TensorSpec(np.dtype(np.array(schema.classes).dtype.type), (-1,))
    if schema.multilabel:
        labels = TensorSpec(np.dtype(np.int64), (-1, schema.outputs))
    return ModelSignature(inputs, Columns([labels]), ParamSchema([ParamSpec("proba", "boolean", False)]))

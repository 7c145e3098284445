"""What a study can be made of: data, models and presets."""

from fastapi import APIRouter, UploadFile

from paceline.api.http.problems import refusals
from paceline.api.http.schemas import InstalledModel, Upload
from paceline.api.http.service import Served
from paceline.api.http.uploads import keep_upload
from paceline.models import registry
from paceline.models.errors import InputError
from paceline.search.spec.parsing import PRESETS

router = APIRouter(tags=["catalogue"])


@router.post("/datasets", status_code=201, responses=refusals(400, 413, 422))
def upload_dataset(file: UploadFile, service: Served) -> Upload:
    """Checks and stores one file: a table, an `.npz`, LIBSVM text, or a zip of images or IDX files."""
    return keep_upload(service.studies.store, file.filename or "", file.file.read())


@router.get("/models")
def list_models() -> list[InstalledModel]:
    """The models that the service can run: the built-in ones and those that its operator installed."""
    return [_describe(name) for name in registry.installed()]


def _describe(name: str) -> InstalledModel:
    try:
        model = registry.find(name)
    except InputError as error:
        return InstalledModel(name=name, params={}, metrics=[], error=str(error))
    params = model.params.model_json_schema()["properties"]
    return InstalledModel(name=name, params=params, metrics=list(model.metrics), error=None)


@router.get("/presets")
def list_presets() -> dict[str, str]:
    """Each preset's spec as YAML, ready to edit and POST."""
    return {name: path.read_text(encoding="utf-8") for name, path in PRESETS.items()}

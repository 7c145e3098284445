"""What a study can be made of: data, models, presets and a draft of its spec."""

import json
from typing import Annotated

from fastapi import APIRouter, Body, Response, UploadFile

from paceline.api.http.drafts import parse_mapping, review
from paceline.api.http.forecasts import expected_seconds
from paceline.api.http.problems import refusals
from paceline.api.http.schemas import Draft, DraftRequest, Forecast, InstalledModel, Upload
from paceline.api.http.service import Served
from paceline.api.http.uploads import keep_upload
from paceline.models import registry
from paceline.models.errors import InputError
from paceline.search.spec.parsing import PRESETS
from paceline.search.spec.study_spec import parse_spec

router = APIRouter(tags=["catalogue"])


@router.post("/datasets", status_code=201, responses=refusals(400, 413, 422))
def upload_dataset(file: UploadFile, service: Served) -> Upload:
    """Checks and stores one file: a table, an `.npz`, LIBSVM text, or a zip of images or IDX files."""
    return keep_upload(service.studies.store, file.filename or "", file.file.read())


@router.post("/drafts", response_model=Draft, responses=refusals(400, 413, 422))
def review_draft(request: DraftRequest, service: Served) -> Response:
    """Applies changes to a spec's text, and says what it would run on which columns. Stores nothing."""
    # ASCII, because it may quote input that is not valid Unicode.
    return Response(json.dumps(review(request, service).model_dump()), media_type="application/json")


@router.post("/forecasts", responses=refusals(400, 413, 422))
def forecast(service: Served, text: Annotated[str, Body(embed=True, description="A spec")]) -> Forecast:
    """The study's expected time, from a few seconds of training. Only for a service that trains on its own cores."""
    return Forecast(seconds=expected_seconds(parse_spec(parse_mapping(text)), service))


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

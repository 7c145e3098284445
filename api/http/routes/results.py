"""What a study has produced: trials, plots, logs, and the winner with its predictions."""

import asyncio
import io
import json
import zipfile
from enum import StrEnum
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse, StreamingResponse

from paceline.api.http import rules
from paceline.api.http.predictions import predictions_csv
from paceline.api.http.problems import refusals
from paceline.api.http.schemas import TrialDetail, TrialPage
from paceline.api.http.service import Name, Served
from paceline.api.http.table import as_csv, columns, row
from paceline.search.plots import KINDS
from paceline.search.storage.file_store import Store
from paceline.search.storage.trials import TrialStateName
from paceline.search.studies import Study
from paceline.search.tracking import trial_run_id

PAGE, MAX_PAGE = 50, 1000  # trials

PlotKind = StrEnum("PlotKind", KINDS)  # type: ignore[misc]

router = APIRouter(prefix="/studies/{name}", tags=["results"], responses=refusals(404, 409, 422))


def _attachment(filename: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{filename}"'}


@router.get("/trials", response_model=TrialPage, responses={200: {"content": {"text/csv": {}}}})
async def list_trials(
    name: Name,
    request: Request,
    service: Served,
    sort: Annotated[
        str,
        Query(max_length=200, description="A column; a minus sign descends", examples=["value", "-params.eta"]),
    ] = "number",
    state: TrialStateName | None = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE, description=f"{PAGE} for JSON, and all for CSV")] = None,
    format: Annotated[Literal["json", "csv"] | None, Query(description="Or send `Accept: text/csv`")] = None,
) -> Response:
    """A page of trials, or all that match as CSV."""
    snapshot = await service.snapshots.get(name)
    trials = snapshot.select(sort, state)
    if format == "csv" or (format is None and request.headers.get("accept", "").startswith("text/csv")):
        lines = as_csv(trials[offset:][:limit], await asyncio.to_thread(columns, snapshot.trials))
        return StreamingResponse(lines, media_type="text/csv", headers=_attachment(f"{name}.csv"))
    rows = ", ".join(map(snapshot.row_json, trials[offset : offset + (limit or PAGE)]))
    page = f'{{"total": {len(trials)}, "offset": {offset}, "trials": [{rows}]}}'
    return Response(page, media_type="application/json")


@router.get("/trials/{number}", response_model=TrialDetail)
async def read_trial(name: Name, number: Annotated[int, Path(ge=0, examples=[0])], service: Served) -> Response:
    """One trial, with its learning curves and its MLflow run."""
    snapshot = await service.snapshots.get(name)
    if number >= len(snapshot.trials):
        raise HTTPException(404, f"study {name} has {len(snapshot.trials)} trials, numbered from 0")
    trial, run_id = snapshot.trials[number], await asyncio.to_thread(trial_run_id, snapshot.study, number)
    curve = await asyncio.to_thread(snapshot.curve, trial)
    detail = row(trial) | {"curve": curve, "mlflow_url": snapshot.run_url(run_id)}
    return Response(json.dumps(detail), media_type="application/json")


@router.get("/plots/{kind}")
async def read_plot(name: Name, kind: PlotKind, service: Served) -> Response:
    """A plotly figure, or null while there is nothing to draw."""
    return Response(await service.snapshots.plot(name, kind), media_type="application/json")


@router.get("/logs", response_class=PlainTextResponse)
async def read_logs(
    name: Name, service: Served, tail: Annotated[int | None, Query(ge=1, description="Only the last lines")] = None
) -> str:
    """The output of the last job that the service submitted for it. Empty for a study started elsewhere."""
    text = await asyncio.to_thread(service.dispatcher.logs, (await service.snapshots.get(name)).study)
    return "".join(text.splitlines(keepends=True)[-tail:]) if tail else text


@router.get("/model", response_class=Response, responses={200: {"content": {"application/zip": {}}}})
async def download_model(name: Name, service: Served) -> Response:
    """The winner's folder as a zip."""
    study = (await service.snapshots.get(name)).study
    archive = await asyncio.to_thread(lambda: _zip(_model_store(study)))
    return Response(archive, media_type="application/zip", headers=_attachment(f"{name}-model.zip"))


@router.post("/predict", response_class=Response, responses={200: {"content": {"text/csv": {}}}} | refusals(400, 413))
async def predict(
    name: Name,
    file: UploadFile,
    service: Served,
    proba: Annotated[bool, Query(description="Add a column with each class's probability")] = False,
) -> Response:
    """The stored model's answers for a file, as CSV: a header, then a row for each of the file's, in its order."""
    study = (await service.snapshots.get(name)).study

    def answer() -> bytes:
        store, origin = _model_store(study), study.record().origin
        rules.permit_code(study.spec)  # loading a model runs its code
        return predictions_csv(store, origin.reading.label if origin and origin.reading else [], file, proba)

    content = await asyncio.to_thread(answer)
    return Response(content, media_type="text/csv", headers=_attachment(f"{name}-predictions.csv"))


def _model_store(study: Study) -> Store:
    if not (store := study.model_store):
        raise HTTPException(404, f"study {study.name} has no model: it gets one when it finishes with a winner")
    if not store.names():
        raise HTTPException(503, "the model's files are not in the store; the service needs the nodes' PACELINE_STORE")
    return store


def _zip(store: Store) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in store.names():
            if (content := store.get(name)) is None:
                raise HTTPException(503, "the model changed while it was read; ask again")
            archive.writestr(name, content)
    return buffer.getvalue()

"""Starting, watching, stopping, resuming and deleting studies."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError

from paceline.api.http import rules
from paceline.api.http.admission import examine
from paceline.api.http.drafts import parse_mapping
from paceline.api.http.problems import refusals
from paceline.api.http.schemas import EXAMPLE_SPEC, Resumption, ServedSummary
from paceline.api.http.service import Name, Served, Service
from paceline.api.http.snapshots import LIFE, Snapshot
from paceline.search.spec.study_spec import SpecError, StudySpec, problems
from paceline.search.studies import UnknownStudy

KEEP_ALIVE = 15.0  # seconds of silence after which a stream gets a comment, so that proxies leave it open

router = APIRouter(prefix="/studies", tags=["studies"])

_ACCEPTED: dict[str, Any] = {"status_code": 202, "response_model": ServedSummary}


async def _accepted(service: Service, name: str) -> Response:
    snapshot = await service.snapshots.get(name, fresh=True)
    return Response(snapshot.body, 202, {"Location": f"/studies/{name}"}, "application/json")


def _takes(model: type[BaseModel], example: dict[str, Any], required: bool) -> dict[str, Any]:
    content = {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}, "example": example}
    return {
        "requestBody": {"required": required, "content": {"application/json": content, "application/yaml": content}}
    }


async def _body[M: BaseModel](request: Request, model: type[M]) -> M:
    """JSON if the content type says so. Anything else is read as YAML, which also serves curl's default type."""
    text, is_json = await request.body(), "json" in request.headers.get("content-type", "").lower()
    content = await asyncio.to_thread(parse_mapping, text, is_json)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise SpecError(*problems(error, model)) from None


@router.post("", responses=refusals(409, 413, 422), openapi_extra=_takes(StudySpec, EXAMPLE_SPEC, True), **_ACCEPTED)
async def start_study(
    request: Request,
    service: Served,
    new: Annotated[bool, Query(description="Refuse a name that is taken, even by the same spec")] = False,
) -> Response:
    """Checks a spec and its data, and queues its study. Repeating the request starts no second job."""
    spec = await _body(request, StudySpec)

    def start() -> None:
        # A repeat is compared with the stored spec, which already holds what the data had to say.
        repeat = any(study.name == spec.name and not study.is_void() for study in service.studies.all())
        service.dispatcher.start(spec if repeat else examine(spec, service).spec, only_new=new)

    await asyncio.to_thread(start)
    return await _accepted(service, spec.name)


@router.get("", response_model=list[ServedSummary])
async def list_studies(service: Served) -> Response:
    """Every study in the storage, however it was started, newest first."""
    bodies = [snapshot.body for snapshot in await service.snapshots.all()]
    return Response(b"[%b]" % b",".join(bodies), media_type="application/json")


@router.get("/{name}", response_model=ServedSummary, responses=refusals(404, 409, 422))
async def read_study(name: Name, service: Served) -> Response:
    """Its state, progress, rate, time left and best trial."""
    return Response((await service.snapshots.get(name)).body, media_type="application/json")


@router.delete("/{name}", status_code=204, responses=refusals(404, 409, 422))
async def delete_study(name: Name, service: Served) -> None:
    """Removes its trials, checkpoints and model. A study that has a driver must be stopped first."""
    await asyncio.to_thread(service.dispatcher.delete, (await service.snapshots.get(name, fresh=True)).study)
    service.snapshots.forget(name)


@router.post("/{name}/stop", responses=refusals(404, 409, 422), **_ACCEPTED)
async def stop_study(name: Name, service: Served) -> Response:
    """The trials in flight keep their last checkpoints. A study that has already ended stays as it is."""
    await asyncio.to_thread(service.dispatcher.stop, (await service.snapshots.get(name, fresh=True)).study)
    return await _accepted(service, name)


@router.post(
    "/{name}/resume",
    responses=refusals(404, 409, 413, 422),
    openapi_extra=_takes(Resumption, {"budget": {"trials": 128}}, False),
    **_ACCEPTED,
)
async def resume_study(name: Name, request: Request, service: Served) -> Response:
    """Queues a stopped or failed study again, or a finished one with a larger budget and perhaps wider ranges."""
    study = (await service.snapshots.get(name, fresh=True)).study
    changes = (await _body(request, Resumption)).model_dump(exclude_unset=True)

    def resume() -> None:
        rules.permit(study.spec, service.studies.store, sees_data_folder=service.sees_data_folder)
        rules.check_space(study.spec)
        service.dispatcher.resume(study, changes)

    await asyncio.to_thread(resume)
    return await _accepted(service, name)


@router.get(
    "/{name}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}} | refusals(404, 409, 422),
)
async def follow_study(name: Name, service: Served) -> StreamingResponse:
    """Server-sent events.

    `status` holds the summary, at once and after each change. `trial` holds each trial that ends from now on.
    `end` holds the last summary, and closes the stream.
    """
    events = _events(service, await service.snapshots.get(name))
    return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


async def _events(service: Service, snapshot: Snapshot) -> AsyncIterator[bytes]:
    def event(kind: bytes, data: bytes) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (kind, data)

    known, unfinished = len(snapshot.trials), [trial.number for trial in snapshot.trials if not trial.finished]
    last_body, last_sent = b"", time.monotonic()
    with suppress(UnknownStudy):
        while not service.closing.is_set():
            watched = [snapshot.trials[number] for number in unfinished] + snapshot.trials[known:]
            known, unfinished = len(snapshot.trials), [trial.number for trial in watched if not trial.finished]
            news = [event(b"trial", snapshot.row_json(trial).encode()) for trial in watched if trial.finished]
            if snapshot.body != last_body:
                news.append(event(b"status", snapshot.body))
            if news or time.monotonic() - last_sent > KEEP_ALIVE:
                yield b"".join(news) or b": waiting\n\n"
                last_body, last_sent = snapshot.body, time.monotonic()
            if not snapshot.active:
                yield event(b"end", snapshot.body)
                return
            await asyncio.sleep(LIFE)
            previous, snapshot = snapshot, await service.snapshots.get(snapshot.study.name)
            if snapshot.record.identity != previous.record.identity:
                return  # deleted, and its name used again

"""How the service says no: one shape of body, and one status for each kind of error."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from optuna.exceptions import StorageInternalError
from starlette.exceptions import HTTPException

from paceline.api.http.schemas import Refusal
from paceline.api.jobs.ray_jobs import ClusterError
from paceline.models.errors import InputError
from paceline.search.errors import Conflict, redact
from paceline.search.spec.study_spec import SpecError
from paceline.search.studies import UnknownStudy

MEANINGS = {
    400: "The body is malformed",
    401: "The token is missing or wrong",
    404: "There is no such study, trial or model",
    409: "The stored study does not allow this",
    413: "The body is past its limit",
    422: "Bad input: `problems` names each field and its cause",
    503: "The storage, the store or the Ray cluster does not answer",
}


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, for the OpenAPI schema."""
    return {status: {"model": Refusal, "description": MEANINGS[status]} for status in statuses}


def readable(message: str) -> str:
    """Without passwords, or the temporary folder in which this or another machine read an upload."""
    return re.sub(r"(?<![^\s'\"(])(/[^/\s]+)+/tmp\w{8}/", "", redact(message))


def refusal(
    status: int, detail: str, problems: Iterable[tuple[str, str]] = (), headers: Mapping[str, str] | None = None
) -> Response:
    body = {
        "detail": readable(detail),
        "problems": [{"field": field, "cause": readable(why)} for field, why in problems],
    }
    # ASCII, because a message may quote input that is not valid Unicode.
    return Response(json.dumps(body), status, headers, "application/json")


async def _answer(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return refusal(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            found = [(".".join(map(str, item["loc"][1:])) or "body", item["msg"]) for item in error.errors()]
            return refusal(422, str(SpecError(*found)), found)
        case UnknownStudy():
            return refusal(404, str(error))
        case Conflict():
            return refusal(409, str(error))
        case SpecError():
            return refusal(422, str(error), error.problems)
        case InputError():
            return refusal(422, str(error), re.findall(r"(?s)\A([\w.]+): (.*)", str(error)))
        case StorageInternalError():
            return refusal(503, f"the storage does not answer: {getattr(error.__cause__, 'orig', error)}")
        case _:
            return refusal(503, str(error))


def answer_errors(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, InputError, StorageInternalError, ClusterError, OSError):
        app.add_exception_handler(kind, _answer)

"""Puts the routes, the page and the guard together."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.api.http.guard import Guard, is_public
from paceline.api.http.metrics import Scrape, Timed, request_histogram
from paceline.api.http.problems import answer_errors, refusals
from paceline.api.http.routes import catalogue, results, studies
from paceline.api.http.schemas import Health, Links, Resumption
from paceline.api.http.service import Service
from paceline.search.spec.study_spec import StudySpec

PAGE = Path(__file__).parents[1] / "page"

# Plotly writes inline styles.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
]


class _Headed:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def headed_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = b"no-cache" if is_public(scope["path"]) else b"no-store"
                message["headers"] = [*message["headers"], *_HEADERS, (b"cache-control", caching)]
            await send(message)

        await self._app(scope, receive, headed_send)


def create_app(service: Service, token: str) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(docs_url=None, redoc_url=None, generate_unique_id_function=lambda route: route.name)
    app.state.service, requests = service, request_histogram()
    for routes in (studies, results, catalogue):
        app.include_router(routes.router, responses=refusals(401, 503))

    @app.get("/healthz", tags=["service"], openapi_extra={"security": []})
    async def health() -> Health:
        """Answers while the service is up, whatever the state of Ray, MLflow and the storage."""
        return Health()

    @app.get("/links", tags=["service"], responses=refusals(401))
    async def links() -> Links:
        """Where a browser finds the MLflow UI."""
        return Links(mlflow=service.mlflow_url)

    @app.get("/metrics", tags=["service"], response_class=PlainTextResponse, responses=refusals(401, 503))
    async def metrics() -> Response:
        """For Prometheus."""
        summaries = [snapshot.summary for snapshot in await service.snapshots.all()]
        return Response(Scrape(summaries, requests).text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    plotly_files = StaticFiles(packages=[("plotly", "package_data")])

    @app.get("/static/plotly.js", include_in_schema=False)
    async def plotly(request: Request) -> Response:
        return await plotly_files.get_response("plotly.min.js", request.scope)  # 304 lets a browser keep it compiled

    app.mount("/static", StaticFiles(directory=PAGE), name="static")
    answer_errors(app)
    app.add_middleware(Guard, token=token)
    app.add_middleware(_Headed)
    app.add_middleware(Timed, histogram=requests)
    app.openapi = lambda: _openapi(app)  # type: ignore[method-assign]
    return app


def _openapi(app: FastAPI) -> dict[str, Any]:
    """FastAPI sees neither the bodies that may be JSON or YAML, nor the guard."""
    schema = get_openapi(
        title="paceline", version=version("paceline"), summary="Hyperparameter search on Ray Tune", routes=app.routes
    )
    for model in (StudySpec, Resumption):
        body = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schema["components"]["schemas"] |= body.pop("$defs") | {model.__name__: body}
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return schema | {"security": [{"token": []}]}

"""MLflow's own server application in one process, on loopback, without its job runners.

MLflow trusts any page on any port of localhost, and its assistant can run commands. Both are closed here.
"""

import os
import threading
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.api.embedded.resident import reside
from paceline.api.listening import listen
from paceline.models.errors import InputError
from paceline.models.home import home
from paceline.search.tracking import tracking_uri

PORT = 5000
_CLOSED = ("/mlflow/assistant", "/gateway")
# MLflow's page keeps these in the browser. Left unset, it opens its GenAI view and the panel of its assistant.
_FIRST_VISIT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
</script>"""


class OwnPagesOnly:
    """MLflow itself checks the Host header, which stops a site that points its name at loopback."""

    def __init__(self, app: ASGIApp, page: str) -> None:
        self._app, self._page = app, page.replace("</head>", f"{_FIRST_VISIT}</head>")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            foreign = "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host")
            if foreign or any(part in scope["path"] and "/artifacts/" not in scope["path"] for part in _CLOSED):
                return await PlainTextResponse("Refused by paceline", 403)(scope, receive, send)
            if scope["path"] == "/":
                return await HTMLResponse(self._page, headers={"X-Frame-Options": "SAMEORIGIN"})(scope, receive, send)
        await self._app(scope, receive, send)


def main() -> None:
    try:
        listener = listen("127.0.0.1", PORT)
    except InputError:
        listener = listen("127.0.0.1", 0)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def leave_when_unneeded() -> None:
        reside("mlflow_ui", address, threading.Event())
        os._exit(0)

    # Announced at once: requests wait on the socket while MLflow is imported.
    threading.Thread(target=leave_when_unneeded, daemon=True).start()
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    from mlflow.server import app, constants

    from paceline.search.tracking.client import connect

    connect(tracking_uri())  # creates the database, in turn with any mirror
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = tracking_uri()
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = str(home() / "mlruns")
    from mlflow.server.fastapi_app import create_fastapi_app

    page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
    config = uvicorn.Config(OwnPagesOnly(create_fastapi_app(), page), log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()

"""`paceline serve`: the API and its page, with a local Ray head and MLflow UI unless others are configured."""

import gc
import os
import shlex
import signal
import socket
import sys
import threading
from types import FrameType

import psutil
import uvicorn

from paceline.api.background import keep_dispatching, keep_mirroring
from paceline.api.embedded.resident import StartError, kill
from paceline.api.embedded.servers import Servers, running_servers
from paceline.api.http.app import create_app
from paceline.api.http.guard import service_token, token_file
from paceline.api.http.service import Service
from paceline.api.jobs.ray_jobs import ClusterError
from paceline.api.listening import listen
from paceline.search import plots
from paceline.search.errors import redact
from paceline.search.studies import Studies


class _Server(uvicorn.Server):
    def __init__(self, service: Service, servers: Servers, token: str) -> None:
        app = create_app(service, token)
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=5))
        self._closing, self._head, self._ui = service.closing, servers.head, servers.ui

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own would raise the signal again, before the studies have stopped."""
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0 and self._ui and not self._ui.alive:
            print(f"paceline: the MLflow UI died, and studies go on without it; see {self._ui.log}", file=sys.stderr)
            self._ui = None
        if await super().on_tick(counter) or (counter % 10 == 0 and self._head and not self._head.alive):
            self._closing.set()  # ends the event streams, which would hold up the shutdown
        return self._closing.is_set()


def serve(host: str, port: int) -> int:
    """Runs until SIGINT or SIGTERM, and returns the exit status. Raises `InputError` for a bad setting."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a start that is cut short cleans up too
    loading = threading.Thread(target=plots.preload)
    try:
        with listen(host, port) as listener:
            token, studies = service_token(), Studies()
            loading.start()  # while Ray starts
            with running_servers() as servers:
                loading.join()
                return _run(listener, host, token, studies, servers)
    except KeyboardInterrupt:
        return 0
    except StartError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 1
    finally:
        kill(psutil.Process().children(recursive=True))  # a mirror that was catching up


def _run(listener: socket.socket, host: str, token: str, studies: Studies, servers: Servers) -> int:
    local = servers.head is not None
    service = Service(studies, servers.jobs, servers.mlflow_url, sees_data_folder=local, trains_here=local)
    server = _Server(service, servers, token)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    dispatching = threading.Thread(target=keep_dispatching, args=[service], daemon=True)
    dispatching.start()
    threading.Thread(target=keep_mirroring, args=[service], daemon=True).start()
    gc.freeze()  # a full collection would otherwise walk every stored trial while requests wait
    sys.setswitchinterval(0.0005)  # likewise a thread that draws a plot
    print(_banner(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", servers), flush=True)
    server.run([listener])

    service.closing.set()
    service.dispatcher.changed.set()
    dispatching.join()
    if not servers.head:
        return 0
    if not servers.head.alive:
        print(f"paceline: the local Ray head died; see {servers.head.log}", file=sys.stderr)
        return 1
    print("Stopping running studies and the local Ray head", file=sys.stderr, flush=True)
    try:
        service.dispatcher.drain()
    except ClusterError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 1
    return 0


def _banner(url: str, servers: Servers) -> str:
    """Says where the tokens are, never what they are: this may end up in a log."""
    given = bool(os.environ.get("PACELINE_TOKEN", "").strip())
    token = "$PACELINE_TOKEN" if given else f"$(cat {shlex.quote(str(token_file()))})"
    lines = [
        f"API and page   {url}",
        f"Ray            {redact(servers.jobs.address)}",
        f"MLflow         {redact(servers.mlflow_url or 'no UI; give its address in PACELINE_MLFLOW_URL')}",
        f"Token          {'in PACELINE_TOKEN' if given else token_file()}",
        "",
        "Start a study:",
        f'  curl {url}/studies -H "Authorization: Bearer {token}" --data-binary '
        "'{name: first, data: digits, params: {eta: {low: 0.01, high: 0.5, log: true}, depth: 8, epochs: 8}, "
        "budget: {trials: 16}}'",
    ]
    if servers.head_token:
        token = shlex.quote(str(servers.head_token))
        ray = f"RAY_AUTH_TOKEN_PATH={token} ray job submit --address {servers.jobs.address}"
        lines += ["Or:", f"  {ray} -- paceline run digits"]
    return "\n".join(lines)

"""Finds the Ray cluster and the MLflow UI that are configured, and runs those that are not."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from filelock import Timeout

from paceline.api.embedded.resident import Resident, folder, service_lock
from paceline.api.http.guard import kept_token
from paceline.api.jobs.ray_jobs import STOP_WAIT, RayJobs, ray_token
from paceline.models.errors import InputError
from paceline.models.home import home
from paceline.search.cluster.connection import private_environment
from paceline.search.errors import redact
from paceline.search.tracking import tracking_uri

_NOT_INHERITED = ("PACELINE_TOKEN", "RAY_AUTH_TOKEN")


@dataclass(frozen=True)
class Servers:
    jobs: RayJobs
    mlflow_url: str | None  # for browsers
    ui: Resident | None  # MLflow's, if it is local
    head: Resident | None = None  # likewise Ray's
    head_token: Path | None = None


@contextmanager
def running_servers() -> Iterator[Servers]:
    address, tracking = os.environ.get("RAY_ADDRESS"), urlsplit(tracking_uri())
    if address and not address.startswith(("http://", "https://")):
        raise InputError(f"RAY_ADDRESS: give the Jobs API's address, such as http://head:8265, not {redact(address)}")
    mlflow_url = os.environ.get("PACELINE_MLFLOW_URL", "").rstrip("/") or None
    if not mlflow_url and tracking.scheme in ("http", "https"):
        mlflow_url = f"{tracking.scheme}://{tracking.netloc.rpartition('@')[2]}{tracking.path}".rstrip("/")
    runs_ui = tracking.scheme == "sqlite"

    with ExitStack() as ending:

        def resident(name: str, variables: dict[str, str]) -> Resident:
            inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
            started = Resident(name, inherited | {"PACELINE_HOME": str(home())} | variables)
            ending.callback(started.end)
            return started

        if runs_ui or not address:
            try:
                ending.enter_context(service_lock().acquire(timeout=2))
            except Timeout:
                raise InputError(f"another `paceline serve` uses {home()}; stop it, or set PACELINE_HOME") from None
        if ui := resident("mlflow_ui", {}) if runs_ui else None:
            mlflow_url = mlflow_url or ui.address()
        if address:
            yield Servers(RayJobs(address, ray_token()), mlflow_url, ui)
            return
        token_file = folder() / "ray-token"
        token = kept_token(token_file)
        variables = private_environment(folder() / "ray") | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token_file),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
            "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_WAIT),
        }
        head = resident("ray_head", variables)
        yield Servers(RayJobs(head.address(), token, sys.executable), mlflow_url, ui, head, token_file)

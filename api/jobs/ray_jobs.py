"""The service's end of the Ray Jobs REST API. Unlike Ray's own client, it has time limits and does not import Ray."""

import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

from paceline.search.errors import redact

TIMEOUT = 15.0  # seconds for one request
STOP_WAIT = 30  # seconds that a driver gets between SIGTERM and SIGKILL


class ClusterError(Exception):
    """The cluster did not answer, or refused."""


@dataclass(frozen=True)
class Job:
    id: str
    status: str  # PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED
    message: str
    exit_code: int | None

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> Job:
        return cls(details["submission_id"], details["status"], details["message"] or "", details["driver_exit_code"])

    @property
    def alive(self) -> bool:
        return self.status in ("PENDING", "RUNNING")


def ray_token() -> str | None:
    """The token that Ray's own tools would send."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    return os.environ.get("RAY_AUTH_TOKEN") or (file.read_text().strip() if file.is_file() else None)


class RayJobs:
    def __init__(self, address: str, token: str | None, python: str = "python") -> None:
        """`python` is the interpreter on the cluster's head."""
        self.address, self.token, self._python = address.rstrip("/"), token, python

    def submit(self, job_id: str, module: str, variables: Mapping[str, str]) -> None:
        """Starts `python -m module`, unless a job of this id exists. Whoever can list jobs can read `variables`."""
        body = {
            "entrypoint": shlex.join([self._python, "-P", "-m", module]),
            "submission_id": job_id,
            "runtime_env": {"env_vars": dict(variables)},
        }
        try:
            self._call("POST", "jobs/", body)
        except ClusterError:
            if not self.find(job_id):
                raise

    def find(self, job_id: str) -> Job | None:
        details = self._call("GET", f"jobs/{job_id}")
        return Job.of(details) if details else None

    def alive(self) -> list[Job]:
        """Everyone's jobs that have not ended."""
        jobs = (Job.of(details) for details in self._call("GET", "jobs/") or () if details["submission_id"])
        return [job for job in jobs if job.alive]

    def logs(self, job_id: str) -> str:
        return (self._call("GET", f"jobs/{job_id}/logs") or {}).get("logs", "")

    def stop(self, *job_ids: str) -> None:
        """Returns once they have ended."""
        for job_id in job_ids:
            self._call("POST", f"jobs/{job_id}/stop")
        deadline = time.monotonic() + STOP_WAIT + 5
        for job_id in job_ids:
            while (job := self.find(job_id)) and job.alive:
                if time.monotonic() > deadline:
                    raise ClusterError(f"Ray job {job_id} was asked to stop, but still runs")
                time.sleep(0.2)

    def hide_token(self, text: str) -> str:
        return text.replace(self.token, "***") if self.token else text

    def _call(self, method: str, path: str, body: Any = None) -> Any:
        """The answer, or None for a job that the cluster does not know."""
        cluster = f"the Ray cluster at {redact(self.address)}"
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            with requests.Session() as session:
                session.trust_env = self.address.startswith("https")  # no proxy gets to see a token in the clear
                url = f"{self.address}/api/{path}"
                response = session.request(method, url, json=body, headers=headers, timeout=TIMEOUT)
            if response.ok:
                return response.json()
        except requests.RequestException as error:
            raise ClusterError(f"{cluster} does not answer ({type(error).__name__})") from None
        if response.status_code == 404 and path != "jobs/":
            return None
        if response.status_code in (401, 403):
            raise ClusterError(f"{cluster} refuses the service; check RAY_AUTH_TOKEN and RAY_AUTH_MODE")
        last_line = response.text.strip().rpartition("\n")[2]
        raise ClusterError(f"{cluster} answered {response.status_code}: {last_line:.200}")

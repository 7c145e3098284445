"""The API in this process, over a stand-in for Ray's Jobs API that runs nothing, so that tests can end jobs at will."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import uvicorn

from paceline.api.http.app import create_app
from paceline.api.http.service import Service
from paceline.api.jobs.ray_jobs import RayJobs
from paceline.api.listening import listen
from paceline.search.studies import Studies

TOKEN, RAY_TOKEN = "the-token", "rays-token"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}
SPEC = {"name": "demo", "data": "digits", "params": {"eta": {"low": 0.01, "high": 0.5}}, "budget": {"trials": 4}}


class Cluster(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.jobs, self.refusal, self.url = {}, None, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def started(self):
        return [job["runtime_env"]["env_vars"]["PACELINE_STUDY"] for job in self.jobs.values()]

    def end(self, name, status, exit_code=None, message="", logs=""):
        job = next(job for key, job in reversed(self.jobs.items()) if key.startswith(f"paceline-{name}-"))
        job.update(status=status, driver_exit_code=exit_code, message=message, logs=logs)

    def answer(self, method, path, body):
        if self.refusal:
            return self.refusal, "refused"
        job_id, _, action = path.removeprefix("/api/jobs/").partition("/")
        if not job_id and method == "GET":
            return 200, list(self.jobs.values())
        if not job_id:
            job = body | {"status": "RUNNING", "message": None, "driver_exit_code": None, "logs": ""}
            return (200, {}) if self.jobs.setdefault(body["submission_id"], job) is job else (500, "already exists")
        if job_id not in self.jobs:
            return 404, "does not exist"
        if action == "stop" and self.jobs[job_id]["status"] == "RUNNING":
            self.jobs[job_id]["status"] = "STOPPED"
        return 200, self.jobs[job_id]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        assert self.headers["authorization"] == f"Bearer {RAY_TOKEN}"
        status, answer = self.server.answer(self.command, self.path, body and json.loads(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


def new_service(cluster):
    """As after a restart: it knows only what is stored."""
    return Service(Studies(), RayJobs(cluster.url, RAY_TOKEN), "http://mlflow.test", sees_data_folder=True)


@contextmanager
def listening(service):
    """Yields the address."""
    server = uvicorn.Server(uvicorn.Config(create_app(service, TOKEN), log_config=None, access_log=False))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            service.closing.set()
            server.should_exit = True
            thread.join()

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress

import mlflow
import psutil
import pytest
from filelock import FileLock
from mlflow import MlflowClient

from paceline.search.tracking import MirrorProcess, tracking_uri, trial_run_id
from paceline.search.tracking.client import connect
from tests.search import written
from tests.search.tracking.mirrored import assert_agree, finish

pytestmark = pytest.mark.cluster


def wait_for(condition, study=None):
    """Keeps up the heartbeat of a running study meanwhile."""
    end = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < end
        if study:
            written.set_state(study, "running")
        time.sleep(0.1)


class Server:
    """MLflow's own application, in one process."""

    def __init__(self, folder, database):
        self._settings = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{database}",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.process = None

    def start(self, study):
        command = [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app", "--port", str(self.port)]
        self.process = subprocess.Popen([*command, "--no-access-log"], env=os.environ | self._settings)
        wait_for(self._answers, study)

    def _answers(self):
        with suppress(OSError):
            return urllib.request.urlopen(
                f"http://127.0.0.1:{self.port}/api/2.0/mlflow/experiments/get?experiment_id=0"
            )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture
def server(client, home, tmp_path, monkeypatch):
    server = Server(tmp_path / "artifacts", home / "mlflow.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{server.port}")
    yield server
    server.kill()


def test_studies_mirror_at_once_into_a_new_database_and_leave_no_other_trace(tmp_path, monkeypatch, capfd):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    studies = [written.admit(name) for name in ("one", "two")]
    for study in studies:
        written.add(study)
        written.set_state(study, "finished")
    mirrors = [MirrorProcess(study.name) for study in studies]
    assert [mirror.finish(None) for mirror in mirrors] == [None, None]
    assert capfd.readouterr() == ("", "") and not list((tmp_path / "work").iterdir())
    for study in studies:
        assert_agree(connect(tracking_uri()), study)
        assert study.attrs()["mlflow"]["caught_up"]


def test_the_mirror_outlives_signals_and_a_killed_server(server, digits):
    study = written.admit()
    written.set_state(study, "running")
    mirror = MirrorProcess("demo")
    for number in (signal.SIGINT, signal.SIGTERM):
        mirror._process.send_signal(number)
    server.start(study)
    waiting = written.start(study)
    for _ in range(12):
        written.add(study)
    wait_for(lambda: trial_run_id(study, waiting), study)
    kept = trial_run_id(study, waiting)
    client = MlflowClient(tracking_uri())
    for _ in range(12):
        written.add(study, "pruned")
    wait_for(lambda: len(client.search_runs([study.attrs()["mlflow"]["experiment_id"]])) > 15, study)
    server.kill()  # in the middle of writing
    written.end(study, waiting)
    written.start(study)
    server.start(study)
    assert mirror._process.poll() is None
    finish(study, digits, "model")
    assert mirror.finish(None) is None
    parent, runs = assert_agree(client, study)
    assert runs[waiting].info.run_id == kept
    assert mlflow.artifacts.load_text(f"{parent.info.artifact_uri}/plots.html").count('class="plotly-graph-div"') == 6
    predictor, _, test = digits
    model = mlflow.pyfunc.load_model(study.attrs()["mlflow"]["model"])
    assert model.predict(test.x.astype("float32")).tolist() == predictor.predict(test.x).tolist()


def test_a_total_outage_is_reported_without_the_password_and_made_up_for_later(server, client, monkeypatch):
    study = written.admit()
    written.add(study)
    written.set_state(study, "stopped")
    reason = MirrorProcess("demo").finish(None)
    assert "refused" in reason and f"me:***@127.0.0.1:{server.port}" in reason and "hunter2" not in reason
    assert study.attrs()["mlflow"] == {"experiment_id": None, "run_id": None, "model": None, "caught_up": False}

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    mirror = MirrorProcess("demo")
    killed = mirror._process
    killed.kill()
    wait_for(lambda: mirror._process is not killed)
    assert mirror.finish(180) is None
    assert_agree(client, study)


def test_a_timeout_ends_the_process_and_an_unknown_study_is_named():
    written.admit()
    mirror = MirrorProcess("demo")
    assert mirror.finish(0.01) == "the mirror ran out of time" and mirror._process.poll() is not None
    assert "did you mean demo?" in MirrorProcess("demo2").finish(None)


def test_a_stop_ends_an_unlimited_wait(home, monkeypatch):
    monkeypatch.setattr("paceline.search.tracking.process.STALL", math.inf)
    study, stop = written.admit(), threading.Event()
    with FileLock(home / "locks" / f"{study.attrs()['identity']['id']}.mirror"):  # as another mirror would hold it
        threading.Timer(0.2, stop.set).start()
        mirror = MirrorProcess("demo")
        assert mirror.finish(None, stop) == "the mirror ran out of time"


def test_the_mirror_ends_with_its_parent_which_never_imports_mlflow(client):
    study = written.admit()
    code = """
import sys, time
from paceline.search.tracking import MirrorProcess
mirror = MirrorProcess("demo")
print(mirror._process.pid, "mlflow" in sys.modules, flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE) as parent:
        try:
            pid, imported = parent.stdout.readline().split()
            child = psutil.Process(int(pid))
            wait_for(lambda: "mlflow" in study.attrs())
            assert imported == b"False" and child.nice() >= min(19, psutil.Process().nice() + 5)
        finally:
            parent.kill()

    def ended():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(ended)

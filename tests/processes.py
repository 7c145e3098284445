"""Real `paceline run` and MLflow processes, for tests and benchmarks that watch and kill them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from paceline.search.studies import Studies, UnknownStudy
from paceline.search.tracking import tracking_uri

PACELINE = [sys.executable, "-m", "paceline"]
# Each worker takes seconds to start, and on a busy machine its threads would wait for one another.
ONE_WORKER = {"workers": 1, "threads": 1, "device": "cpu"}


def tiny_spec(params=(), **changes):
    searched = {"eta": {"low": 0.02, "high": 0.3, "log": True}, "p_s": {"low": 0, "high": 1}}
    fixed = {"depth": 4, "width": 4, "dense": 16, "epochs": 3}
    base = {"name": "tiny", "data": "digits", "budget": {"trials": 4}, "confirm": {"top": 2, "seeds": 2}}
    return base | {"pruner": "none", "params": searched | fixed | dict(params)} | changes


def until(condition, seconds=180):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(UnknownStudy):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"still false after {seconds} s: line {condition.__code__.co_firstlineno}"
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def paceline(*arguments, **options):
    return subprocess.run([*PACELINE, *map(str, arguments)], capture_output=True, text=True, **options)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Child:
    """A process and all that it starts. Leaving the `with` block kills what is left of them."""

    def __init__(self, command, **options):
        self._out, self._err = tempfile.TemporaryFile("w+"), tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = psutil.Popen(command, stdout=self._out, stderr=self._err, start_new_session=True, **options)
        self.seen = {self.process}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        print(self.stderr[-3000:] if error[0] else "", end="")
        self._out.close()
        self._err.close()

    def family(self, title=""):
        """The live processes whose command line holds `title`."""
        with suppress(psutil.NoSuchProcess):
            self.seen.update(self.process.children(recursive=True))
        found = []
        for process in sorted(filter(alive, self.seen), key=lambda process: process.pid):
            with suppress(psutil.NoSuchProcess):
                found += [process] * (title in " ".join(process.cmdline()))
        return found

    def kill(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return os.pread(self._out.fileno(), 2**24, 0).decode()

    @property
    def stderr(self):
        return os.pread(self._err.fileno(), 2**24, 0).decode()


class Run(Child):
    def __init__(self, spec, folder, prefix=()):
        file = folder / f"{spec['name']}.json"
        file.write_text(json.dumps(spec))
        super().__init__([*prefix, *PACELINE, "run", str(file), "--json"])
        self.name, self._studies = spec["name"], Studies()

    @property
    def study(self):
        return self._studies.get(self.name)

    def training(self):
        """Whether this very process is driving workers."""
        status = self.study.status()
        return status.driver and status.driver.pid == self.process.pid and status.state == "running"

    def result(self, status=0):
        assert self.process.wait(360) == status and self.stdout, self.stderr
        return json.loads(self.stdout)


def mlflow_server(folder, port):
    store = f"--backend-store-uri=sqlite:///{folder}/server.db", f"--artifacts-destination={folder}/artifacts"
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    command = [sys.executable, "-m", "mlflow", "server", f"--port={port}", "--workers=1", *store]
    return Child(command, cwd=folder, env=os.environ | settings)


def mlflow_client():
    from mlflow import MlflowClient

    return MlflowClient(tracking_uri(), tracking_uri())


def assert_mirrored(study):
    """One parent run, and one run for each trial with its status and its whole curve."""
    client, trials = mlflow_client(), study.trials()
    runs = client.search_runs([study.attrs()["mlflow"]["experiment_id"]], max_results=50_000)
    nested = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    nested.sort(key=lambda run: int(run.data.tags["paceline.trial"]))
    assert len(runs) == len(nested) + 1 == len(trials) + 1
    assert "RUNNING" not in {run.info.status for run in runs}
    statuses = {"COMPLETE": "FINISHED", "PRUNED": "KILLED", "FAIL": "FAILED", "WAITING": "SCHEDULED"}
    for run, trial, frozen in zip(nested, trials, study.optuna().trials, strict=True):
        assert (run.info.status, run.data.tags["paceline.state"]) == (statuses[frozen.state.name], trial.state)
        if trial.state in ("complete", "pruned"):
            history = sorted(client.get_metric_history(run.info.run_id, "val_loss"), key=lambda metric: metric.step)
            assert [metric.value for metric in history] == trial.curve["val_loss"]

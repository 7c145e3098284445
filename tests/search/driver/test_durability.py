"""Faults, on real processes."""

import errno
import os
import signal
import subprocess

import pytest

from paceline.search.worker.checkpoints import Checkpoint
from tests.benchmarks.faults import inject
from tests.processes import ONE_WORKER, Run, assert_mirrored, free_port, paceline, tiny_spec, until

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("database")]


def saved_epochs(run):
    saved = Checkpoint.unpack((run.study.store / "checkpoints").get("trial-0"))
    return len(saved.curve) if saved else 0


def test_study_comes_out_whole_from_random_kills(tmp_path):
    chaos = inject(tmp_path, faults=5, seed=1, trials=4, epochs=90, built_in=True)
    assert chaos.kills == {"worker": 2, "driver": 1, "node": 1, "mlflow": 1}


def test_stopped_study_leaves_nothing_running_and_goes_on_from_its_checkpoint(tmp_path):
    spec = tiny_spec({"epochs": 200}, budget={"trials": 1, "time": 3600}, confirm="none", resources=ONE_WORKER)
    with Run(spec, tmp_path) as first:
        until(lambda: saved_epochs(first))
        first.family("ray::Worker")[0].suspend()  # an epoch that never ends must not hold up the stop
        second = paceline("run", tmp_path / "tiny.json")
        assert (second.returncode, "already running" in second.stderr) == (2, True)
        until(lambda: (first.study.store / "mlflow").names())
        os.killpg(first.process.pid, signal.SIGINT)  # as Ctrl-C does
        stopped = first.result(130)
        assert (stopped["state"], stopped["counts"]["running"], stopped["counts"]["waiting"]) == ("stopped", 0, 1)
        until(lambda: not first.family(), 30)
    assert_mirrored(first.study)
    saved, searched = saved_epochs(first), first.study.status().searched

    with Run(spec, tmp_path) as resumed:
        until(resumed.training)
        assert resumed.study.status().searched - searched < 3  # its start-up alone took longer
        summary = resumed.result()
    assert summary["epochs"] - stopped["epochs"] == 200 - saved
    assert_mirrored(resumed.study)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.needs_program("mount")
def test_full_disk_and_absent_mlflow_are_named_and_the_study_resumes(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("PACELINE_STORE", str(small_disk))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    (small_disk / "ballast").write_bytes(bytes(2**20 - 8192))
    spec = tiny_spec(confirm={"top": 1, "seeds": 1}, resources=ONE_WORKER)
    with Run(spec, tmp_path) as full:
        summary = full.result(1)
        assert "Traceback" not in full.stderr and "MLflow is behind" in full.stderr
    assert summary["state"] == "failed" and os.strerror(errno.ENOSPC) in summary["reason"]
    ended = [trial for trial in full.study.trials() if trial.finished]  # all, unless a checkpoint fell due first

    (small_disk / "ballast").unlink()
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with Run(spec, tmp_path) as resumed:
        assert resumed.result()["best"]["test_error"]["seeds"] == 1
    trials = resumed.study.trials()
    assert [trial.state for trial in trials] == ["complete"] * 4 and all(trial in trials for trial in ended)
    assert_mirrored(resumed.study)

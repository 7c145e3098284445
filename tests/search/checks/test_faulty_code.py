"""A user's code that crashes or hangs, on real processes."""

import json
import signal
import tempfile
from pathlib import Path

import pytest

from paceline.search.worker.checkpoints import Checkpoint
from tests.benchmarks import faulty_net
from tests.processes import ONE_WORKER, Run, paceline, until

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("database")]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("PACELINE_STALL_SECONDS", "4")


def spec_of(dropout, **changes):
    params = {"dropout": dropout, "epochs": 2, "batch_size": 512}
    base = {"name": "faulty", "model": f"{faulty_net.__file__}:Net", "data": "digits", "params": params}
    return base | {"confirm": {"top": 1, "seeds": 1}, "resources": ONE_WORKER} | changes


def test_crash_and_hang_each_fail_their_own_trial_with_the_place_and_no_other(tmp_path, monkeypatch):
    rates = [0.1, faulty_net.CRASHING, 0.2, faulty_net.HANGING, 0.4]
    spec = spec_of({"low": 0, "high": 0.5}, enqueue=[{"dropout": rate} for rate in rates], budget={"trials": 5})
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setenv("TMPDIR", scratch)
        with Run(spec, tmp_path) as run:
            assert run.result()["has_model"]
        assert not [path for path in Path(scratch).iterdir() if path.name.startswith(("ray", "paceline"))]
    trials = run.study.trials()
    assert [trial.state for trial in trials] == ["complete", "failed", "complete", "failed", "complete"]
    assert "crashed: Segmentation fault" in trials[1].reason and "it stalled for" in trials[3].reason
    assert all("faulty_net.py, line" in trial.reason and not trial.retry for trial in trials[1::2])


@pytest.mark.parametrize(
    ("rate", "cause"), [(faulty_net.CRASHING, "Segmentation fault"), (faulty_net.HANGING, "stalled")]
)
def test_network_that_never_works_is_refused_with_the_place(tmp_path, rate, cause):
    (tmp_path / "study.json").write_text(json.dumps(spec_of(rate)))
    done = paceline("run", tmp_path / "study.json")
    assert done.returncode == 2 and cause in done.stderr and "faulty_net.py, line" in done.stderr


def test_start_up_check_that_hangs_can_be_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_STALL_SECONDS", "1000")
    with Run(spec_of(faulty_net.HANGING), tmp_path) as run:
        until(lambda: run.family("user_process"))
        run.process.send_signal(signal.SIGTERM)
        assert run.process.wait(20) == 130
        until(lambda: not run.family(), 20)


def test_frozen_worker_is_replaced_and_a_damaged_checkpoint_restarts_its_trial(tmp_path):
    spec = spec_of(0.1, budget={"trials": 1}, confirm="none")
    spec["params"]["epochs"] = 40
    with Run(spec, tmp_path) as run:
        store = until(lambda: run.study.store / "checkpoints")
        until(lambda: Checkpoint.unpack(store.get("trial-0")))
        (worker,) = run.family("ray::Worker")
        worker.suspend()
        content = store.get("trial-0")
        store.put("trial-0", content[:-3000] + bytes(1000) + content[-2000:])
        summary = run.result()
        assert "it was silent for 12 seconds" in run.stderr and worker not in run.family()
    assert summary["counts"]["complete"] == 1 and summary["epochs"] > 40
    assert any("damaged checkpoint" in note for note in summary["notes"])

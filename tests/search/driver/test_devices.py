"""Whole studies on a Ray that offers a GPU, and the commands that look before a study runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.models.data.loading import load
from paceline.models.sresnet import SResNetModel
from paceline.search.driver.estimate import Pace, estimate
from paceline.search.spec.space import Space
from paceline.search.studies import Studies
from tests.processes import ONE_WORKER, Run, mlflow_client, paceline, tiny_spec, until
from tests.search.simulation import spec_of

ROOT = Path(__file__).parents[3]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
pytestmark = pytest.mark.usefixtures("database")
BRIEF = {"budget": {"trials": 2}, "confirm": {"top": 1, "seeds": 1}}


def with_a_gpu(folder, device, *arguments):
    """The JSON of a command on a Ray with one GPU: a `pretend` one, or one that PyTorch cannot use."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-m", "tests.pretend.cluster", device, *map(str, arguments), "--json"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def study(folder, device, spec):
    (folder / "study.json").write_text(json.dumps(spec))
    return with_a_gpu(folder, device, "run", folder / "study.json")


@without_gpu
@pytest.mark.triton
@pytest.mark.cluster
def test_study_runs_on_the_fused_engine_from_its_start_to_the_registered_model(tmp_path):
    digits = load("digits")[0]
    few = np.flatnonzero(digits.y < 2)[:100]
    np.savez(tmp_path / "few.npz", x=digits.x[few, :, 2:6, 2:6], y=digits.y[few])
    settings = {"epochs": 2, "batch_size": 16, "eta": [0.05, 0.1]}  # each launch costs the interpreter a while
    summary = study(tmp_path, "pretend", tiny_spec(settings, data={"path": "few.npz"}, **BRIEF))
    assert (summary["state"], summary["engine"], summary["notes"]) == ("finished", "fused", [])
    assert summary["mlflow"]["model"] == "models:/tiny/1"
    assert summary["best"]["test_error"]["mean"] < 0.2  # taken on the CPU, by the plain module


@without_gpu
@pytest.mark.cluster
def test_gpu_that_pytorch_cannot_use_leaves_the_study_to_all_cores_and_is_named_everywhere(tmp_path):
    summary = study(tmp_path, "unusable", tiny_spec(**BRIEF))
    assert (summary["state"], summary["engine"]) == ("finished", "simd")
    (note,) = summary["notes"]
    assert note.startswith("training on the CPU, because") and "--torch-backend auto" in note
    runs = mlflow_client().search_runs([summary["mlflow"]["experiment_id"]], "tags.`paceline.engine` = 'simd'")
    assert [run.data.tags["paceline.notes"] for run in runs] == [note]


@without_gpu
@pytest.mark.cluster
def test_study_that_insists_on_an_unusable_gpu_fails_with_the_remedy(tmp_path):
    summary = study(tmp_path, "unusable", tiny_spec(resources={"device": "gpu"}))
    assert summary["state"] == "failed" and "--torch-backend auto" in summary["reason"]


@without_gpu
@pytest.mark.cluster
def test_module_that_fails_only_on_the_gpu_moves_the_study_to_the_cpu(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, input_shape, num_classes): super().__init__(64, num_classes)\n"
        "    def forward(self, x): return super().forward(torch.from_numpy(x.numpy()).flatten(1))\n"
    )
    spec = {"name": "own", "data": "digits", "model": "net.py:Net", "params": {"eta": [0.1, 0.01], "epochs": 2}}
    summary = study(tmp_path, "pretend", spec | BRIEF | {"resources": {"workers": 1, "threads": 1}})
    assert (summary["state"], summary["counts"]["complete"], summary["counts"]["failed"]) == ("finished", 2, 0)
    assert any("trains on the CPU, but fails on the GPU (TypeError" in note for note in summary["notes"])


@without_gpu
@pytest.mark.cluster
def test_doctor_gives_each_engines_rate_and_the_remedy_for_the_gpu(tmp_path):
    found = with_a_gpu(tmp_path, "unusable", "doctor")
    cpu, gpu = found["devices"]
    assert found["ok"] and "--torch-backend auto" in gpu["problem"]
    rates = {row["engine"]: row["rate"] for row in cpu["engines"] if row["model"] == "sresnet"}
    assert list(rates) == ["simd", "reference"] and all(rate > 0 for rate in rates.values())
    assert not any(row["problem"] for row in cpu["engines"])


@pytest.mark.cluster
def test_doctor_fails_where_no_study_could_run(monkeypatch):
    monkeypatch.setenv("PACELINE_DEVICE", "tpu")
    done = paceline("doctor")
    assert done.returncode == 1 and "PACELINE_DEVICE: expected auto, cpu or gpu" in done.stdout


@pytest.mark.cluster
def test_long_study_says_so_in_a_dry_run_which_stores_nothing_and_again_as_it_starts(tmp_path):
    spec = tiny_spec({"epochs": 10_000}, budget={"trials": 5000}, resources=ONE_WORKER)
    (tmp_path / "study.json").write_text(json.dumps(spec))
    forecast = json.loads(paceline("run", tmp_path / "study.json", "--dry-run", "--json").stdout)
    assert forecast["seconds"] > forecast["search_seconds"] > 10 * forecast["confirmation_seconds"] > 0
    assert forecast["engine"] == "simd" and "lower budget.trials or params.epochs" in forecast["notes"][0]
    assert Studies().all() == []
    with Run(spec, tmp_path) as run:
        until(lambda: "this study takes about" in run.stderr)


def test_dry_run_refuses_what_a_run_would():
    done = paceline("run", "digits", "--dry-run", "--set", "params.depth=5")
    assert done.returncode == 2 and "params.depth" in done.stderr


@pytest.mark.parametrize(
    ("changes", "search", "confirmation"),
    [
        ({}, 5 * 20, (3 + 2) * 23),
        ({"folds": 2}, 5 * 40, (6 + 2) * 23),
        ({"confirm": "none"}, 5 * 20, 0),
        ({"budget": {"time": 50}, "confirm": {"top": 2, "seeds": 3, "racing": False}}, 50 + 10, (3 + 2) * 23),
        ({"budget": {"time": 200}}, 120, 80),
        ({"pruner": "asha", "grace": 4}, 5 * 2 * (0.55 * 4 + 0.45 * 10), (3 + 2) * 23),
    ],
)
def test_estimate_counts_the_epochs_of_the_busiest_worker(changes, search, confirmation):
    settings = {
        "params": {"epochs": 10, "p_s": {"low": 0, "high": 1}},
        "pruner": "none",
        "budget": {"trials": 9},
        "confirm": {"top": 2, "seeds": 3},
    }
    estimated = estimate(Space(spec_of(**settings | changes), SResNetModel()), Pace(epoch=2, heads=3), workers=2)
    assert (estimated.search, estimated.confirmation) == pytest.approx((search, confirmation))

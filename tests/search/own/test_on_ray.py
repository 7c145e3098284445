"""A training function on Ray's workers, which share one GPU that is only declared."""

import os
import signal
import threading

import pytest
from ray import tune

from paceline.search import run
from tests.processes import mlflow_client, until

pytestmark = pytest.mark.cluster


def test_trials_share_a_gpu_and_outlive_their_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 1}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def train(config, folder):
        import time

        context = tune.get_context()
        (folder / f"{context.get_trial_id()}.worker").write_text(str(os.getppid()))
        while not (folder / "killed").exists():
            time.sleep(0.05)
        print("GPU", os.environ["CUDA_VISIBLE_DEVICES"], context.get_trial_resources().required_resources["GPU"])
        for epoch in range(1, 4):
            tune.report({"loss": config["x"] / epoch})

    def kill_one_of_two():
        until(lambda: len([file for file in tmp_path.glob("*.worker") if file.read_text()]) == 2)
        os.kill(int((tmp_path / "trial-0.worker").read_text()), signal.SIGKILL)
        (tmp_path / "killed").touch()

    threading.Thread(target=kill_one_of_two, daemon=True).start()
    spec = {"name": "shared", "params": {"x": tune.uniform(0, 1)}, "objective": "loss", "resources": {"gpus": 0.5}}
    spec |= {"budget": {"trials": 4}, "pruner": "median", "confirm": {"top": 2, "seeds": 2}}
    result = run(spec, train=tune.with_parameters(train, folder=tmp_path))
    assert (result.state, len(result.trials), result.summary["counts"]["failed"]) == ("finished", 4, 0)
    assert result.best["confirmed"] == {"mean": result.trials["x"].min() / 3, "sd": 0, "seeds": 2}
    assert (result.files(0, tmp_path / "first") / "output.txt").read_text() == "GPU 0 0.5\n"
    client = mlflow_client()
    (first,) = client.search_runs([result.summary["mlflow"]["experiment_id"]], "tags.`paceline.trial` = '0'")
    assert [file.path for file in client.list_artifacts(first.info.run_id)] == ["output.txt"]

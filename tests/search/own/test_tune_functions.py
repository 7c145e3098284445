"""An unchanged Tune function or Trainable class."""

import pytest

from tests.search.own.local import Local, write

X = {"x": {"low": 0, "high": 1}}


def test_function_reports_is_pruned_and_keeps_its_last_checkpoint(tmp_path):
    write(
        tmp_path,
        """
        import os, pathlib, tempfile
        from ray import tune
        def train(config):
            assert config["net"] == {"depth": 2, "act": "relu"} and isinstance(config["n"], int)
            assert tune.get_checkpoint() is None and tune.get_context().get_trial_dir() == os.getcwd()
            assert tune.get_context().get_trial_resources().required_resources == {"CPU": 1}
            try:
                for epoch in range(1, 17):
                    tune.report({"batch": {"loss": 5.0}, "name": "text"})
                    with tempfile.TemporaryDirectory() as folder:
                        pathlib.Path(folder, "epoch").write_text(str(epoch))
                        checkpoint = tune.Checkpoint.from_directory(folder)
                        tune.report({"loss": config["x"] + 1 / epoch}, checkpoint=checkpoint)
            except Exception:
                print("never")
            finally:
                pathlib.Path("id.txt").write_text(tune.get_context().get_trial_id())
            return {"test": 7}
        """,
    )
    params = X | {"net": {"depth": 2, "act": ["relu"]}, "n": {"low": 1, "high": 4}}
    run = Local(tmp_path, trials=16, params=params, objective="loss")
    assert set(run.states) == {"complete", "pruned"} and 0 < run.trials[0].params["x"] < 1
    for trial in run.trials:
        assert run.files(trial.number) == {
            "checkpoint/epoch": b"%d" % trial.epochs,
            "id.txt": b"trial-%d" % trial.number,
        }
        assert trial.curve["loss"] == [trial.params["x"] + 1 / epoch for epoch in range(1, trial.epochs + 1)]
    assert run.trials[0].metrics == {"batch/loss": 5, "loss": run.trials[0].params["x"] + 1 / 16, "test": 7}
    assert not (run.study.store / "checkpoints").names()


FUNCTION = """
    import os, pathlib, tempfile, time
    from ray import tune
    def train(config):
        first = 0
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder:
                first = int(pathlib.Path(folder, "epoch").read_text())
        for epoch in range(first + 1, 100):
            time.sleep(0.1)
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "epoch").write_text(str(epoch))
                tune.report({"loss": 1 / epoch, "first": first}, checkpoint=tune.Checkpoint.from_directory(folder))
"""
CLASS = """
    import time
    from ray import tune
    class train(tune.Trainable):
        def setup(self, config):
            self.epoch = self.first = 0
        def step(self):
            time.sleep(0.1)
            assert self.iteration == self.epoch
            self.epoch += 1
            return {"loss": 1 / self.epoch, "first": self.first, "should_checkpoint": True}
        def save_checkpoint(self, folder):
            return {"epoch": self.epoch}
        def load_checkpoint(self, state):
            self.epoch = self.first = state["epoch"]
        def cleanup(self):
            print("cleaned", self.trial_id)
"""


@pytest.mark.parametrize("source", [FUNCTION, CLASS], ids=["function", "class"])
def test_stopped_trial_goes_on_from_its_checkpoint(tmp_path, monkeypatch, source):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, source)
    spec = {"trials": 1, "params": X, "objective": "loss", "stop": {"training_iteration": 8}}
    Local(tmp_path, lambda c: any(len(trial.curve) >= 3 for trial in c.search.ledger.running.values()), **spec)
    run = Local(tmp_path, **spec)
    assert run.trials[0].curve["loss"] == [1 / epoch for epoch in range(1, 9)]
    assert run.trials[0].metrics.keys() == {"loss", "first"} and run.trials[0].metrics["first"] > 0
    assert source is FUNCTION or run.files(0)["output.txt"].endswith(b"cleaned trial-0\n")
    assert not (tmp_path / "ray_results").exists()


def test_function_may_return_or_yield_its_result_and_is_told_of_a_missing_metric(tmp_path):
    write(
        tmp_path,
        """
        def scores():
            yield from ({"loss": loss} for loss in (3, 1, 2))
        def train(config):
            return {"number": 4, "dict": {"loss": 5}, "yield": scores(), "slip": {"los": 1}}[config["way"]]
        """,
    )
    ways = ["number", "dict", "yield", "slip"]
    run = Local(tmp_path, params={"way": ways}, objective="loss", scored_at="best", pruner="none")
    by_way = {trial.params["way"]: trial for trial in run.trials}
    assert [by_way[way].value for way in ways] == [4, 5, 1, None]
    assert by_way["slip"].reason == "the function gave no number for loss: it gave los; did you mean los?"


def test_lightning_is_pruned_through_optunas_callback_and_through_rays(tmp_path):
    write(
        tmp_path,
        """
        import lightning, torch
        from optuna_integration import PyTorchLightningPruningCallback
        from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        class Line(lightning.LightningModule):
            def __init__(self, lr):
                super().__init__()
                self.weight, self.lr = torch.nn.Parameter(torch.ones(())), lr
            def training_step(self, batch):
                return self.weight**2
            def validation_step(self, batch):
                self.log("val_loss", self.weight**2, batch_size=1)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.lr)

        def fit(lr, callback):
            rows = torch.utils.data.DataLoader(torch.zeros(1, 1))
            trainer = lightning.Trainer(max_epochs=3, callbacks=[callback], enable_progress_bar=False)
            trainer.fit(Line(lr), rows, rows)
            return trainer.callback_metrics["val_loss"].item()

        def objective(trial):
            return fit(0.4 / (1 + trial.number), PyTorchLightningPruningCallback(trial, "val_loss"))

        def train(config):
            fit(config["x"], TuneReportCheckpointCallback())
        """,
    )
    ours = Local(tmp_path, train="script.py:objective", pruner="median")
    assert ours.states == ["complete"] * 3 + ["pruned"]
    assert ours.frozen[0].intermediate_values == pytest.approx({0: 0.2**2, 1: 0.2**4, 2: 0.2**6}, rel=1e-4)
    assert "lightning_logs/version_0/checkpoints/epoch=2-step=3.ckpt" in ours.files(1)

    enqueued = [{"x": x} for x in (0.5, 0.49, 0.51)]
    tuned = Local(tmp_path, name="tuned", params=X, pruner="median", enqueue=enqueued)
    assert tuned.states == ["complete"] * 3 + ["pruned"] and tuned.trials[0].curve["val_loss"] == [0, 0, 0]
    assert "checkpoint/checkpoint" in tuned.files(3)

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from paceline.models.errors import InputError
from paceline.models.export import onnx_file
from paceline.models.export.folders import load_model
from paceline.models.predictor import Predictor
from paceline.models.training import heads
from tests.models import trained

FINE_TUNED = """
import scipy.special
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm2d(4))
        self.body[0].load_state_dict(torch.hub.load_state_dict_from_url(URL, progress=False))
        self.body[1].requires_grad_(False)
        self.body[2].eval()
        self.head = nn.Linear(144, num_classes)

    def forward(self, x):
        return self.head(self.body(x).relu().flatten(1))
"""


def predictor(cohort, head="softmax"):
    members = heads.export_members(cohort, [0, 1], head)
    return Predictor(cohort.model, cohort.members[0].params, cohort.data.schema, head, members)


@pytest.fixture
def fine_tuned(tmp_path, monkeypatch):
    """A network whose first layer comes from a download, trained with that layer's rate at 0."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    torch.save(downloaded := torch.nn.Conv2d(1, 4, 3).state_dict(), tmp_path / "body.pth")
    (tmp_path / "net.py").write_text(f"URL = {(tmp_path / 'body.pth').as_uri()!r}\n{FINE_TUNED}")
    settings = {
        "epochs": 1,
        "batch_size": 32,
        "optimizer": "adam",
        "eta": 0.01,
        "eta_prefix": "body.0",
        "eta_factor": 0,
    }
    return trained.train(f"{tmp_path}/net.py:Net", trained.digits(), **settings)[0], downloaded


def test_fine_tuning_spares_the_named_part_and_frozen_batch_norm(fine_tuned):
    cohort, downloaded = fine_tuned
    metrics = cohort.train_epoch(averaged=[0])[0]
    state = cohort.engine.state(0)
    assert torch.equal(state["body.0.weight"], downloaded["weight"])
    assert [bool(state[f"body.{number}.running_mean"].any()) for number in (1, 2, 3)] == [False, False, True]
    assert metrics["averaged/val_loss"] == pytest.approx(metrics["val_loss"], rel=0.2)
    with pytest.raises(InputError, match="did you mean body"):
        cohort.model.check(cohort.model.params(eta_prefix="bodi"), cohort.data.schema)


def test_zip_loads_elsewhere_without_its_source_or_its_download(fine_tuned, tmp_path):
    model, x = predictor(fine_tuned[0]), trained.digits().x[:20]
    model.save(tmp_path / "out" / "model")
    assert [line.partition("==")[0] for line in (tmp_path / "out/model/requirements.txt").open()] == ["scipy", "torch"]
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path / "out")
    np.save(tmp_path / "x.npy", x)
    for name in ("out", "cache"):
        shutil.rmtree(tmp_path / name)
    for name in ("net.py", "body.pth"):
        (tmp_path / name).unlink()
    done = subprocess.run(
        [sys.executable, "-m", "paceline", "predict", archive, tmp_path / "x.npy"], capture_output=True, text=True
    )
    assert done.stdout.split() == model.predict(x).tolist(), done.stderr
    assert not (tmp_path / "cache").exists()


def test_what_is_no_model_is_refused_by_its_name(tmp_path):
    (tmp_path / "a.zip").write_text("text")
    for path, message in ((tmp_path, "holds no models"), (tmp_path / "a.zip", "or a zip"), (tmp_path / "b", "no such")):
        with pytest.raises(InputError, match=message):
            load_model(path)


@pytest.mark.cluster
@pytest.mark.parametrize("kind", ["svm", "regression"])
def test_module_and_onnx_file_give_the_models_predictions(kind, tmp_path):
    import onnxruntime

    if kind == "svm":
        model, x = predictor(trained.classifier()[0], "svm@0.1"), trained.digits().x[:30]
    else:
        model, x = predictor(trained.train("mlp", trained.table(), epochs=2)[0]), trained.table().x[:30]
    onnx_file.write(model, tmp_path / "model.onnx")
    from_file = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": x.astype(np.float32)})[0]
    for outputs in (model.module(torch.tensor(x)).detach().numpy(), from_file):
        if kind == "svm":
            assert [trained.NAMES[index] for index in outputs.argmax(1)] == model.predict(x).tolist()
        else:
            np.testing.assert_allclose(outputs, model.predict(x), rtol=1e-4, atol=1e-2)

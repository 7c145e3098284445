import json
import os
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server

from paceline.models.data.dataset import Dataset, Schema
from paceline.search.tracking import tracking_uri, winner
from paceline.search.tracking.mirror import Mirror
from tests.search import written
from tests.search.tracking.mirrored import assert_agree, catch_up, finish, trained

pytestmark = pytest.mark.filterwarnings("ignore:.*An input example was not provided")


def test_each_result_is_registered_once_and_predicts_as_the_winner_does(client, digits, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    predictor, _, test = digits
    study = written.admit()
    for version in (1, 2):
        finish(study, digits, f"model-{version}")
        for _ in range(2):
            catch_up(Mirror(study))
            assert study.attrs()["mlflow"]["model"] == f"models:/demo/{version}"
    parent, _ = assert_agree(client, study)
    assert [model.run_id for model in client.search_model_versions()] == [parent.info.run_id] * 2
    assert parent.data.metrics["test_error"] == predictor.evaluate(test)["mean"]

    model = mlflow.pyfunc.load_model("models:/demo/2")
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 1, 8, 8)
    labels = model.predict(test.x.astype(np.float32))
    assert labels.tolist() == predictor.predict(test.x).tolist() and len(set(labels)) == 10
    assert model.predict(test.x.astype(np.float32), {"proba": True}) == pytest.approx(predictor.predict_proba(test.x))

    folder = Path(parent.info.artifact_uri.removeprefix("file://"))
    assert not list(folder.rglob("*.pkl"))
    page = (folder / "plots.html").read_text()
    assert page.count('class="plotly-graph-div"') == 6 and "<script src" not in page and len(page) < 6e6


def test_a_registration_that_timed_out_is_not_repeated(client, digits, monkeypatch):
    study, create = written.admit(), type(client).create_model_version
    finish(study, digits, "model")

    def arrives_but_times_out(*args, **options):
        create(*args, **options)
        raise TimeoutError

    mirror = Mirror(study)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(type(client), "create_model_version", arrives_but_times_out)
        catch_up(mirror)
    catch_up(mirror)
    assert [int(model.version) for model in client.search_model_versions()] == [1]


@pytest.mark.parametrize("targets", [0, 1], ids=["labels", "regression"])
def test_a_table_model_takes_a_data_frame_in_python_and_as_json(tmp_path, targets):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.integers(0, 90, 200), "size (m)": random.random(200)})
    x = frame.to_numpy(np.float32)
    schema = Schema((2,), () if targets else ("young", "old"), targets, tuple(frame))
    y = 100 * x[:, :1] if targets else (x[:, 0] > 45).astype(np.int64)
    sizes = {"hidden1": 16, "hidden2": 16, "pretrain_epochs": 0, "fine_tuning": "backprop", "batch_size": 16}
    predictor = trained("dbn", Dataset(schema, x, y, 160), epochs=8, optimizer="adamw", eta=0.05, **sizes)
    predictor.save(tmp_path / "winner")
    winner.save(tmp_path / "winner", tmp_path / "model")

    model, expected = mlflow.pyfunc.load_model(str(tmp_path / "model")), predictor.predict(x)
    assert len(np.unique(expected)) > 1
    assert model.predict(frame[["size (m)", "age"]]).tolist() == expected.tolist()
    body = json.dumps({"dataframe_split": frame.to_dict("split")})
    answer = scoring_server.invocations(body, "application/json", model, model.metadata.get_input_schema())
    assert json.loads(answer.response)["predictions"] == expected.tolist()


WITHOUT_PACELINE = """
import builtins, importlib.util, json, sys
from pathlib import Path
sys.path = [entry for entry in sys.path if not Path(entry, "paceline").exists()]
assert not importlib.util.find_spec("paceline")
imported, plain_import = set(), builtins.__import__

def recording(name, globals=None, *args, **kwargs):
    if (globals or {}).get("__name__", "").startswith("paceline"):
        imported.add(name.partition(".")[0])
    return plain_import(name, globals, *args, **kwargs)

builtins.__import__ = recording
import mlflow.pyfunc, numpy, pandas
model = mlflow.pyfunc.load_model("model")
x = numpy.load("x.npy")
from paceline.models.data.readers import tables
print(json.dumps([model.predict(x).tolist(), sorted(imported - sys.stdlib_module_names - {"paceline"})]))
"""


def test_the_model_needs_no_paceline_and_lists_all_that_it_imports(tmp_path, digits):
    predictor, folder, test = digits
    winner.save(folder, tmp_path / "model")
    np.save(tmp_path / "x.npy", test.x.astype(np.float32))
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    command = [sys.executable, "-P", "-c", WITHOUT_PACELINE]
    labels, imported = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))
    assert labels == predictor.predict(test.x).tolist()
    listed = {line.partition("==")[0] for line in (tmp_path / "model" / "requirements.txt").read_text().split()}
    providers = packages_distributions()
    assert "paceline" not in listed and "torch" in imported
    assert [name for name in imported if not listed & set(providers[name])] == []

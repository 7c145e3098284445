"""The mirror, when MLflow or the home is not as it was left."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import mlflow
import numpy as np
import pytest

from paceline.search import load
from paceline.search.studies import Studies
from paceline.search.tracking import MirrorProcess, tracking_uri
from paceline.search.tracking.client import connect
from paceline.search.tracking.mirror import Mirror
from tests.search import written
from tests.search.tracking.mirrored import assert_agree, catch_up, finish

pytestmark = pytest.mark.filterwarnings("ignore:.*An input example was not provided")


def registered(digits, study=None, model="model"):
    study = study or written.admit()
    finish(study, digits, model)
    catch_up(Mirror(study))
    return study


def assert_predicts(address, digits, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    predictor, _, test = digits
    assert (
        mlflow.pyfunc.load_model(address).predict(test.x.astype(np.float32)).tolist()
        == predictor.predict(test.x).tolist()
    )
    monkeypatch.delenv("MLFLOW_TRACKING_URI")


@pytest.mark.parametrize("jammed", [False, True])
def test_users_parameter_named_seed_is_mirrored(client, jammed):
    study = written.admit(params={"seed": 7, "eta": {"low": 0.01, "high": 0.5, "log": True}})
    number = written.start(study, eta=0.1)
    written.set_state(study, "running")
    catch_up(Mirror(study))
    (run,) = client.search_runs([study.attrs()["mlflow"]["experiment_id"]], "tags.`paceline.trial` = '0'")
    if jammed:  # as release 0.1.0 left it
        client.log_param(run.info.run_id, "seed", 1000)
    written.end(study, number)
    written.set_state(study, "finished")
    catch_up(Mirror(study))
    data = client.get_run(run.info.run_id).data
    assert (data.params["seed"], data.tags["paceline.seed"], data.metrics["val_loss"]) == (
        "1000" if jammed else "7",
        "1000",
        0.3,
    )


def test_artifact_store_that_fails_holds_back_no_run_and_no_metric(client, monkeypatch):
    monkeypatch.setattr("paceline.search.tracking.runs.artifact_location", lambda *_: "s3://bucket/mlflow")
    monkeypatch.setitem(sys.modules, "boto3", None)
    study = written.admit()
    written.add(study)
    written.set_state(study, "running")
    catch_up(mirror := Mirror(study))
    written.add(study)
    written.set_state(study, "finished")
    with pytest.raises(ImportError, match="boto3"):
        catch_up(mirror)
    runs = client.search_runs([study.attrs()["mlflow"]["experiment_id"]])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3 and not study.attrs()["mlflow"]["caught_up"]
    assert sum(run.data.metrics.get("val_loss") == 0.3 for run in runs) == 2


def test_winner_never_joins_somebody_elses_model(client, digits):
    client.create_registered_model("demo")
    study = registered(digits, registered(digits), "second")
    assert study.attrs()["mlflow"]["model"] == f"models:/{study.attrs()['identity']['id']}/2"
    assert not client.search_model_versions("name = 'demo'")


def test_study_that_replaces_a_deleted_one_goes_on_with_its_model(client, digits):
    registered(digits).delete()
    assert registered(digits).attrs()["mlflow"]["model"] == "models:/demo/2"


def test_model_gets_its_files_back_after_mlflow_gc(client, digits, monkeypatch):
    study = registered(digits)
    client.delete_run(study.attrs()["mlflow"]["run_id"])
    gc = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", tracking_uri(), "--tracking-uri", tracking_uri()]
    subprocess.run(gc, check=True, capture_output=True)
    catch_up(Mirror(study))
    assert_agree(client, study)
    assert_predicts("models:/demo/1", digits, monkeypatch)


def test_moved_home_keeps_its_model_and_never_makes_the_old_folder_again(client, digits, home, monkeypatch):
    registered(digits)
    monkeypatch.setenv("PACELINE_HOME", str(shutil.move(home, home.with_name("new home"))))
    load("demo")
    assert_predicts("models:/demo/1", digits, monkeypatch)
    finish(study := Studies().get("demo"), digits, "second")
    assert MirrorProcess("demo").finish(None) is None and study.attrs()["mlflow"]["model"] == "models:/demo/2"
    assert not home.exists()


def test_local_database_of_an_earlier_mlflow_is_upgraded(home):
    import sqlalchemy
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config
    from mlflow.store.tracking.dbmodels.initial_models import Base

    home.mkdir()
    Base.metadata.create_all(engine := sqlalchemy.create_engine(tracking_uri()))
    command.upgrade(_get_alembic_config(tracking_uri()), "+25")
    engine.dispose()
    with closing(sqlite3.connect(home / "mlflow.db")) as database, database:
        database.execute("INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (5, 'old', 'active')")
    assert connect(tracking_uri()).get_experiment("5").name == "old"

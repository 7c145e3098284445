import itertools
import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from paceline.search.studies import Studies, UnknownStudy
from paceline.search.tracking import runs as runs_module
from paceline.search.tracking import tracking_uri, trial_run_id
from paceline.search.tracking.client import connect
from paceline.search.tracking.mirror import Mirror
from tests.search import written
from tests.search.tracking.mirrored import assert_agree, catch_up


def stopped_study(name="demo", trials=2, studies=None):
    study = written.admit(name, studies)
    for _ in range(trials):
        written.add(study)
    written.set_state(study, "stopped")
    return study


def artifact(client, run, name):
    return Path(run.info.artifact_uri.removeprefix("file://"), name).read_text()


def test_every_kind_of_trial_is_mirrored_with_its_settings_and_curve(client, home):
    study = written.admit()
    study.set("origin", {"versions": {"torch": "2.13.0"}})
    written.add(study)
    written.add(study, "pruned", [0.9])
    written.add(study, "diverged", [0.9, None])
    written.add(study, "failed", [], reason="out of memory")
    written.start(study)
    study.optuna().enqueue_trial({"eta": 0.2})
    written.set_state(study, "finished")
    assert trial_run_id(study, 0) is None
    catch_up(Mirror(study))

    parent, runs = assert_agree(client, study)
    assert study.attrs()["mlflow"]["caught_up"]
    assert client.get_experiment(parent.info.experiment_id).name == "demo"
    assert runs[0].data.params.items() >= {"seed": "1000", "depth": "4", "momentum": "0.9"}.items()
    assert runs[0].info.end_time == round(study.trials()[0].ended * 1000)
    assert runs[3].data.tags["paceline.reason"] == "out of memory"
    assert (parent.info.status, parent.data.tags["version.torch"]) == ("FINISHED", "2.13.0")
    assert parent.data.metrics.items() >= {"best_val_loss": 0.3, "trials_diverged": 1}.items()
    assert json.loads(artifact(client, parent, "spec.json")) == study.attrs()["spec"]
    assert json.loads(artifact(client, parent, "summary.json"))["best"]["number"] == 0
    assert parent.info.artifact_uri.startswith(home.as_uri())


def test_a_stopped_study_leaves_no_run_open_and_a_resumed_trial_keeps_its_run(client):
    study = written.admit()
    mirror, number = Mirror(study), written.start(study)
    for state, status in [("running", "RUNNING"), ("stopped", "KILLED"), ("running", "RUNNING")]:
        written.set_state(study, state)
        catch_up(mirror)
        parent, [run] = assert_agree(client, study)
        assert (parent.info.status, study.attrs()["mlflow"]["caught_up"]) == (status, state == "stopped")
    written.end(study, number)
    catch_up(Mirror(study))
    assert assert_agree(client, study)[1][0].info.run_id == run.info.run_id


@pytest.mark.parametrize("restarted", [False, True])
def test_a_running_curve_arrives_in_batches_and_each_point_once(client, monkeypatch, restarted):
    monkeypatch.setattr("paceline.search.tracking.mirror.CURVE_PAUSE", 0)
    study = written.admit()
    written.set_state(study, "running")
    mirror, number = Mirror(study), written.start(study)
    for losses in ([0.9], [0.9, 0.6, 0.5]):
        study.set_live_curves({number: {"val_loss": losses}})
        catch_up(Mirror(study) if restarted else mirror)
        history = client.get_metric_history(trial_run_id(study, number), "val_loss")
        assert sorted((point.step, point.value) for point in history) == list(enumerate(losses, 1))
    written.end(study, number, losses=[0.9, 0.6, 0.5, 0.4])
    catch_up(Mirror(study) if restarted else mirror)
    assert_agree(client, study)


def test_the_winner_is_told_from_the_best_single_run(client, monkeypatch):
    monkeypatch.setattr("paceline.search.tracking.winner.register", lambda *_: None)
    study = written.admit(budget={"trials": 2})
    written.add(study, losses=[0.2]), written.add(study, losses=[0.3])
    written.crown(study, 1, {})
    written.set_state(study, "finished")
    catch_up(Mirror(study))
    parent = assert_agree(client, study)[0].data
    expected = {"best_trial": "0", "winner": "1", "ended_by": "trials", "model": "the seeds of trial 1"}
    assert {name: parent.tags[f"paceline.{name}"] for name in expected} == expected
    assert parent.metrics.items() >= {"best_val_loss": 0.2, "winner_val_loss": 0.3, "confirmed_val_loss": 0.1}.items()


def test_a_trials_files_are_copied_to_its_run_once_it_has_ended(client):
    study = written.admit()
    written.set_state(study, "running")
    written.add(study)
    mirror, number = Mirror(study), written.start(study)
    for text in ("begun", "ended"):
        (study.store / "trials" / "1").put("output.txt", text.encode())
        (study.store / "trials" / "1").put("figures/a.txt", b"a")
        if text == "ended":
            written.end(study, number)
        catch_up(mirror)
    without, run = assert_agree(client, study)[1]
    assert (artifact(client, run, "output.txt"), artifact(client, run, "figures/a.txt")) == ("ended", "a")
    assert client.list_artifacts(without.info.run_id) == [] and Mirror(study).update()


def test_open_runs_are_closed_before_any_backlog_is_written(client):
    study = written.admit()
    written.set_state(study, "running")
    mirror, _ = Mirror(study), [written.start(study) for _ in range(2)]
    catch_up(mirror)
    written.add(study)
    written.set_state(study, "stopped")
    steps = itertools.count(1)
    assert not mirror.update(lambda: next(steps) < 3)
    statuses = [run.info.status for run in client.search_runs([study.attrs()["mlflow"]["experiment_id"]])]
    assert sorted(statuses) == ["KILLED", "SCHEDULED", "SCHEDULED"]


def test_a_trial_seen_between_its_draws_ends_with_the_drawn_values(client):
    study = written.admit()
    written.set_state(study, "running")
    mirror, number = Mirror(study), written.start(study, eta=0.1)
    catch_up(mirror)
    trial_id = study.storage.get_trial_id_from_study_id_trial_number(study.study_id, number)
    study.storage.set_trial_param(trial_id, "p_s", 0.25, written.RANGES["p_s"])
    written.end(study, number)
    catch_up(mirror)
    assert assert_agree(client, study)[1][0].data.params["p_s"] == "0.25"


WRITES = ("create_experiment", "create_run", "update_run_info", "_log_params", "_log_metrics", "_set_tags")


@pytest.mark.parametrize("survives", [True, False], ids=["timed out", "killed"])
def test_a_fault_after_any_write_leaves_one_whole_run_for_each_trial(client, monkeypatch, survives):
    monkeypatch.setattr(runs_module, "BATCH", 4)
    left = [0]

    def failing(write):
        def call(*args, **kwargs):
            result = write(*args, **kwargs)
            left[0] -= 1
            if left[0] == 0:
                raise TimeoutError
            return result

        return call

    for name in WRITES:
        monkeypatch.setattr(SqlAlchemyStore, name, failing(getattr(SqlAlchemyStore, name)))
    for fault in itertools.count(1):
        study = stopped_study(f"fault-{fault}", trials=1)
        mirror, left[0] = Mirror(study), fault
        with suppress(Exception):
            catch_up(mirror)
        if left[0] > 0:
            break
        catch_up(mirror if survives else Mirror(study))
        assert_agree(client, study)
    assert fault > 12


def test_a_run_whose_creation_arrives_late_is_removed(client, monkeypatch):
    study = written.admit()
    written.set_state(study, "running")
    mirror, delayed = Mirror(study), []
    catch_up(mirror)
    written.add(study)

    def time_out(*args, **kwargs):
        delayed.append(lambda: SqlAlchemyStore.create_run(*args, **kwargs))
        raise TimeoutError

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(SqlAlchemyStore, "create_run", time_out)
        mirror.update()
    catch_up(mirror)
    kept = trial_run_id(study, 0)
    delayed[0]()
    written.set_state(study, "stopped")
    catch_up(mirror)
    assert assert_agree(client, study)[1][0].info.run_id == kept


def test_two_mirrors_of_one_study_never_make_a_run_twice(client):
    study = written.admit()
    written.set_state(study, "running")
    mirrors = Mirror(study), Mirror(study)
    for _ in range(3):
        written.add(study)
        for mirror in mirrors:
            catch_up(mirror)
    assert_agree(client, study)
    assert not client.search_runs([study.attrs()["mlflow"]["experiment_id"]], run_view_type=2)  # deleted ones


@pytest.mark.parametrize("storage", ["optuna.log", "sqlite:///{}/optuna.db"])
def test_a_study_made_again_under_its_name_gets_its_own_experiment(client, home, storage):
    studies = Studies(storage.format(home) if ":" in storage else str(home / storage))
    old = stopped_study(studies=studies)
    stale = Mirror(old)
    catch_up(stale)
    first = old.attrs()["mlflow"]["experiment_id"]
    old.delete()
    new = stopped_study(trials=1, studies=studies)
    with pytest.raises(UnknownStudy):
        stale.update()
    catch_up(Mirror(new))
    assert assert_agree(client, new)[0].info.experiment_id != first
    assert len(client.search_runs([first])) == 3


def test_whatever_is_deleted_in_mlflow_is_rebuilt(client, monkeypatch):
    monkeypatch.setattr(runs_module, "PAGE", 2)
    study = stopped_study()
    catch_up(Mirror(study))
    for delete in [
        lambda parent, runs: client.delete_run(runs[1].info.run_id),
        lambda parent, runs: client.delete_run(parent.info.run_id),
        *[lambda parent, runs: client.delete_experiment(parent.info.experiment_id)] * 2,
    ]:
        delete(*assert_agree(client, study))
        catch_up(Mirror(study))
    assert_agree(client, study)


def test_a_users_own_run_in_the_experiment_is_left_alone(client):
    study = stopped_study()
    catch_up(Mirror(study))
    own = client.create_run(study.attrs()["mlflow"]["experiment_id"]).info
    catch_up(Mirror(study))
    assert client.get_run(own.run_id).info == own


def test_long_curves_and_names_that_mlflow_refuses_are_mirrored(client):
    study = written.admit()
    written.add(study, losses=[1 / epoch for epoch in range(1, 600)], **{"f1@5 (%)": [0.5], "..": [0.25]})
    written.set_state(study, "stopped")
    catch_up(Mirror(study))
    assert assert_agree(client, study)[1][0].data.metrics.items() >= {"f1_5 ___": 0.5, "_.": 0.25}.items()


def test_no_password_reaches_mlflow(client, home):
    address = "postgresql://me:hunter2@db/x"
    study = written.admit(data={"path": "s3://key:hunter2@bucket/rows.csv"}, params={"source": address})
    written.add(study, "failed", [], reason=f"cannot reach {address}")
    written.set_state(study, "failed", "lost token=hunter2")
    catch_up(Mirror(study))
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        stored = "".join(database.iterdump()) + "".join(path.read_text() for path in home.glob("mlruns/**/*.json"))
    assert "me:***@db" in stored and "hunter2" not in stored


def test_a_database_whose_creation_was_killed_or_that_was_deleted_is_made_afresh(home):
    (home / "mlflow.db.new").mkdir(parents=True)
    for leftover in ("mlflow.db.new/draft", "mlflow.db-wal"):
        (home / leftover).write_text("cut short")
    [default] = connect(tracking_uri()).search_experiments()
    assert default.artifact_location == str(home / "mlruns" / "0")
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import optuna
import pytest
import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search.optuna import OptunaSearch
from safetensors.torch import load_file

from paceline.models.errors import InputError
from paceline.search import DBNTrainable, SResNetTrainable
from paceline.search.cluster import connection
from paceline.search.worker.trainables import CHECKPOINT, WORST

SRESNET = {
    "data": "digits",
    "depth": 4,
    "width": 4,
    "dense": 16,
    "epochs": 4,
    "batch_size": 256,
    "schedule": "constant",
}
DBN = {"data": "digits", "hidden1": 32, "hidden2": 32, "pretrain_epochs": 1, "epochs": 4, "schedule": "constant"}
both = pytest.mark.parametrize(("kind", "config"), [(SResNetTrainable, SRESNET), (DBNTrainable, DBN)])


@pytest.fixture(autouse=True)
def logs_aside(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))


def saved(trainable, folder):
    trainable.save(str(folder))
    return str(folder)


@both
def test_a_restored_trial_goes_on_exactly_as_the_original(kind, config, tmp_path):
    original, restored = kind(dict(config)), kind(dict(config))
    original.step()
    restored.restore(saved(original, tmp_path / "first"))
    results = [original.step() for _ in range(3)]
    assert [restored.step() for _ in range(3)] == results
    assert [result["done"] for result in results] == [False, False, True]
    assert results[-1]["train_loss"] < results[0]["train_loss"]
    restored.restore(saved(original, tmp_path / "last"))
    assert restored.step() == results[-1]


@both
def test_a_reused_actor_equals_a_fresh_one(kind, config):
    reused = kind(dict(config))
    first = reused.step()
    for change in ({"seed": 1}, {"eta": 0.02}, {"batch_size": 100}):
        assert reused.reset(config | change)
        result = reused.step()
        assert result == kind(config | change).step() and result["val_loss"] != first["val_loss"]


@both
def test_restored_weights_go_on_with_the_new_hyperparameters(kind, config, tmp_path):
    donor, heir = kind(dict(config)), kind(config | {"eta": 1e-12})
    donor.step()
    heir.restore(saved(donor, tmp_path / "donor"))
    assert heir.step()["epoch"] == donor.step()["epoch"] == 2
    before, crept, moved = (
        load_file(Path(folder, CHECKPOINT))
        for folder in (tmp_path / "donor", saved(heir, tmp_path / "heir"), saved(donor, tmp_path / "later"))
    )
    name = next(name for name, tensor in before.items() if tensor.dim() > 1 and "/" not in name)
    assert torch.allclose(before[name], crept[name]) and not torch.allclose(before[name], moved[name])


def test_a_mutation_past_a_bound_keeps_the_donors_value_and_one_of_shape_is_refused(tmp_path):
    folder = saved(SResNetTrainable(SRESNET | {"p_s": 0.9}), tmp_path / "donor")
    heir = SResNetTrainable(SRESNET | {"p_s": 1.08, "eta": 0.12})
    heir.restore(folder)
    assert heir.step()["params"].items() >= {"p_s": 0.9, "eta": 0.12}.items()
    with pytest.raises(InputError, match="another shape"):
        SResNetTrainable(SRESNET | {"width": 5}).restore(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"p_s": 1.08}, "config.p_s: input should be less"),
        ({"etaa": 1}, "did you mean eta"),
        ({"data": "digit"}, "config.data"),
        ({"seed": -1}, "config.seed"),
    ],
)
def test_a_bad_config_is_refused_by_name(change, cause):
    with pytest.raises(InputError, match=cause):
        SResNetTrainable(SRESNET | change).step()


def test_a_relative_path_is_found_where_tune_was_started(tmp_path, monkeypatch):
    x = np.random.default_rng(0).random((60, 3))
    np.savez(tmp_path / "rows.npz", x=x, y=(x[:, 0] > 0.5).astype(int))
    monkeypatch.setenv("TUNE_ORIG_WORKING_DIR", str(tmp_path))
    assert math.isfinite(DBNTrainable(DBN | {"data": {"path": "rows.npz"}}).step()["val_loss"])


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("PACELINE_HOME", str(tmp_path_factory.mktemp("home")))
        with connection.connect():
            yield


class Histories(tune.Callback):
    """Every trial's results. Tune's result.json can lose rows, since a resumed trial takes the copy synced last."""

    def __init__(self):
        self.rows = defaultdict(list)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.rows[trial.trial_id].append(result)


def fit(kind, space, folder, *callbacks, **options):
    config = tune.TuneConfig(metric="val_loss", mode="min", reuse_actors=True, **options)
    whole_machine = tune.with_resources(kind, {"cpu": ray.cluster_resources()["CPU"]})  # so one actor serves all trials
    run = tune.RunConfig(storage_path=str(folder), verbose=0, callbacks=list(callbacks))
    results = tune.Tuner(whole_machine, param_space=space, tune_config=config, run_config=run).fit()
    assert not results.errors
    return results


@pytest.mark.cluster
def test_optuna_and_asha_prune_the_slow_and_digest_the_diverged(ray_cluster, tmp_path):
    storage = optuna.storages.InMemoryStorage()
    etas = [0.1, 1e30, 0.05, 1e-6]
    search = OptunaSearch(storage=storage, study_name="own", points_to_evaluate=[{"eta": eta} for eta in etas])
    space = SRESNET | {"eta": tune.loguniform(1e-6, 1e30), "lambda2": 1.0e-3}
    scheduler = ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2)
    results = fit(SResNetTrainable, space, tmp_path, search_alg=search, scheduler=scheduler, num_samples=4)

    last = {result.config["eta"]: result.metrics for result in results}
    assert (last[1e30]["diverged"], last[1e30]["epoch"], last[1e30]["val_loss"]) == (True, 1, WORST)
    assert (last[0.1]["epoch"], last[1e-6]["epoch"]) == (4, 2)
    best = results.get_best_result()
    assert best.config["eta"] in (0.1, 0.05) and Path(best.checkpoint.path, CHECKPOINT).exists()
    study = optuna.load_study(study_name="own", storage=storage)
    assert all(trial.state.is_finished() for trial in study.trials) and study.best_params["eta"] == best.config["eta"]


@pytest.mark.cluster
def test_population_based_training_hands_on_weights_with_mutated_hyperparameters(ray_cluster, tmp_path):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"eta": tune.uniform(0.1, 0.3)},
        resample_probability=0,
        quantile_fraction=0.5,
        synch=True,
    )
    space = DBN | {"eta": tune.grid_search([0.2, 1e-9]), "fine_tuning": "backprop", "batch_size": 32}
    histories = Histories()
    fit(DBNTrainable, space, tmp_path, histories, scheduler=scheduler)

    heir, donor = sorted(histories.rows.values(), key=lambda history: history[0]["params"]["eta"])
    assert [row["epoch"] for row in heir] == [1, 2, 3, 4]
    assert heir[2]["params"]["eta"] == heir[2]["config"]["eta"] and round(heir[2]["config"]["eta"], 6) in (0.16, 0.24)
    assert heir[2]["train_loss"] < donor[1]["train_loss"] < heir[1]["train_loss"]
    assert heir[2]["train_loss"] != donor[2]["train_loss"]

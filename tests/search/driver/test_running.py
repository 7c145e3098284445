"""`paceline.search.run`, on one Ray that the caller started."""

import numpy as np
import optuna
import pytest

from paceline.models.data.loading import load
from paceline.search import InputError, run
from paceline.search.cluster.connection import connect
from tests.processes import ONE_WORKER, tiny_spec

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("database")]


@pytest.fixture(scope="module", autouse=True)
def ray_of_the_caller(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_HOME", str(tmp_path_factory.mktemp("ray")))
        patch.delenv("RAY_ADDRESS", raising=False)
        with connect():
            yield


def save_digits(path, shift):
    dataset, read_test = load("digits")
    test = read_test()
    np.savez(path, x_train=dataset.x, y_train=dataset.y, x_test=test.x, y_test=(test.y + shift) % 10)
    return {"path": str(path)}


def test_test_labels_change_neither_the_trials_nor_the_winner(tmp_path):
    def study(name, shift):
        data = save_digits(tmp_path / f"{name}.npz", shift)
        return run(tiny_spec(name=name, data=data, pruner="none", budget={"trials": 12}, resources=ONE_WORKER))

    true, false = study("true", 0), study("false", 1)
    assert true.trials.equals(false.trials) and len(true.trials) == 12
    right, wrong = true.best.pop("test_error"), false.best.pop("test_error")
    assert true.best == false.best
    assert right["mean"] < 0.5 < wrong["mean"]

    np.savez(tmp_path / "true.npz", **{name: array[1:] for name, array in np.load(tmp_path / "true.npz").items()})
    with pytest.raises(InputError, match="began with other data"):
        run(true.summary["spec"])


def test_own_sampler_folds_and_a_warm_start():
    sampler = optuna.samplers.PartialFixedSampler({"p_s": 0.25}, optuna.samplers.RandomSampler(0))
    settings = {"confirm": "none", "resources": ONE_WORKER}
    first = run(tiny_spec(folds=2, **settings), sampler=sampler, pruner=optuna.pruners.NopPruner())
    assert list(first.trials["p_s"]) == [0.25] * 4 and set(first.trials["state"]) == {"complete"}
    assert first.study.best_trial.number == first.best["number"]
    with pytest.raises(InputError, match="confirm: none"):
        _ = first.model

    second = run(tiny_spec({"depth": [4, 6]}, name="warm", warm_start="tiny", **settings))
    assert second.study.trials[0].params == first.study.best_params | {"depth": 4}
    assert second.trials["origin"][0] == "warm_start"


@pytest.mark.needs_data("usps")
def test_usps_preset_runs_on_the_real_files(monkeypatch):
    from paceline.search.spec.parsing import read_spec

    small = [
        "params.depth=4",
        "params.epochs=2",
        "budget.trials=2",
        "confirm={top: 1, seeds: 1}",
        f"resources={ONE_WORKER}",
    ]
    result = run(read_spec("usps", small)[0])
    assert (result.summary["baseline"]["state"], result.summary["baseline"]["params"]["p_h"]) == ("complete", 0.7)
    assert np.sum(result.best["test_error"]["confusion"]) == 2007
    assert result.best["test_error"]["mean"] < 0.1

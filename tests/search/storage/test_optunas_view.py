"""What Optuna's own tools see of a study of a model."""

import optuna
import pytest

from tests.search.simulation import Simulation, spec_of


@pytest.mark.parametrize("storage", ["{}/optuna.log", "sqlite:///{}/optuna.db"])
@pytest.mark.parametrize("pruner", ["auto", "none"])
def test_optuna_draws_the_same_curves_and_values(tmp_path, monkeypatch, storage, pruner):
    monkeypatch.setenv("PACELINE_STORAGE", storage.format(tmp_path))
    run = Simulation(spec_of(pruner=pruner, grace=None, budget={"trials": 12})).run()
    study, trials = run.study.optuna(), run.trials
    lines = optuna.visualization.plot_intermediate_values(study).data
    assert [list(line.y) for line in lines] == [trial.curve["val_loss"] for trial in trials]
    assert [trial.value for trial in study.trials] == [trial.value for trial in trials]
    assert {epoch for trial in trials for epoch in trial.rungs} == ({2, 4} if pruner == "auto" else set())

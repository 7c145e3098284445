"""A database gets its rows without Optuna's help, so Optuna must read from it just what it reads from a journal."""

import math
from datetime import datetime

import optuna
import pytest
from optuna.trial import TrialState

from paceline.search.errors import StudyFailed
from paceline.search.sampling import ledger
from tests.search.simulation import Simulation, bowl, spec_of


@pytest.fixture(params=["journal", "database"])
def location(request, tmp_path, monkeypatch):
    location = f"sqlite:///{tmp_path}/optuna.db" if request.param == "database" else f"{tmp_path}/optuna.log"
    monkeypatch.setenv("PACELINE_STORAGE", location)
    return location


def eventful(assignment, epoch):
    if assignment.key == "trial-2":
        raise RuntimeError("broken")
    return bowl(assignment, epoch) | ({"val_loss": math.nan} if assignment.key == "trial-3" and epoch > 1 else {})


@pytest.mark.parametrize("objective", [["val_loss"], ["val_loss", "parameters"]])
def test_database_holds_what_the_journal_holds_across_a_restart(tmp_path, monkeypatch, objective):
    params = {"eta": {"low": 1e-3, "high": 1, "log": True}, "width": {"low": 1, "high": 9}, "augment": [True, False]}
    spec = spec_of(params, objective=objective, constraints={"val_error": {"max": 0.5}}, enqueue=[{"eta": 0.03}])
    stored, before = [], datetime.now()
    for location in (f"{tmp_path}/optuna.log", f"sqlite:///{tmp_path}/optuna.db"):
        monkeypatch.setenv("PACELINE_STORAGE", location)
        Simulation(spec, eventful).run(5)
        stored.append(Simulation(spec, eventful).run().study.optuna().trials)
    journal, database = stored
    assert {trial.state for trial in database} == {TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL}
    for expected, trial in zip(journal, database, strict=True):
        assert before <= trial.datetime_start <= trial.datetime_complete <= datetime.now()
        trial.datetime_start, trial.datetime_complete = expected.datetime_start, expected.datetime_complete
        trial._trial_id = expected._trial_id
        assert trial == expected


def test_trial_added_by_another_program_stops_the_study_until_it_is_run_again(location):
    simulation = Simulation(spec_of()).run(2)
    simulation.study.optuna().enqueue_trial({"eta": 0.5})
    with pytest.raises(StudyFailed, match="another program"):
        simulation.run()
    trials = Simulation(spec_of()).run().trials
    assert [trial.number for trial in trials] == list(range(20)) and all(trial.finished for trial in trials)
    assert [trial.params["eta"] for trial in trials].count(0.5) == 1


def test_trial_ended_by_another_program_is_not_overwritten(location):
    simulation = Simulation(spec_of()).run(1)
    simulation.study.optuna().tell(0, state=TrialState.FAIL)
    with pytest.raises((StudyFailed, optuna.exceptions.UpdateFinishedTrialError)):
        simulation.run()
    assert simulation.trials[0].state == "failed"


def test_late_rungs_prune_even_when_more_trials_run_at_once_than_there_are_rivals(monkeypatch):
    def worse_with_each_trial_at_the_second_rung(assignment, epoch):
        return bowl(assignment, epoch) | {"val_loss": int(assignment.key[6:]) if epoch > 1 else 1.0}

    monkeypatch.setattr(ledger, "RIVALS", 4)
    spec = spec_of({"eta": {"low": 0.01, "high": 1}, "epochs": 12}, sampler="random", budget={"trials": 30})
    trials = Simulation(spec, worse_with_each_trial_at_the_second_rung, slots=30).run().trials
    assert [trial.number for trial in trials if trial.state == "complete"] == [0]

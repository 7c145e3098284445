import math
from statistics import fmean
from unittest.mock import patch

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState, create_trial

from paceline.search.sampling.sampler import GuidedTPESampler, _scores
from tests.search.simulation import Simulation, spec_of


def noisy_search(sampler, seed, sign=1):
    """How far the last draws lie from the optimum, in the one parameter of four that matters most."""
    luck = np.random.default_rng(seed)

    def objective(trial):
        rate, width = trial.suggest_float("rate", 1e-4, 1, log=True), trial.suggest_int("width", 8, 64, step=8)
        idle = trial.suggest_float("a", 0, 1) + trial.suggest_float("b", 0, 1)
        return sign * (math.log10(rate / 1e-3) ** 2 + width / 200 + idle / 10 + luck.normal(0, 0.5))

    study = optuna.create_study(sampler=sampler, direction="minimize" if sign > 0 else "maximize")
    study.optimize(objective, 40)
    assert {trial.params["width"] for trial in study.trials} <= set(range(8, 65, 8))
    return fmean(math.log10(trial.params["rate"] / 1e-3) ** 2 for trial in study.trials[20:])


def test_on_a_noisy_objective_it_wastes_fewer_trials_than_tpe_alone():
    ours = fmean(noisy_search(GuidedTPESampler(seed), seed) for seed in range(8))
    assert ours < 0.75 * fmean(noisy_search(optuna.samplers.TPESampler(seed=seed), seed) for seed in range(8))


def test_maximising_mirrors_minimising():
    assert noisy_search(GuidedTPESampler(0), 0, sign=-1) == noisy_search(GuidedTPESampler(0), 0)


def test_trials_rank_by_constraints_then_score():
    diverged = create_trial(state=TrialState.PRUNED)
    best_first = [
        create_trial(value=0.5),
        create_trial(value=0.9),
        diverged,
        create_trial(value=0.1, constraints={"parameters": 1.0}),
    ]
    scores = _scores([*reversed(best_first), diverged], 1)
    assert (np.diff(scores[:-1]) < 0).all() and scores[-1] == scores[1]


@pytest.mark.parametrize("directions", [1, 2])
def test_choices_and_several_objectives_get_tpes_own_draws(directions):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        return (x, 1 - x) if directions == 2 else x + trial.suggest_categorical("c", [0, 1])

    def draws(sampler):
        study = optuna.create_study(sampler=sampler, directions=["minimize"] * directions)
        study.optimize(objective, 14)
        return [trial.params for trial in study.trials]

    assert draws(GuidedTPESampler(0)) == draws(optuna.samplers.TPESampler(seed=0))


@pytest.mark.parametrize(("slots", "guided"), [(40, True), (80, False)])
def test_one_gpus_trials_are_guided_and_a_clusters_are_not(slots, guided):
    simulation = Simulation(spec_of(pruner="none", budget={"trials": 200}), slots=12)
    simulation.step()
    simulation.slots = slots  # these are still running when the first end
    with patch("paceline.search.sampling.sampler._scores", wraps=_scores) as scoring:
        simulation.run(9)
    assert len(simulation.given) == slots + 12 and scoring.called == guided


@pytest.mark.parametrize(("pruner", "guided"), [("none", True), ("asha", False)])
def test_a_pruned_study_is_not_guided(pruner, guided):
    with patch("paceline.search.sampling.sampler._scores", wraps=_scores) as scoring:
        Simulation(spec_of(pruner=pruner)).run()
    assert scoring.called == guided

"""The default sampler and pruner, through the real coordinator, on made-up learning curves."""

import math
from statistics import fmean

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.search.sampling import algorithms
from tests.search.simulation import EPOCHS, Simulation, spec_of

SPACE = {
    "eta": {"low": 1e-4, "high": 1, "log": True},
    "p_s": {"low": 0, "high": 1},
    "p_h": {"low": 0.5, "high": 1},
    "optimizer": ["sgd", "adamw"],
}


def study(seed=0, trials=48, **changes):
    defaults = {"name": f"sim-{seed}-{len(changes)}", "pruner": "auto", "grace": None, "seed": seed}
    return spec_of(SPACE, budget={"trials": trials}, **defaults | changes)


def final_loss(values):
    """The choice moves the best rate."""
    best = 1e-3 if values["optimizer"] == "adamw" else 0.1
    return 0.5 + math.log10(values["eta"] / best) ** 2 + values["p_s"] / 3 + 0.5 * (values["optimizer"] == "sgd")


def annealing(assignment, epoch):
    """The better a trial ends, the worse its last weights look until then. Its mean weights tell the truth."""
    loss = final_loss(assignment.values) * np.random.default_rng([assignment.seed, epoch]).lognormal(0, 0.05)
    return {"val_loss": loss if epoch == EPOCHS else 50 + 1 / loss, "averaged/val_loss": loss + 2 / epoch}


def kept_and_spent(simulation):
    best = sorted(simulation.trials, key=lambda trial: final_loss(trial.params))[:5]
    return fmean(t.state == "complete" for t in best), fmean(t.epochs / EPOCHS for t in simulation.trials)


def test_winners_that_trail_until_the_annealing_are_kept_where_asha_loses_them():
    kept, spent = np.mean(
        [kept_and_spent(Simulation(study(n, sampler="random"), annealing).run()) for n in range(3)], 0
    )
    assert kept >= 0.8 and spent < 0.5
    assert kept_and_spent(Simulation(study(sampler="random", pruner="asha", grace=2), annealing).run())[0] < 0.5


def test_rungs_whose_scores_have_told_nothing_prune_less():
    def lottery(assignment, epoch):
        luck = np.random.default_rng([assignment.seed, epoch]).random()
        return annealing(assignment, epoch) | {"averaged/val_loss": luck}

    telling, blind = (
        fmean(kept_and_spent(Simulation(study(n + first, sampler="random"), curve).run())[1] for n in range(3))
        for first, curve in ((0, annealing), (10, lottery))
    )
    assert telling < 0.8 * blind


def test_sampler_wastes_fewer_trials_than_tpe_under_pruning_and_with_a_choice():
    def late(simulation):
        return fmean(math.log(final_loss(trial.params)) for trial in simulation.run().trials[12:])

    ours = fmean(late(Simulation(study(n, 30), annealing, 2)) for n in range(4))
    theirs = fmean(
        late(Simulation(study(n + 10, 30), annealing, 2, sampler=optuna.samplers.TPESampler(seed=n))) for n in range(4)
    )
    assert ours < theirs


@given(st.integers(0, 10**6), st.integers(1, 4), st.uuids())
def test_some_trial_always_completes(seed, trials, name):
    def noise(assignment, epoch):
        return {"val_loss": np.random.default_rng([assignment.seed, epoch]).random()}

    simulation = Simulation(study(seed, trials, name=name.hex, scored_at="last"), noise).run()
    counts = simulation.summary["counts"]
    simulation.study.delete()
    assert counts["complete"]


def test_maximising_mirrors_minimising():
    def mirrored(assignment, epoch):
        row = annealing(assignment, epoch)
        return row | {name.replace("loss", "error"): -value for name, value in row.items()}

    low = Simulation(study(trials=20), annealing).run()
    high = Simulation(study(trials=20, objective="val_error", maximize=["val_error"]), mirrored).run()
    assert [(t.state, t.params) for t in low.trials] == [(t.state, t.params) for t in high.trials]


def test_a_large_cohort_starts_in_waves_so_that_the_sampler_can_learn():
    simulation = Simulation(study(trials=32), annealing, slots=32).run(steps=1)
    assert len(simulation.given) == 11
    assert len(simulation.run(steps=2).given) == 32  # after the first rung


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {3, 6, 12, 25, 50}),
        ({"grace": 20}, {20, 25, 50}),
        ({"objective": "parameters"}, set()),
        ({"constraints": {"val_error": {"max": 0.1}}}, set()),
        ({"pruner": "asha"}, {25}),
        ({"pruner": "asha", "grace": 5}, {5, 15, 45}),
    ],
)
def test_rungs(changes, expected):
    assert algorithms.rungs(study(**changes), 100) == expected

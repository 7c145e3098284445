"""The default sampler and pruner, through the real coordinator, on made-up learning curves."""

from statistics import fmean

import pytest

from paceline.search.sampling import algorithms, history
from paceline.search.spec.study_spec import Budget
from tests.benchmarks.curves import Synthetic
from tests.benchmarks.quality import best, endless, random_search, search, within
from tests.benchmarks.simulated import usps_spec
from tests.search.simulation import Simulation, spec_of

EPOCHS = 8
SPEC = usps_spec(f"params.epochs={EPOCHS}")


def test_defaults_beat_random_search_with_a_quarter_of_its_epochs():
    task, specs = Synthetic(SPEC), [endless(SPEC, seed) for seed in range(5)]
    ours = [best(within(search(spec, task, 2), 40 * EPOCHS)).loss for spec in specs]
    theirs = [best(random_search(spec, task, 160)).loss for spec in specs]
    assert fmean(ours) < fmean(theirs)


@pytest.mark.parametrize(("changes", "kept"), [((), True), (("pruner=asha",), False)])
def test_trial_that_trails_until_the_annealing_is_lost_only_if_pruning_was_asked_for(changes, kept):
    def curve(values, seed):
        return [0.9] * (EPOCHS - 1) + [0.1] if values["lambda2"] > 1e-3 else [0.5] * EPOCHS

    spec = endless(usps_spec(f"params.epochs={EPOCHS}", *changes), 0, budget=Budget(trials=6))
    rounds = search(spec, curve, 1, [{"lambda2": 1e-5}] * 5 + [{"lambda2": 1e-2}])
    assert best(within(rounds, 6 * EPOCHS)).loss == (0.1 if kept else 0.5)


def test_tpe_draws_parameters_jointly_when_more_trials_run_than_it_is_shown(monkeypatch):
    monkeypatch.setattr(history, "RUNNING", 2)
    simulation = Simulation(spec_of(pruner="none", budget={"trials": 40}), slots=12)
    simulation.step()
    simulation.slots = 24  # these are still running when the first end
    last = simulation.run().study.optuna().trials[24]
    assert any(key.startswith("tpe:relative_params") for key in last.system_attrs)


@pytest.mark.parametrize(("grace", "expected"), [(None, {25}), (5, {5, 15, 45}), (80, {80})])
def test_only_a_grace_that_asks_for_it_prunes_in_the_second_half(grace, expected):
    assert algorithms.rungs(SPEC.model_copy(update={"pruner": "asha", "grace": grace}), 100) == expected

import json
import math
from collections import Counter
from statistics import fmean

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.search.errors import StudyFailed
from paceline.search.studies import Studies
from paceline.search.worker.messages import Lost, Report, Request
from tests.search.simulation import EPOCHS, Simulation, bowl, spec_of


@pytest.mark.parametrize("sampler", ["tpe", "gp", "cmaes", "qmc", "random", "nsga2"])
def test_every_sampler_spends_exactly_its_budget_across_a_restart_without_repeating_itself(sampler):
    spec = spec_of(sampler=sampler, budget={"trials": 16})
    Simulation(spec).run(steps=4)
    trials = Simulation(spec).run().trials
    assert [trial.number for trial in trials if trial.finished] == list(range(16))
    assert len({tuple(trial.params.values()) for trial in trials}) == 16


@pytest.mark.parametrize("pruner", ["asha", "hyperband", "median"])
def test_every_pruner_saves_epochs_and_keeps_the_best(pruner):
    trials = Simulation(spec_of(pruner=pruner, sampler="random", budget={"trials": 40})).run().trials
    best = min(trials, key=lambda trial: trial.curve["val_loss"][0])
    assert best.state == "complete"
    assert sum(trial.epochs for trial in trials) < 0.8 * 40 * EPOCHS


@pytest.mark.parametrize(("scored_at", "epoch"), [("best", 3), ("last", EPOCHS)])
def test_trial_is_scored_at_its_best_epoch_unless_the_last_is_asked_for(scored_at, epoch):
    def curve(assignment, epoch):
        return bowl(assignment, EPOCHS - abs(epoch - 3))

    simulation = Simulation(spec_of(pruner="none", scored_at=scored_at), curve).run()
    assert {trial.state for trial in simulation.trials} == {"complete"}
    for trial in simulation.trials:
        assert (trial.value, trial.metrics["val_error"]) == (trial.curve["val_loss"][epoch - 1], trial.value / 100)
    assert simulation.study.optuna().best_value == simulation.summary["best"]["value"]


def test_grid_visits_each_point_once_and_knows_of_conditions():
    params = {"augment": [False, True], "augment_strength": [0.5, 1.0], "width": {"low": 4, "high": 12, "step": 4}}
    spec = spec_of(params, sampler="grid", budget={"trials": 100})
    Simulation(spec).run(steps=3)
    points = [
        (t.params["width"], t.params["augment"], t.params.get("augment_strength"))
        for t in Simulation(spec).run().trials
    ]
    assert Counter(points) == Counter((w, *a) for w in (4, 8, 12) for a in [(False, None), (True, 0.5), (True, 1.0)])


def test_baseline_and_enqueued_trials_go_first_and_are_never_pruned():
    spec = spec_of(baseline={"eta": 1.0, "p_s": 1.0}, enqueue=[{"eta": 0.03}, {"eta": 0.001, "p_s": 0.9}])
    simulation = Simulation(spec).run()
    first = simulation.trials[:3]
    assert [(t.origin, t.state, t.params["eta"]) for t in first] == [
        ("baseline", "complete", 1.0),
        ("enqueued", "complete", 0.03),
        ("enqueued", "complete", 0.001),
    ]
    assert simulation.summary["baseline"]["value"] > simulation.summary["best"]["value"]


def test_users_own_sampler_and_pruner_objects_are_used():
    sampler = optuna.samplers.GridSampler({"eta": [0.03, 1.0], "p_s": [0.3]})
    pruner = optuna.pruners.ThresholdPruner(upper=2, n_warmup_steps=5)
    trials = Simulation(spec_of(), slots=1, sampler=sampler, pruner=pruner).run().trials
    assert sorted((t.params["eta"], t.state, t.epochs) for t in trials) == [
        (0.03, "complete", EPOCHS),
        (1.0, "pruned", 5),
    ]


def blows_up(assignment, epoch):
    """The loss improves with eta right up to a cliff, which takes two epochs to show."""
    eta = assignment.values["eta"]
    loss = math.nan if eta > 0.02 and epoch > 1 else 1 / epoch - math.log10(eta)
    return {"train_loss": loss, "val_loss": loss}


def test_four_endings_are_distinct_and_none_breaks_json():
    def curve(assignment, epoch):
        if assignment.key == "trial-2":
            raise RuntimeError("bad luck")
        return blows_up(assignment, epoch)

    simulation = Simulation(spec_of(sampler="random", grace=2, budget={"trials": 40}), curve).run()
    assert {trial.state for trial in simulation.trials} == {"complete", "pruned", "diverged", "failed"}
    assert all(
        (trial.state == "diverged") == (trial.params["eta"] > 0.02) for trial in simulation.trials if not trial.reason
    )
    assert simulation.trials[2].reason == "bad luck"
    assert simulation.summary["best"]["params"]["eta"] <= 0.02
    json.dumps([simulation.summary, [vars(trial) for trial in simulation.trials]], allow_nan=False)


@pytest.mark.parametrize("sampler", ["tpe", "cmaes"])
def test_sampler_learns_to_avoid_the_region_that_diverges(sampler):
    def curve(assignment, epoch):
        return bowl(assignment, epoch) | ({"val_loss": math.nan} if assignment.values["p_s"] > 0.45 else {})

    late = Simulation(spec_of(sampler=sampler, budget={"trials": 120}), curve).run().trials[60:]
    assert fmean(trial.state == "diverged" for trial in late) < 0.25  # 0.55 at random


def test_infinite_objective_never_wins():
    def curve(assignment, epoch):
        return bowl(assignment, epoch) | ({"val_error": -math.inf} if assignment.key == "trial-0" else {})

    simulation = Simulation(spec_of(objective="val_error", pruner="none"), curve).run()
    assert simulation.trials[0].state == "failed"
    assert simulation.summary["best"]["value"] > 0


def test_study_whose_first_trials_all_fail_stops_early_and_says_why():
    def curve(assignment, epoch):
        raise RuntimeError("shapes cannot be multiplied")

    simulation = Simulation(spec_of(budget={"trials": 1000}), curve, slots=1)
    with pytest.raises(StudyFailed, match=r"first 5 trials all failed.*shapes cannot be multiplied"):
        simulation.run()
    assert len(simulation.trials) == 5


def test_target_ends_the_search():
    trials = Simulation(spec_of(budget={"target": 0.2}), slots=1).run().trials
    assert [trial.state == "complete" and trial.value <= 0.2 for trial in trials] == [False] * (len(trials) - 1) + [
        True
    ]


def test_spent_time_starts_no_trial_but_lets_those_in_flight_end():
    simulation = Simulation(spec_of(budget={"time": 60})).run(steps=1)
    simulation.coordinator.clock.searched = 60
    assert [trial.finished for trial in simulation.run().trials] == [True] * 4


def wider_is_better(assignment, epoch):
    return bowl(assignment, epoch) | {"val_error": 1 / assignment.values["width"] + assignment.values["p_s"]}


WIDTHS = {"width": {"low": 1, "high": 16}, "p_s": [0.0, 0.5]}


def test_several_objectives_give_the_pareto_front_and_the_first_picks_the_best():
    simulation = Simulation(spec_of(WIDTHS, objective=["val_error", "parameters"]), wider_is_better).run()
    assert {trial.state for trial in simulation.trials} == {"complete"}
    front = {tuple(trial.values) for trial in simulation.study.optuna().best_trials}
    assert {(t["value"], t["metrics"]["parameters"]) for t in simulation.summary["pareto"]} == front
    assert simulation.summary["best"]["value"] == min(front)[0]


def test_winner_meets_the_constraints_and_oversized_networks_stop_at_once():
    spec = spec_of(WIDTHS, objective="val_error", constraints={"parameters": {"max": 600}}, budget={"trials": 40})
    simulation = Simulation(spec, wider_is_better).run()
    assert 4 <= simulation.summary["best"]["params"]["width"] <= 6
    assert {(trial.epochs, trial.feasible) for trial in simulation.trials if trial.params["width"] > 6} == {(1, False)}


def test_maximised_objective_prefers_more():
    simulation = Simulation(spec_of(objective="val_error", maximize=["val_error"])).run()
    complete = [trial.value for trial in simulation.trials if trial.state == "complete"]
    assert simulation.summary["best"]["value"] == max(complete) == simulation.study.optuna().best_value


@settings(max_examples=12)
@given(st.lists(st.integers(1, 12), max_size=5), st.uuids())
def test_restarts_at_any_moment_lose_no_trial_and_repeat_none(lives, name):
    spec, ended = spec_of(name=name.hex), {}
    for steps in [*lives, 1000]:
        simulation = Simulation(spec).run(steps)
        assert not {assignment.key for assignment in simulation.given} & {f"trial-{number}" for number in ended}
        now = {trial.number: trial for trial in simulation.trials if trial.finished}
        assert ended.items() <= now.items()
        ended = now
    assert list(ended) == list(range(20))
    simulation.study.delete()


def test_pruner_remembers_its_rungs_after_a_restart():
    Simulation(spec_of(enqueue=[{"eta": 0.03, "p_s": 0.3}], budget={"trials": 1})).run()
    trials = Simulation(spec_of(enqueue=[{"eta": 0.03, "p_s": 0.3}], budget={"trials": 3}), slots=1).run().trials
    assert [(trial.state, trial.epochs) for trial in trials[1:]] == [("pruned", 1)] * 2


def test_lost_workers_trials_wait_then_go_to_another_and_the_old_worker_is_ignored():
    simulation = Simulation(spec_of(pruner="none"), slots=2).run(steps=3)
    coordinator, before = simulation.coordinator, simulation.given
    coordinator.lose("w", Lost("w", "killed"))
    coordinator.save()
    assert [trial.state.name for trial in simulation.study.optuna().trials] == ["WAITING"] * 2
    assert coordinator.exchange(Request("new", [], 2)).assignments == before
    late = coordinator.exchange(Request("w", ["trial-0"], 0, [Report("trial-0", 0, end="failed", reason="ghost")]))
    assert (late.forget, late.stop) == (["trial-0"], [])


def test_trial_enqueued_through_optuna_between_runs_is_taken_up():
    Simulation(spec_of(budget={"trials": 3})).run()
    Studies().get("sim").optuna().enqueue_trial({"eta": 0.5, "p_s": 0.25})
    trials = Simulation(spec_of(budget={"trials": 5})).run().trials
    assert (len(trials), trials[3].params, trials[3].finished) == (5, {"eta": 0.5, "p_s": 0.25}, True)


def test_database_storage_gives_the_same_study_as_the_journal(tmp_path, monkeypatch):
    def outcome():
        Simulation(spec_of(budget={"trials": 12})).run(steps=4)
        return [(t.state, t.params, t.rungs, t.curve) for t in Simulation(spec_of(budget={"trials": 12})).run().trials]

    on_journal = outcome()
    monkeypatch.setenv("PACELINE_STORAGE", f"sqlite:///{tmp_path}/optuna.db")
    assert outcome() == on_journal

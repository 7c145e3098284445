import math
from collections import Counter

import pytest

from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.search.driver.progress import Progress
from paceline.search.errors import StudyFailed
from paceline.search.storage.status import Status
from tests.search.simulation import EPOCHS, Simulation, spec_of

HEADS = SResNetModel().heads(SResNetParams())


def study(trials=3, top=3, racing=False):
    return spec_of(
        {"p_s": [0.1, 0.2, 0.3, 0.4]},
        enqueue=[{"p_s": p_s} for p_s in (0.1, 0.2, 0.3, 0.4)],
        budget={"trials": trials},
        confirm={"top": top, "seeds": 4, "racing": racing},
    )


def lucky_first(gap=0.1, best_head="softmax"):
    """In the search p_s = 0.1 scores best by luck. Over fresh seeds 0.2 is best, and 0.3 is `gap` behind."""

    def curve(assignment, epoch):
        p_s = assignment.values["p_s"]
        true = {0.1: 2.0, 0.2: 1.0, 0.3: 1.0 + gap, 0.4: 3.0}[p_s] + int(assignment.key[-1]) * 0.01
        loss = p_s if assignment.kind == "trial" else true
        return {"val_loss": loss, "heads": {name: 0.01 if name == best_head else 0.02 for name in HEADS}}

    return curve


def test_winner_is_chosen_by_its_mean_over_fresh_seeds_and_then_refitted():
    simulation = Simulation(study(), lucky_first(best_head="svm@0.01")).run()
    winner, verdict = simulation.coordinator.choice
    assert (winner.params["p_s"], verdict.head) == (0.2, "svm@0.01")
    assert dict(verdict.confirmed) == {"mean": pytest.approx(1.015), "sd": pytest.approx(0.0129, abs=1e-4), "seeds": 4}
    seeds = {kind: {a.seed for a in simulation.given if a.kind == kind} for kind in ("trial", "confirm", "refit")}
    assert [len(own) for own in seeds.values()] == [3, 4, 4]
    assert len(set.union(*seeds.values())) == 11
    assert {(a.values["p_s"], *a.exports.values()) for a in simulation.given if a.kind == "refit"} == {
        (0.2, "svm@0.01")
    }


@pytest.mark.parametrize(("gap", "within_noise"), [(0.02, True), (0.021, False)])
def test_runner_up_is_within_noise_when_a_t_test_cannot_tell_it_from_the_winner(gap, within_noise):
    runner_up = Simulation(study(), lucky_first(gap)).run().coordinator.choice[1].runner_up
    assert (runner_up.number, runner_up.within_noise) == (2, within_noise)


def test_leader_that_diverges_under_one_seed_loses_to_one_that_never_does():
    def curve(assignment, epoch):
        return lucky_first()(assignment, epoch) | ({"val_loss": math.nan} if assignment.key == "confirm-1-3" else {})

    assert Simulation(study(), curve).run().coordinator.choice[0].number == 2


def test_resumed_or_extended_study_trains_no_finished_member_again():
    first = Simulation(study(top=4), lucky_first()).run(steps=20)
    done = set(first.coordinator.stage.results)
    second = Simulation(study(top=4), lucky_first()).run()
    assert done and not done & {assignment.key for assignment in second.given}
    extended = Simulation(study(trials=4, top=4), lucky_first()).run()
    assert [assignment.key for assignment in extended.given] == ["trial-3", *(f"confirm-3-{n}" for n in range(4))]


def test_study_with_no_complete_trial_fails_and_says_why():
    with pytest.raises(StudyFailed, match=r"no trial completed \(3 diverged\)"):
        Simulation(study(), lambda assignment, epoch: {"val_loss": math.nan}).run()


def test_refit_whose_weights_are_damaged_trains_again_and_no_other():
    spec = spec_of(budget={"trials": 2}, confirm={"top": 1, "seeds": 2})
    refits = Simulation(spec).run().study.store / "refits"
    name = refits.names()[1]
    refits.put(name, refits.get(name)[:-20] + bytes(20))
    assert [assignment.key for assignment in Simulation(spec).run().given] == [name]


def seeds_given(simulation):
    return Counter(int(a.key.split("-")[1]) for a in simulation.given if a.kind == "confirm")


@pytest.mark.parametrize(("gap", "seeds"), [(0.5, {0: 2, 1: 2, 2: 2}), (0.001, {0: 2, 1: 4, 2: 4})])
def test_race_adds_seeds_only_to_leaders_that_cannot_be_told_apart(gap, seeds):
    simulation = Simulation(study(racing=True), lucky_first(gap)).run()
    assert (seeds_given(simulation), simulation.coordinator.choice[0].number) == (seeds, 1)
    assert not Simulation(study(racing=True), lucky_first(gap)).run().given


@pytest.mark.parametrize(("mean_loss", "stop"), [(0.5, (4, True)), (5.0, (4, False))])
def test_refit_stops_where_the_fresh_seeds_did_best_and_takes_mean_weights_if_those_are_better(mean_loss, stop):
    def curve(assignment, epoch):
        best = 2 if assignment.kind == "trial" else 4
        return {"val_loss": 1.0 + abs(epoch - best), "averaged/val_loss": mean_loss + abs(epoch - best)}

    simulation = Simulation(study(racing=True), curve).run()
    selection = simulation.coordinator.choice[1]
    assert (selection.epoch, selection.averaged, selection.confirmed.mean) == (*stop, min(mean_loss, 1))
    refits = {(a.until, a.values["epochs"], bool(a.averaged)) for a in simulation.given if a.kind == "refit"}
    assert refits == {(4, EPOCHS, stop[1])}


def test_settings_that_were_enqueued_twice_lead_once():
    spec = spec_of({"p_s": [0.3, 0.4]}, enqueue=[{"p_s": 0.3}] * 2 + [{"p_s": 0.4}], confirm={"top": 2, "seeds": 1})
    assert seeds_given(Simulation(spec).run()).keys() == {0, 2}


@pytest.mark.parametrize("slots", [1, 2, 16])
@pytest.mark.parametrize("seconds", [40, 100, 400])
def test_time_budget_covers_the_confirmation_and_the_refit(seconds, slots):
    spec = spec_of(budget={"time": seconds}, confirm={}, pruner="none", sampler="random")
    simulation = Simulation(spec, slots=slots).run()
    assert 0.6 * seconds < simulation.coordinator.clock.elapsed <= seconds
    assert {assignment.kind for assignment in simulation.given} == {"trial", "confirm", "refit"}
    again = Simulation(spec, slots=slots)
    again.coordinator.clock.elapsed = simulation.coordinator.clock.elapsed
    assert not again.run().given


def test_timed_study_that_is_resumed_keeps_its_time_to_search():
    spec = spec_of(budget={"time": 100}, confirm={}, pruner="none", sampler="random")
    first = Simulation(spec, slots=16).run(steps=62)
    first.study.set_status(Status(**Progress(first.coordinator, Status()).figures()).ended("stopped"))
    Simulation(spec, slots=16).run(steps=1)
    assert not first.study.record().out_of_time

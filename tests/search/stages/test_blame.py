import pytest

from paceline.search.worker.messages import Lost, Request
from tests.search.simulation import Simulation, spec_of

CRASH, STALL = "it crashed: Segmentation fault", "it stalled for 21 seconds"


def die(simulation, keys, fault=None):
    """A new worker takes four trials, and dies. Returns what it was given."""
    given = simulation.coordinator.exchange(Request("w", [], 4)).assignments
    simulation.coordinator.lose("w", Lost("w", "killed", tuple(f"trial-{number}" for number in keys), fault))
    simulation.coordinator.save()
    return given


def test_cohort_that_crashes_is_tried_apart_and_only_the_culprit_fails_for_good():
    simulation = Simulation(spec_of(budget={"trials": 4}))
    die(simulation, [0, 1, 2], CRASH)
    for _ in range(3):
        assert [assignment.apart for assignment in die(simulation, [1], CRASH)] == [True, True, True, False]
    assert [trial.reason for trial in simulation.run().trials] == [None, CRASH, None, None]
    assert len(Simulation(spec_of(budget={"trials": 4})).run().trials) == 4


@pytest.mark.parametrize(("keys", "deaths", "failed"), [([2], 5, [2]), ([], 10, [0, 1, 2, 3])])
def test_trial_whose_worker_is_killed_again_and_again_fails_and_is_retried_by_the_next_run(keys, deaths, failed):
    simulation = Simulation(spec_of(budget={"trials": 4}))
    for _ in range(deaths):
        assert not any(trial.finished for trial in simulation.trials)
        die(simulation, keys)
    assert [trial.number for trial in simulation.trials if trial.state == "failed"] == failed
    for _ in range(2):
        trials = Simulation(spec_of(budget={"trials": 4})).run().trials
        assert [(t.retry_of, t.params, t.seed) for t in trials[4:]] == [
            (n, trials[n].params, trials[n].seed) for n in failed
        ]
    assert len(Simulation(spec_of(budget={"trials": 6})).run().trials) == 6 + len(failed)


def test_deaths_are_forgiven_once_the_trial_gets_further():
    simulation = Simulation(spec_of(budget={"trials": 1}, pruner="none"))
    for epochs in range(2, 8):
        simulation.run(epochs)
        simulation.coordinator.lose("w", Lost("w", "killed", ("trial-0",), CRASH))
        simulation.held = {}
    assert simulation.run().trials[0].state == "complete"


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ([STALL, STALL], None),
        ([STALL, STALL, CRASH, CRASH], None),
        ([STALL, STALL, CRASH, STALL], STALL),
        ([CRASH, STALL, CRASH, CRASH], CRASH),
    ],
)
def test_trial_fails_only_of_a_fault_that_it_has_shown_three_times(faults, reason):
    simulation = Simulation(spec_of(budget={"trials": 4}))
    for fault in faults:
        die(simulation, [1], fault)
    assert [trial.reason for trial in simulation.run().trials] == [None, reason, None, None]

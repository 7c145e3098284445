import pytest

from paceline.search.cluster.placement import Placement
from paceline.search.driver.workers import MAX_FAILED_STARTS, Workers
from paceline.search.errors import StudyFailed
from paceline.search.worker.messages import Lost, Request, Unusable
from tests.search.simulation import Simulation, spec_of


@pytest.fixture
def workers():
    return Workers(Simulation(spec_of(budget={"trials": 1})).coordinator)


def given(workers, *events):
    return [assignment.key for reply in workers.serve(list(events)).values() for assignment in reply.assignments]


def test_request_that_arrives_after_its_workers_death_takes_no_trial(workers):
    assert given(workers, Request("a/1", [], 1)) == ["trial-0"]
    assert given(workers, Lost("a", "killed"), Request("a/1", ["trial-0"], 1)) == []
    assert given(workers, Request("b/1", [], 1)) == ["trial-0"]


def test_replacement_takes_over_from_a_worker_whose_first_request_came_after_its_death(workers):
    assert given(workers, Lost("a", "killed"), Request("a/1", [], 1)) == ["trial-0"]
    assert given(workers, Request("a/2", [], 1)) == ["trial-0"]


def test_many_workers_may_die_together_as_they_start_but_not_one_again_and_again(workers):
    workers.serve([Lost(f"actor-{number}", "its node left") for number in range(64)])
    with pytest.raises(StudyFailed, match="keep dying as they start: no memory"):
        workers.serve([Lost("a", "no memory")] * MAX_FAILED_STARTS)


def test_study_leaves_the_gpus_only_when_none_of_them_can_be_used():
    left = []
    workers = Workers(Simulation(spec_of(budget={"trials": 1})).coordinator, lambda: left.append(True))
    assert given(workers, Placement(True, 1, 2, 2), Request("a/1", [], 1), Unusable("a/1", "its driver is old")) == [
        "trial-0"
    ]
    assert given(workers, Request("b/1", [], 1)) == ["trial-0"] and not left
    assert given(workers, Unusable("b/1", "so is this one"), Request("c/1", [], 1)) == [] and left == [True]
    assert given(workers, Placement(False, 1, 2, 2), Request("d/1", [], 1)) == ["trial-0"]

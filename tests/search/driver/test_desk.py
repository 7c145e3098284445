import pytest

from paceline.search.cluster.placement import Placement
from paceline.search.driver.desk import STILLBIRTHS, Desk
from paceline.search.errors import StudyFailed
from paceline.search.worker.messages import Lost, Request, Unusable
from tests.search.simulation import Simulation, spec_of


@pytest.fixture
def desk():
    return Desk(Simulation(spec_of(budget={"trials": 1})).coordinator)


def given(desk, *events):
    return [assignment.key for reply in desk.serve(list(events)).values() for assignment in reply.assignments]


def test_request_that_arrives_after_its_workers_death_takes_no_trial(desk):
    assert given(desk, Request("a/1", [], 1)) == ["trial-0"]
    assert given(desk, Lost("a", "killed"), Request("a/1", ["trial-0"], 1)) == []
    assert given(desk, Request("b/1", [], 1)) == ["trial-0"]


def test_replacement_takes_over_from_a_worker_whose_first_request_came_after_its_death(desk):
    assert given(desk, Lost("a", "killed"), Request("a/1", [], 1)) == ["trial-0"]
    assert given(desk, Request("a/2", [], 1)) == ["trial-0"]


def test_many_workers_may_die_together_as_they_start_but_not_one_again_and_again(desk):
    desk.serve([Lost(f"seat-{number}", "its node left") for number in range(64)])
    with pytest.raises(StudyFailed, match="keep dying as they start: no memory"):
        desk.serve([Lost("a", "no memory")] * STILLBIRTHS)


def test_study_leaves_the_gpus_only_when_none_of_them_can_be_used():
    left = []
    desk = Desk(Simulation(spec_of(budget={"trials": 1})).coordinator, lambda: left.append(True))
    assert given(desk, Placement(True, 1, 2, 2), Request("a/1", [], 1), Unusable("a/1", "its driver is old")) == [
        "trial-0"
    ]
    assert given(desk, Request("b/1", [], 1)) == ["trial-0"] and not left
    assert given(desk, Unusable("b/1", "so is this one"), Request("c/1", [], 1)) == [] and left == [True]
    assert given(desk, Placement(False, 1, 2, 2), Request("d/1", [], 1)) == ["trial-0"]

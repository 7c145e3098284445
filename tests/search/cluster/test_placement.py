import pytest

from paceline.search.cluster.placement import Placement, place
from tests.search.simulation import spec_of

HEAD, GPU_NODE = {"memory": 1e9}, {"CPU": 16, "GPU": 2}


@pytest.mark.parametrize(
    ("nodes", "gpus_may_come", "fixed", "expected"),
    [
        ([{"CPU": 2}], False, True, Placement(False, 1, 2, 2)),
        ([{"CPU": 64}], False, True, Placement(False, 8, 8, 8)),
        ([GPU_NODE], False, True, Placement(True, 1, 2, 2)),
        ([{"CPU": 4}], True, False, Placement(True, 1, 16, 0)),  # scaled to zero: waits, and not on the CPU
        ([HEAD, {"CPU": 2}], False, False, Placement(False, 1, 32, 2)),  # room for nodes that join
    ],
)
def test_one_worker_for_each_gpu_or_group_of_cores(nodes, gpus_may_come, fixed, expected):
    assert place(spec_of(budget={"trials": 256}), nodes, gpus_may_come, fixed) == expected

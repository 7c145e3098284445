"""Waits for a node that can hold a worker, and asks the autoscaler for it.

No autoscaler tells a driver which kinds of node it could add. One of version 2 does say which requests it cannot
meet, so a study finds GPU workers that are scaled to zero by asking for them.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from paceline.search.cluster.placement import MOST_TO_ADD, Placement, cluster_device, place
from paceline.search.errors import StudyFailed
from paceline.search.spec.study_spec import StudySpec

NODE_SECONDS = 60.0  # how long to wait where nothing suggests that a fitting node will come
SILENT_SECONDS = 120.0  # an autoscaler reports every five, and may take a minute to start
SILENT = "its autoscaler does not report. See its log; on Kubernetes it must be able to reach the API server"


def await_node(
    spec: StudySpec,
    fixed: bool,
    closing: threading.Event,
    announce: Callable[[Placement], None],
    cpu_only: bool = False,
) -> Placement | None:
    """None if the study ends first. `announce` hears of each placement that is waited for, and of the final one."""
    gpus_may_come = autoscaled = not fixed and is_autoscaler_v2(fetch_from_server=True)
    demand, hopeful, silent = _Demand(), time.monotonic(), False
    try:
        while not closing.is_set():
            # An autoscaler that has gone silent adds no node either.
            silent = autoscaled and demand.silence() > SILENT_SECONDS
            refused = autoscaled and (silent or demand.is_refused())
            # Only now, or a node that has just arrived would be missed.
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            placement = place(spec, nodes, gpus_may_come, fixed, cpu_only)
            if placement.present:
                announce(placement)
                return placement
            if fixed:
                raise StudyFailed(f"a worker needs {placement.describe()}, which this machine does not have")
            if placement != demand.placement:
                announce(placement)
                demand.ask(placement)
                hopeful = time.monotonic()
            elif refused and gpus_may_come:
                gpus_may_come = False
                continue
            # Without an autoscaler's word: a cluster whose workers are all away gets them back.
            kind = "GPU" if placement.gpu and cluster_device() == "gpu" else "CPU"
            if not (refused if autoscaled else any(node.get(kind) for node in nodes)):
                hopeful = time.monotonic()
            elif time.monotonic() - hopeful > NODE_SECONDS:
                cause = SILENT if silent else "none was added"
                raise StudyFailed(
                    f"a worker needs {placement.describe()}, which no node of the cluster has, and {cause}"
                )
            closing.wait(0.5)
        return None
    finally:
        demand.withdraw()


class _Demand:
    """Placement groups that wait, which is what every autoscaler acts on."""

    def __init__(self) -> None:
        self.placement: Placement | None = None
        self._bundle: dict[str, float] = {}
        self._groups: list[PlacementGroup] = []
        self._seen, self._seen_at = -1, time.monotonic()

    def ask(self, placement: Placement) -> None:
        self.withdraw()
        self.placement, self._bundle = placement, {name: n for name, n in placement.resources.items() if n}
        self._groups = [placement_group([self._bundle]) for _ in range(min(placement.workers, MOST_TO_ADD))]

    def withdraw(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def silence(self) -> float:
        """Seconds since the autoscaler last looked at the cluster."""
        if (seen := _autoscaling_state().last_seen_cluster_resource_state_version) != self._seen:
            self._seen, self._seen_at = seen, time.monotonic()
        return time.monotonic() - self._seen_at

    def is_refused(self) -> bool:
        """Requests past a group's maximum are infeasible too, so all must be, with no node on its way."""
        state = _autoscaling_state()
        infeasible = sum(
            [dict(request.resources_bundle) for request in gang.requests] == [self._bundle]
            for gang in state.infeasible_gang_resource_requests
        )
        return 0 < len(self._groups) <= infeasible and not (state.pending_instance_requests or state.pending_instances)


def _autoscaling_state() -> Any:
    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status()).autoscaling_state

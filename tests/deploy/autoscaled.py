"""Starts Ray's real autoscaler over pretended nodes, and prints where four studies would train.

Run it only in a process namespace of its own, whose end is what stops the nodes.
"""

import json
import os
import subprocess
import threading
from pathlib import Path

import psutil
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from paceline.search.cluster import nodes
from paceline.search.errors import StudyFailed
from paceline.search.spec.study_spec import parse_spec

STEPS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


def start_head():
    config = {
        "cluster_name": "pretended",
        "max_workers": 4,
        "provider": {
            "type": "external",  # as fake_multinode it needs a file that Ray's wheel leaves out
            "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
            "head_node_id": FAKE_HEAD_NODE_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
        "file_mounts": {},
        "cluster_synced_files": [],
    } | {f"{step}_commands": [] for step in STEPS}
    (file := Path.home() / "autoscaling.json").write_text(json.dumps(config))
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
    command = ["ray", "start", "--head", "--num-cpus=2", "--num-gpus=0", "--include-dashboard=false"]
    subprocess.run([*command, f"--autoscaling-config={file}"], env=os.environ | variables, check=True)


def outcome(**resources):
    spec = parse_spec({"name": "study", "data": "digits", "budget": {"trials": 64}, "resources": resources})
    try:
        where = nodes.await_node(spec, False, threading.Event(), lambda placement: None).describe()
    except StudyFailed as error:
        where = str(error)
    return [where, ray.cluster_resources().get("GPU", 0)]


if __name__ == "__main__":
    start_head()
    ray.init("auto", log_to_driver=False)
    nodes.NODE_SECONDS = 1
    outcomes = [outcome(threads=2), outcome(threads=3), outcome()]
    for process in psutil.process_iter(["cmdline"]):  # of this process namespace alone
        if any(word.endswith("autoscaler/v2/monitor.py") for word in process.info["cmdline"]):
            process.kill()
    nodes.SILENT_SECONDS = 4
    print(json.dumps([*outcomes, outcome(threads=2)]))

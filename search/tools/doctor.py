"""`paceline doctor`: which devices and engines work on this machine or cluster, and how fast."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.models.errors import one_line
from paceline.models.home import restore_home
from paceline.search.cluster import connection
from paceline.search.cluster.placement import cluster_device
from paceline.search.errors import StudyFailed, redact
from paceline.search.storage.file_store import Store
from paceline.search.studies import Studies
from paceline.search.worker.actor import check_store

WAIT_SECONDS = 600  # for a device to come free, and to compile its kernels
NO_GPU = "Ray sees no GPU. If there is one, `nvidia-smi` must list it, and CUDA_VISIBLE_DEVICES must not hide it"


@dataclass(frozen=True)
class EngineReport:
    model: str
    engine: str | None = None
    slots: int | None = None
    rate: float | None = None  # member-steps a second, of one worker
    problem: str | None = None  # why it would be passed over, and what to do


@dataclass(frozen=True)
class DeviceReport:
    node: str | None
    device: str  # cpu or gpu
    name: str | None = None
    problem: str | None = None  # why no study can train on it, and what to do
    engines: list[EngineReport] = field(default_factory=list)  # for each model, the fastest first


@dataclass(frozen=True)
class Diagnosis:
    ok: bool  # a study could run
    problems: list[str]  # that stop every study
    devices: list[DeviceReport]


def diagnose() -> Diagnosis:
    restore_home()
    connection.check_address()
    problems, devices, token = [], [], uuid4().hex
    store = Store.configured() / f"doctor-{token}"
    for setting, attempt in (
        ("PACELINE_STORAGE", lambda: Studies().all()),
        ("PACELINE_STORE", lambda: store.put("probe", token.encode())),
    ):
        try:
            attempt()
        except Exception as error:
            problems.append(f"{setting} cannot be used: {redact(one_line(error))}")
    try:
        wanted = cluster_device()
        with connection.connect():
            devices = _examine_nodes(None if problems else store, token)
        if not any(wanted in ("auto", report.device) and not report.problem for report in devices):
            problems.append("no device works" if wanted == "auto" else f"PACELINE_DEVICE is {wanted}, and none works")
    except StudyFailed as error:
        problems.append(str(error))
    except Exception as error:
        problems.append(f"Ray cannot be used: {redact(one_line(error))}")
    with suppress(OSError, ValueError):
        store.clear()
    return Diagnosis(not problems, problems, devices)


def _examine_nodes(store: Store | None, token: str) -> list[DeviceReport]:
    """A core of each node, and each GPU. Every one gets a process of its own, which may crash."""
    examine, pending = ray.remote(max_calls=1, max_retries=0)(_examine), {}
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        resources, address = node["Resources"], node["NodeManagerAddress"]
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        for device in ["cpu"] * bool(resources.get("CPU")) + ["gpu"] * int(resources.get("GPU", 0)):
            placed = examine.options(num_cpus=0, num_gpus=int(device == "gpu"), scheduling_strategy=here)
            pending[placed.remote(address, device, store, token)] = address, device
    ray.wait([*pending], num_returns=len(pending), timeout=WAIT_SECONDS)
    reports = []
    for result, (address, device) in pending.items():
        try:
            reports.append(ray.get(result, timeout=1))
        except TimeoutError:
            reports.append(DeviceReport(address, device, problem="it is busy or stuck; try again when no study runs"))
        except RayError as error:
            reports.append(DeviceReport(address, device, problem=f"its check crashed: {one_line(error)}"))
    if all(report.device == "cpu" for report in reports):
        reports.append(DeviceReport(None, "gpu", problem=NO_GPU))
    return reports


def _examine(node: str, kind: str, store: Store | None, token: str) -> DeviceReport:
    restore_home()
    import torch

    from paceline.models import device
    from paceline.models.training import samples

    if problem := (store and check_store(store, token)) or (kind == "gpu" and device.gpu_obstacle()):
        return DeviceReport(node, kind, problem=problem)
    found: list[dict[str, Any]] = list(samples.survey(device.prepare(kind == "gpu", threads=1)))
    name = torch.cuda.get_device_name() if kind == "gpu" else "one core"
    problem = None if any(row.get("rate") for row in found) else "no engine works on it"
    return DeviceReport(node, kind, name, problem, [EngineReport(**row) for row in found])

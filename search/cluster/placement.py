"""How many workers a study asks for, and of what size."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paceline.search.errors import StudyFailed
from paceline.search.spec.study_spec import MAX_TRIALS, StudySpec

WORKERS_PER_NODE = 8  # on CPUs; more trials at once would leave the sampler little to learn from
TRIALS_PER_GPU = 16  # a GPU is not worth starting for fewer
CORES_PER_GPU = 8  # the most that a training function gets unasked
MOST_TO_ADD = 32  # workers asked of a cluster that may grow

Node = Mapping[str, float]  # Ray's resources


@dataclass(frozen=True)
class Placement:
    gpu: bool
    threads: int
    workers: int  # to ask for
    present: int  # of them, how many the nodes that are up could hold
    gpus: float = 1  # for each worker, if it has any

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.threads, "GPU": self.gpus * self.gpu}

    def describe(self) -> str:
        gpus = "a GPU" if self.gpus == 1 else f"{self.gpus:g} GPUs"
        return f"{f'{gpus} and ' if self.gpu else ''}{self.threads} CPU core{'s' * (self.threads > 1)}"

    def holds(self, node: Node) -> int:
        return min(int(node.get(name, 0) / amount + 1e-9) for name, amount in self.resources.items() if amount)


def cluster_device() -> str:
    """What the cluster's operator chose for studies that leave the device open."""
    device = os.environ.get("PACELINE_DEVICE") or "auto"
    if device not in ("auto", "cpu", "gpu"):
        raise StudyFailed(f"PACELINE_DEVICE: expected auto, cpu or gpu, got {device!r}")
    return device


def asked_device(spec: StudySpec) -> str:
    if spec.resources.gpus is not None:
        return "gpu" if spec.resources.gpus else "cpu"
    return spec.resources.device if spec.resources.device != "auto" else cluster_device()


def place(
    spec: StudySpec, nodes: Sequence[Node], gpus_may_come: bool, fixed: bool, cpu_only: bool = False
) -> Placement:
    """`gpus_may_come` from an autoscaler that has not refused them. A `fixed` cluster never grows."""
    asked = spec.resources
    device = "cpu" if cpu_only else asked_device(spec)
    gpu = device == "gpu" or (device == "auto" and (gpus_may_come or any(node.get("GPU") for node in nodes)))
    trials = max(spec.budget.trials or MAX_TRIALS, spec.confirm.top * spec.confirm.seeds if spec.confirm else 1)
    useful = asked.workers or (math.ceil(trials / TRIALS_PER_GPU) if gpu and not spec.train else trials)
    cores = min((int(node["CPU"]) for node in nodes if node.get("CPU")), default=1)
    threads = asked.threads or (1 if gpu else max(1, cores // min(useful, WORKERS_PER_NODE)))
    gpus = asked.gpus or 1
    if gpu and spec.train and not asked.threads:  # its DataLoaders get the cores that come with its share of a node
        shares = (int(node.get("CPU", 0) * gpus / node["GPU"]) for node in nodes if node.get("GPU", 0) >= gpus)
        threads = max(1, min(min(shares, default=1), math.ceil(CORES_PER_GPU * gpus)))
    present = min(useful, sum(map(Placement(gpu, threads, 0, 0, gpus).holds, nodes)))
    workers = present if fixed else asked.workers or max(present, min(useful, MOST_TO_ADD))
    return Placement(gpu, threads, workers, present, gpus)

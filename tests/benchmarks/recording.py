"""Real learning curves, recorded once at quasi-random settings under several seeds, and then replayed.

python -m tests.benchmarks.recording [TASK ...]
"""

import argparse
import json
import math
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import qmc

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Schema
from paceline.models.data.loading import load
from paceline.models.home import data_dir
from paceline.search.spec.parsing import read_spec
from paceline.search.spec.study_spec import Range

CACHE = Path.home() / ".cache" / "paceline-curves"
NETS = Path(__file__).parents[2] / "examples" / "benchmark_nets.py"
SETTINGS, SEEDS = 256, 2
USPS_ROWS, TABLE_ROWS = 960, 2560


def _own(name, **params):
    common = {"dropout": {"low": 0, "high": 0.6}, "momentum": {"low": 0.5, "high": 0.98}, "epochs": 16}
    return ["usps", f"model={json.dumps(f'{NETS}:{name}')}", f"params={json.dumps(common | params)}"]


def _log(low, high):
    return {"low": low, "high": high, "log": True}


# A preset and its changes. The presets' ranges and schedules stay; `usps` shrinks to what a CPU trains in a second.
TASKS = {
    "digits": ["digits"],
    "usps": ["usps", "params.depth=6", "params.width=8", "params.dense=32", "params.batch_size=64", "params.epochs=16"],
    "mlp": _own("mlp", eta=_log(1e-4, 0.1), lambda2=_log(1e-6, 0.1), hidden=[32, 128], optimizer=["sgd", "adamw"]),
    "cnn": _own("cnn", eta=_log(1e-4, 0.3), lambda2=_log(1e-3, 3), width=[8, 16], optimizer="adamw", batch_size=64),
}


@cache
def task_spec(task):
    preset, *changes = TASKS[task]
    return read_spec(preset, ["confirm=none", "baseline={}", *changes])[0]


def domains(spec):
    return {name: domain for name, domain in spec.params.items() if isinstance(domain, Range | list)}


def to_unit(spec, values):
    """Another choice is further away than any other value of a range."""

    def share(value, domain):
        if isinstance(domain, list):
            return 10 * domain.index(value)
        scale = math.log if domain.log else float
        return (scale(value) - scale(domain.low)) / (scale(domain.high) - scale(domain.low))

    return np.array([share(values[name], domain) for name, domain in domains(spec).items()])


def from_unit(spec, point):
    def value(share, d):
        if isinstance(d, list):
            return d[int(share * len(d))]
        return float(d.low * (d.high / d.low) ** share if d.log else d.low + (d.high - d.low) * share)

    return {name: value(share, domain) for (name, domain), share in zip(domains(spec).items(), point, strict=True)}


def _dataset(task):
    if task == "mlp":
        table = pd.read_csv(data_dir() / "tables" / "california.csv").select_dtypes("number").dropna()
        table = table.sample(TABLE_ROWS + 2000, random_state=0).astype(np.float32)
        y = table.pop("median_house_value").to_numpy()[:, None]
        return Dataset(Schema((table.shape[1],), targets=1), table.to_numpy().copy(), y.copy(), TABLE_ROWS)
    data, _ = load(task_spec(task).data)
    if task == "digits":
        return data
    rows = np.r_[:USPS_ROWS, data.train_size : len(data.y)]
    halved = data.x[rows].reshape(-1, 1, 8, 2, 8, 2).mean((3, 5), dtype=np.float32)
    return Dataset(Schema((1, 8, 8), data.schema.classes), halved, data.y[rows], USPS_ROWS)


@cache
def _selector(task):
    from paceline.models.device import prepare
    from paceline.models.training.selection import Selector
    from paceline.models.training.subsets import DeviceData

    model = registry.find(task_spec(task).model)
    return Selector(model, DeviceData(_dataset(task), model.scaling, prepare(False, 1)))


def train(task, number, values):
    """Each seed's metrics by epoch, with those of the mean weights in at least eight of the epochs."""
    from paceline.models.training.cohort import Member

    selector, params = _selector(task), _selector(task).model.params(**task_spec(task).values(values))
    cohort = selector.cohort(Member(params, 0), SEEDS)
    slots = [cohort.add(Member(params, SEEDS * number + seed)) for seed in range(SEEDS)]
    stride = params.epochs // 8
    epochs = [cohort.train_epoch(slots if epoch % stride == 0 else ()) for epoch in range(1, params.epochs + 1)]
    return {"values": values, "curves": [[metrics[slot] for metrics in epochs] for slot in slots]}


def recorded(task):
    file = CACHE / f"{task}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def record(tasks):
    """Trains what the cache lacks, on all cores."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for task in tasks:
            spec, numbers = task_spec(task), range(len(recorded(task)), SETTINGS)
            points = qmc.Sobol(len(domains(spec)), rng=0).random(SETTINGS)
            with (CACHE / f"{task}.jsonl").open("a") as lines:
                for row in pool.map(
                    train, [task] * len(numbers), numbers, [from_unit(spec, points[n]) for n in numbers]
                ):
                    print(json.dumps(row), file=lines, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=TASKS)
    record(parser.parse_args().tasks or TASKS)

"""What the default pruner's mean weights cost, as a share of a trial that trains to its end."""

import time
from statistics import median

from paceline.models import registry
from paceline.models.data.loading import load
from paceline.models.device import prepare
from paceline.models.training.cohort import Member
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData
from paceline.search.sampling import algorithms
from paceline.search.spec.parsing import read_spec
from tests.benchmarks.recording import NETS

CASES = {  # a preset, its changes, and how often to time an epoch
    "digits": ("digits", [], 30),
    "usps": ("usps", [], 1),
    "own CNN on USPS": ("usps", [f"model={NETS}:cnn", "params={}"], 7),
    "own MLP on USPS": ("usps", [f"model={NETS}:mlp", "params={}"], 30),
}


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main():
    for name, (preset, changes, repeats) in CASES.items():
        spec = read_spec(preset, changes)[0]
        model = registry.find(spec.model)
        member = Member(model.params(**spec.values({"eta": 0.01})), 0)
        cohort = Selector(model, DeviceData(load(spec.data)[0], model.scaling, prepare(False, 1))).cohort(member, 1)
        cohort.add(member)
        cohort.train_steps(1)
        pairs = [(seconds(cohort.train_epoch), seconds(cohort.train_epoch, [0])) for _ in range(repeats)]
        extra, epochs = median(scored / plain - 1 for plain, scored in pairs), member.params.epochs
        share = extra * len(algorithms.rungs(spec, epochs)) / epochs
        print(f"{name:18}{extra:6.0%} of an epoch at each rung, {share:6.1%} of a trial's {epochs} epochs", flush=True)


if __name__ == "__main__":
    main()

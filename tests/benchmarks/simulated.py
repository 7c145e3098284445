"""The real coordinator and the real worker's bookkeeping, with learning curves looked up instead of trained."""

import tempfile
import time

import numpy as np
import torch
from optuna.storages import InMemoryStorage

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Schema
from paceline.models.model import AVERAGED
from paceline.search.driver.progress import Progress
from paceline.search.spec.parsing import read_spec
from paceline.search.spec.space import Space
from paceline.search.stages.coordinator import Coordinator
from paceline.search.storage.backends import Database
from paceline.search.storage.status import Status
from paceline.search.studies import Studies
from paceline.search.worker.training import Training

MODEL = registry.find("sresnet")
_NO_DATA = Dataset(Schema((1, 16, 16), tuple(range(10))), np.zeros((2, 1, 16, 16), np.uint8), np.zeros(2, int), 1)


class _ReplayedPool:
    engines, notes = frozenset({"simulated"}), frozenset()

    def __init__(self, slots, curves):
        self._slots, self._curves, self._jobs = slots, curves, {}

    def room(self, members):
        return self._slots - len(self._jobs)

    def add(self, key, members, states, epoch):
        self._jobs[key] = iter(self._curves(dict(members[0].params), members[0].seed))

    def remove(self, key):
        del self._jobs[key]

    def place(self, key):
        return None, []

    def train_epoch(self, averaged):
        rows = {key: next(curve) for key, curve in self._jobs.items()}
        return {
            key: {name: value for name, value in row.items() if key in averaged or not name.startswith(AVERAGED)}
            if isinstance(row, dict)
            else {"train_loss": row / 2, "val_loss": row, "val_error": row / 3}
            for key, row in rows.items()
        }


def lottery(values, seed):
    """A curve that depends on the seed alone, so that the pruner ends the same share of trials all through a study."""
    return (np.random.default_rng(seed).uniform(0.1, 1) + 1 / np.arange(1, values["epochs"] + 1)).tolist()


def simulated_training(spec, slots, curves, model=MODEL):
    """A `Training` whose trials yield `curves(values, seed)`: each epoch's metrics, or only its validation loss."""
    training = Training(spec, model, _NO_DATA, torch.device("cpu"), None)
    training._pool = _ReplayedPool(slots, curves)
    return training


def usps_spec(*overrides):
    return read_spec("usps", ["confirm=none", "baseline={}", *overrides])[0]


def study_in_memory(spec):
    with tempfile.TemporaryDirectory() as folder:
        studies = Studies(f"{folder}/unused.log")
    studies.catalogue = Database(InMemoryStorage())
    return studies.admit(spec)


class TimedLoop:
    """One turn of the driver's loop, timed by `clock`."""

    def __init__(self, study, clock=time.perf_counter):
        self.coordinator = Coordinator(study, Space(study.spec, MODEL))
        self._progress, self._clock = Progress(self.coordinator, Status()), clock
        self.seconds = dict.fromkeys(("sampling and pruning", "writing", "syncing and status"), 0.0)

    def serve(self, requests):
        """The replies by worker, the seconds until they could be sent, and the seconds until the next turn."""
        coordinator, times = self.coordinator, [self._clock()]
        replies = {request.worker: coordinator.exchange(request) for request in requests}
        times.append(self._clock())
        coordinator.save()
        times.append(self._clock())
        coordinator.search.ledger.sync()
        self._progress.figures()
        times.append(self._clock())
        for part, seconds in zip(self.seconds, np.diff(times), strict=True):
            self.seconds[part] += seconds
        return replies, times[2] - times[0], times[3] - times[0]

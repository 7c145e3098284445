"""Small cohorts, trained for a moment, for the tests of heads and predictors."""

from dataclasses import replace

import numpy as np
import torch

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Schema, Split
from paceline.models.data.loading import load
from paceline.models.training.cohort import Member
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData, Rows

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def digits():
    whole, _ = load("digits")
    return Dataset(replace(whole.schema, classes=NAMES), whole.x[:600], whole.y[:600], 400)


def table():
    """Two targets far from the unit scale."""
    x = np.random.default_rng(0).uniform(-5, 20, (600, 3)).astype(np.float32)
    y = np.stack([1000 + 10 * x[:, 0], 5 * (x[:, 1] - x[:, 2])], 1)
    return Dataset(Schema((3,), targets=2, columns=("a", "b", "c")), x, y, 400)


def validation(dataset):
    return Split(dataset.x[dataset.train_size :], dataset.y[dataset.train_size :])


def train(name, dataset, rows=None, device="cpu", **settings):
    """A cohort with a member for each of `rows` (by default two) and one empty slot, and its last metrics."""
    model = registry.find(name)
    members = [Member(model.params(**settings), seed, own) for seed, own in enumerate(rows or [Rows()] * 2)]
    selector = Selector(model, DeviceData(dataset, model.scaling, torch.device(device)))
    cohort = selector.cohort(members[0], len(members) + 1)
    for member in members:
        cohort.add(member)
    return cohort, [cohort.train_epoch() for _ in range(members[0].params.epochs)][-1]


def classifier(**more):
    return train("sresnet", digits(), depth=4, width=4, dense=16, epochs=3, batch_size=32, schedule="cosine", **more)


def regressor():
    return train("dbn", table(), fine_tuning="backprop", hidden1=16, hidden2=16, epochs=10, batch_size=32)

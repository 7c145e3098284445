"""A network of each kind on made-up images, to show which engines work on a device and how fast."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Schema
from paceline.models.errors import one_line
from paceline.models.training import timing
from paceline.models.training.cohort import Member
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData

# The built-in models at their default sizes, on images of USPS's size.
MODELS = {"sresnet": "sresnet", "dbn": "dbn", "your own MLP": f"{__name__}:mlp", "your own CNN": f"{__name__}:cnn"}
SCHEMA, ROWS = Schema((1, 16, 16), tuple(range(10))), 2048
SECONDS = 0.5  # of timing, for each engine


def mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, num_classes))


def cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    maps = nn.LazyConv2d(16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*maps, nn.Flatten(), nn.LazyLinear(num_classes))


def survey(device: torch.device) -> Iterator[dict[str, Any]]:
    """For each model and engine, the fastest first: its rate in member-steps a second, or why it cannot be used."""
    random = np.random.default_rng(0)
    x, y = random.random((ROWS, *SCHEMA.input_shape), np.float32), random.integers(SCHEMA.outputs, size=ROWS)
    for title, name in MODELS.items():
        model = registry.find(name)
        selector = Selector(model, DeviceData(Dataset(SCHEMA, x, y, ROWS), model.scaling, device))
        member = Member(model.params(eta=0.01), 0)
        try:
            for option, obstacle in selector.survey(member):
                if obstacle:
                    yield {"model": title, "problem": obstacle}
                    continue
                cohort = timing.fill(selector.cohort(member, option.slots(), option), member)
                rate = round(cohort.slots / timing.step_seconds(cohort, SECONDS), 1)
                yield {"model": title, "engine": cohort.engine.label, "slots": cohort.slots, "rate": rate}
        except Exception as error:
            yield {"model": title, "problem": one_line(error.__cause__ or error)}

"""A small network that crashes at one dropout rate and hangs at another. Otherwise it mostly sleeps."""

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

from torch import nn

CRASHING, HANGING = 0.3125, 0.34375


class Net(nn.Sequential):
    def __init__(self, input_shape, num_classes, dropout=0.1):
        super().__init__(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, num_classes))

    def forward(self, x):
        if self[3].p == CRASHING:
            ctypes.string_at(0)
        if self[3].p == HANGING:
            time.sleep(1e6)
        if os.environ.get("RAY_JOB_ID") and self.training:  # on a worker
            time.sleep(0.1)
            with suppress(FileNotFoundError):
                Path(os.environ["PACELINE_HOME"], "hang-once").unlink()
                time.sleep(1e6)
        return super().forward(x)

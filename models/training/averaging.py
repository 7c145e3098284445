"""The mean of the weights over one epoch.

A high learning rate keeps the weights jumping around a minimum. Their mean lies near it, as annealed weights will, so
it shows what a trial is going to become.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from paceline.models.engine import Memory

SAMPLES = 16  # of the weights, spread over the epoch
STATISTICS_ROWS = 256  # from which batch norm's statistics are taken again


class Average:
    def __init__(self, memory: Memory, steps: int) -> None:
        self._memory, self._steps, self._stride = memory, steps, math.ceil(steps / SAMPLES)
        self._total, self._count = torch.zeros_like(memory.weights), 0

    def observe(self, taken: int) -> None:
        """Call after each step, with the number taken so far in this epoch."""
        if (self._steps - taken) % self._stride == 0:
            self._total += self._memory.weights
            self._count += 1

    @contextmanager
    def in_place(self, batch_size: int, stand_still: Callable[[int], None]) -> Iterator[None]:
        """Within the block the engine holds the mean weights. Afterwards it is exactly as it was.

        `stand_still(count)` must take that many steps at a learning rate of 0.
        """
        memory = self._memory
        statistics = [tensor for tensor, _ in memory.statistics]
        with (memory if statistics else Memory(memory.weights, [], [])).restored():
            torch.div(self._total, self._count, out=memory.weights)
            if statistics:
                count = min(math.ceil(STATISTICS_ROWS / batch_size), self._steps)
                torch._foreach_zero_(statistics)
                stand_still(count)
                # A moving average that starts at 0 lacks this share of its weight.
                torch._foreach_div_(statistics, [1 - (1 - momentum) ** count for _, momentum in memory.statistics])
            yield

"""Where the kernels can run, and how many members a GPU should hold. Nothing here imports Triton."""

from dataclasses import dataclass

import torch

from paceline.models.engines.blocks import Block, units

MAX_CHANNELS = 64
MAX_SLOTS, MAX_STREAM_SLOTS = 32, 8
EVALUATION_BATCHES = 4  # an evaluation pass takes this many batches at once
# Elements in a first-group map of the whole cohort, per multiprocessor, at which launches stop being the limit.
# An H100 has 132 multiprocessors, which makes 32 members on USPS and 8 on MNIST.
BUSY_ELEMENTS = 90_000
MEMORY_SHARE = 0.7  # of what is free


def padded(channels: int) -> int:
    """Those that the kernels work on: a power of two, and at least a tensor core's 16."""
    return 1 << (max(16, channels) - 1).bit_length()


@dataclass(frozen=True)
class Demand:
    """What one member asks of a GPU."""

    blocks: tuple[Block, ...]
    batch_size: int
    weights: int
    head: int  # values that it computes for one row, after the blocks

    @property
    def _map_elements(self) -> int:
        return self.batch_size * max(unit.area * padded(unit.width) for unit in units(self.blocks))

    @property
    def _pieces(self) -> int:
        return max(unit.pieces for unit in units(self.blocks))

    def obstacle(self) -> str | None:
        if any(max(unit.width, unit.channels) > MAX_CHANNELS for unit in units(self.blocks)):
            return f"its kernels cover up to {MAX_CHANNELS} channels"
        if EVALUATION_BATCHES * self._pieces * self._map_elements >= 2**30:
            return "a batch of such images is too large for its kernels' 32-bit offsets"
        return None

    def member_bytes(self) -> int:
        """An upper estimate. A graph keeps a step's memory to itself, so evaluation comes on top."""
        sizes = [(unit, padded(unit.channels), unit.pieces * padded(unit.width)) for unit in units(self.blocks)]
        saved = self.batch_size * sum(unit.area * (inputs + maps) for unit, inputs, maps in sizes)
        working = self._map_elements * (5 + EVALUATION_BATCHES * (4 + self._pieces))
        filters = sum(unit.size**2 * inputs * maps for unit, inputs, maps in sizes)
        head = 4 * EVALUATION_BATCHES * self.batch_size * self.head
        return 2 * (saved + working) + 6 * filters + 32 * self.weights + head

    def slots(self, multiprocessors: int, free_bytes: int) -> int:
        """The smallest power of two that keeps the device busy, or fewer if memory is short."""
        busy = 1
        while busy < MAX_SLOTS and busy * self._map_elements < BUSY_ELEMENTS * multiprocessors:
            busy *= 2
        return max(1, min(busy, int(MEMORY_SHARE * free_bytes) // self.member_bytes()))

    def stream_slots(self, free_bytes: int) -> int:
        """Autograd keeps about twice as many maps as the kernels do, and in float32."""
        return max(1, min(MAX_STREAM_SLOTS, int(MEMORY_SHARE * free_bytes) // (4 * self.member_bytes())))


def capacity(device: torch.device) -> tuple[int, int]:
    """The GPU's multiprocessors, and its free bytes."""
    torch.cuda.empty_cache()  # what an earlier cohort left counts as free
    return torch.cuda.get_device_properties(device).multi_processor_count, torch.cuda.mem_get_info(device)[0]

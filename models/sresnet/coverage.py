"""Where the kernels can run, and how many members a GPU should hold. Nothing here imports Triton."""

import torch

from paceline.models.data.dataset import Schema
from paceline.models.sresnet import SResNetParams

MAX_CHANNELS = 64
MAX_SLOTS, MAX_STREAM_SLOTS = 32, 8
EVALUATION_BATCHES = 4  # an evaluation pass takes this many batches at once
# Elements in a first-group map of the whole cohort, per multiprocessor, at which launches stop being the limit.
# An H100 has 132 multiprocessors, which makes 32 members on USPS and 8 on MNIST.
BUSY_ELEMENTS = 90_000
MEMORY_SHARE = 0.7  # of what is free


def _map_elements(params: SResNetParams, schema: Schema) -> int:
    _, height, width = schema.input_shape
    return params.batch_size * height * width * params.padded_width(schema)


def uncovered_shape(params: SResNetParams, schema: Schema) -> str | None:
    if max(params.width, schema.input_shape[0]) > MAX_CHANNELS:
        return f"its kernels cover up to {MAX_CHANNELS} channels"
    if EVALUATION_BATCHES * params.pieces * _map_elements(params, schema) >= 2**30:
        return "a batch of such images is too large for its kernels' 32-bit offsets"
    return None


def member_bytes(params: SResNetParams, schema: Schema, weights: int) -> int:
    """An upper estimate of a slot's memory. A graph keeps a step's memory to itself, so evaluation comes on top."""
    layers = 1 + sum(2 * blocks / 4**group for group, blocks in enumerate(params.groups))
    saved, working = (1 + params.pieces) * layers, 5 + EVALUATION_BATCHES * (4 + params.pieces)
    padded_filters = params.depth * params.pieces * (params.filter_size * params.padded_width(schema)) ** 2
    head = 40 * EVALUATION_BATCHES * params.batch_size * params.dense
    return int(2 * _map_elements(params, schema) * (saved + working)) + 6 * padded_filters + 24 * weights + head


def slots(params: SResNetParams, schema: Schema, weights: int, multiprocessors: int, free_bytes: int) -> int:
    """The smallest power of two that keeps the device busy, or fewer if memory is short."""
    busy = 1
    while busy < MAX_SLOTS and busy * _map_elements(params, schema) < BUSY_ELEMENTS * multiprocessors:
        busy *= 2
    return max(1, min(busy, int(MEMORY_SHARE * free_bytes) // member_bytes(params, schema, weights)))


def stream_slots(params: SResNetParams, schema: Schema, weights: int, free_bytes: int) -> int:
    """Autograd keeps about twice as many maps as the kernels do, and in float32."""
    return max(1, min(MAX_STREAM_SLOTS, int(MEMORY_SHARE * free_bytes) // (4 * member_bytes(params, schema, weights))))


def capacity(device: torch.device) -> tuple[int, int]:
    """The GPU's multiprocessors, and its free bytes."""
    torch.cuda.empty_cache()  # what an earlier cohort left counts as free
    return torch.cuda.get_device_properties(device).multi_processor_count, torch.cuda.mem_get_info(device)[0]

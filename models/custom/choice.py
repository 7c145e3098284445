"""Orders the engines and sizes the cohort by rule, never by the clock, so that a rerun rounds as the first run did.

The CPU's rules come from tests/benchmarks/own_model_steps.py.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch

from paceline.models.custom.engines import ChannelsLastOneByOne, OneByOne, Simd, Stacked, Streams, Taped
from paceline.models.custom.fused import Fused
from paceline.models.custom.trace import Trace
from paceline.models.data.dataset import Schema
from paceline.models.device import triton_obstacle
from paceline.models.engine import Engine, Option, Unavailable
from paceline.models.engines.fused import coverage
from paceline.models.params import Params

if TYPE_CHECKING:
    from paceline.models.custom import CustomModel

type Kind = type[OneByOne | Stacked | Streams]

CPU_VALUES = 8_000_000  # that a stacked step may touch: past this it waits for memory, and stacking gains nothing
TAPED_PARAMETERS = 4_000_000  # a larger network gains nothing from a tape, and would wait long for its check
CPU_SLOTS, GPU_SLOTS = 16, 32
LEAST_SIMD_BATCH = 8  # a smaller one would leave most lanes empty
# Stacked, these become grouped convolutions, which are slower than separate ones.
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}


def _values(trace: Trace, rows: int) -> int:
    """Roughly what one member touches in a step: activations, and weights with their gradients and moments."""
    return rows * trace.activations + 4 * trace.parameters


def _demand(model: CustomModel, params: Params, schema: Schema, device: torch.device) -> coverage.Demand | None:
    """If the fused engine can take the network on this device."""
    trace = model.trace(params, schema)
    if device.type != "cuda" or "conv2d" not in trace.calls or not (leading := model.leading(params, schema)):
        return None
    demand = coverage.Demand(leading.blocks, params.batch_size, trace.parameters, trace.activations)
    return None if demand.obstacle() or triton_obstacle(device) else demand


def slots(model: CustomModel, params: Params, schema: Schema, device: torch.device) -> int:
    trace = model.trace(params, schema)
    if trace.obstacle:
        return 1
    if demand := _demand(model, params, schema, device):
        return demand.slots(*coverage.capacity(device))
    if device.type == "cuda":
        # Half of the card, at 16 bytes a value: the warm-up, the graph and evaluation each hold their own.
        room = torch.cuda.get_device_properties(device).total_memory // 32
        return max(1, min(GPU_SLOTS, room // _values(trace, max(params.batch_size, 512))))
    if trace.calls & CONVOLUTIONS:
        return 1
    fitting = min(CPU_SLOTS, CPU_VALUES // _values(trace, params.batch_size))
    return fitting if fitting >= 4 else 1


def _kinds(model: CustomModel, params: Params, schema: Schema, device: torch.device) -> list[Kind]:
    """Those that are faster than `OneByOne`, the fastest first."""
    trace = model.trace(params, schema)
    kinds: list[Kind] = []
    if slots(model, params, schema, device) > 1 and not trace.calls & CONVOLUTIONS:
        kinds.append(Stacked)
    if not trace.obstacle and device.type == "cuda":
        kinds += [Fused] * (_demand(model, params, schema, device) is not None)
        kinds.append(Streams)
    if device.type == "cpu" and "conv2d" in trace.calls and not trace.recomputes and "as_strided" not in trace.calls:
        kinds += [Simd] * (params.batch_size >= LEAST_SIMD_BATCH) + [ChannelsLastOneByOne]
    elif device.type == "cpu" and trace.replayable and trace.parameters <= TAPED_PARAMETERS:
        kinds.append(Taped)
    return kinds


def engine(model: CustomModel, params: Params, schema: Schema, count: int, device: torch.device) -> Engine:
    if obstacle := model.trace(params, schema).obstacle:
        raise Unavailable(f"{model.name} trains more slowly than it could, because {obstacle}")
    kind = [*_kinds(model, params, schema, device), OneByOne][0]
    alone = kind is Stacked and count == 1 and device.type == "cpu"
    return (Taped if alone else kind)(model, params, schema, count, device)


def fallbacks(model: CustomModel, params: Params, schema: Schema, device: torch.device) -> list[Option]:
    kinds = _kinds(model, params, schema, device)[0 if model.trace(params, schema).obstacle else 1 :]
    size = partial(slots, model, params, schema, device)
    return [Option(partial(kind, model, params, schema, device=device), size) for kind in kinds]

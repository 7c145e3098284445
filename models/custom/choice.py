"""Picks the engine and the cohort's size by rule, never by the clock, so that a rerun rounds as the first run did.

The CPU's rules come from tests/benchmarks/own_model_steps.py.
"""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from paceline.models.custom.blame import describe
from paceline.models.custom.engines import ChannelsLastMembers, Members, Stacked, Streams
from paceline.models.custom.trace import Trace, sample
from paceline.models.data.dataset import Schema
from paceline.models.engine import Batch, Engine
from paceline.models.params import Params

if TYPE_CHECKING:
    from paceline.models.custom import CustomModel

Kind = type[Members | Stacked | Streams]

CPU_VALUES = 8_000_000  # that a stacked step may touch: past this it waits for memory, and stacking gains nothing
CPU_SLOTS, GPU_SLOTS = 16, 32
# Stacked, these become grouped convolutions, which are slower than separate ones.
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
MANNERS = {Stacked: "under vmap", Streams: "as a CUDA graph", ChannelsLastMembers: "with channels-last maps"}


def _values(trace: Trace, rows: int) -> int:
    """Roughly what one member touches in a step: activations, and weights with their gradients and moments."""
    return rows * trace.activations + 4 * trace.parameters


def slots(model: CustomModel, params: Params, schema: Schema, device: torch.device) -> int:
    trace = model.trace(params, schema)
    if trace.obstacle:
        return 1
    if device.type == "cuda":
        # Half of the card, at 16 bytes a value: the warm-up, the graph and evaluation each hold their own.
        room = torch.cuda.get_device_properties(device).total_memory // 32
        return max(1, min(GPU_SLOTS, room // _values(trace, max(params.batch_size, 512))))
    if trace.calls & CONVOLUTIONS:
        return 1
    fitting = min(CPU_SLOTS, CPU_VALUES // _values(trace, params.batch_size))
    return fitting if fitting >= 4 else 1


def engine(model: CustomModel, params: Params, schema: Schema, count: int, device: torch.device) -> Engine:
    """The fastest engine that gets through a rehearsal."""
    trace = model.trace(params, schema)
    kinds: list[Kind] = []
    if not trace.obstacle and count > 1 and not trace.calls & CONVOLUTIONS:
        kinds.append(Stacked)
    if not trace.obstacle and device.type == "cuda":
        kinds.append(Streams)
    if device.type == "cpu" and "conv2d" in trace.calls and not trace.recomputes and "as_strided" not in trace.calls:
        kinds.append(ChannelsLastMembers)
    reason = trace.obstacle
    chosen: Kind = Members
    for kind in kinds:
        if (failure := _rehearse(kind, model, params, schema, device)) is None:
            chosen = kind
            break
        reason = reason or failure
    result = chosen(model, params, schema, count, device)
    result.note = reason and f"{model.name} trains more slowly than it could, because {reason}"
    return result


def _rehearse(kind: Kind, model: CustomModel, params: Params, schema: Schema, device: torch.device) -> str | None:
    """Why a throwaway engine of this kind fails on made-up rows, if it does."""
    x, y = (torch.stack([part, part]).to(device) for part in sample(schema))
    key = torch.zeros(2, dtype=torch.int32, device=device)
    batch = Batch(x, y, key.float(), key, key)
    try:
        trial, state = kind(model, params, schema, 2, device), model.build(params, schema).state_dict()
        for slot in range(2):
            trial.load(slot, params, state)
        trial.step(batch)
        if any(tensor.isnan().any() for tensor in (trial.predict(x), *trial.state(0).values())):
            return "it gave NaN in a rehearsal, as when weights are reached other than as attributes of a module"
        if trial.capturable:
            with _no_waiting():
                trial.step(batch)
    except Exception as error:  # whatever it is, `Members` either copes or raises it again
        return f"it failed {MANNERS[kind]}: {textwrap.shorten(describe(error), 240)}"
    return None


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raises where the host would wait for the GPU. A capture would too, but can leave CUDA unusable when it fails."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)

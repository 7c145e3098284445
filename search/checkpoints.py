"""A network in mid-training, as one safetensors file: each fold's state, and the learning curve so far."""

import json

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from paceline.models.cohort import Metrics
from paceline.models.engine import State

FORMAT = 1


def pack(states: list[State], curve: list[Metrics]) -> bytes:
    header = json.dumps({"format": FORMAT, "folds": len(states), "curve": curve}).encode()
    tensors = {f"{fold}/{name}": tensor for fold, state in enumerate(states) for name, tensor in state.items()}
    return save(tensors | {"header": torch.frombuffer(bytearray(header), dtype=torch.uint8)})


def unpack(content: bytes | None) -> tuple[list[State], list[Metrics]]:
    """Nothing for a missing or damaged file: training then starts again from its seed, to the same result."""
    try:
        tensors = load(content or b"")
    except SafetensorError:
        return [], []
    header = json.loads(tensors.pop("header").numpy().tobytes())
    states: list[State] = [{} for _ in range(header["folds"])]
    for name, tensor in tensors.items():
        fold, _, name = name.partition("/")
        states[int(fold)][name] = tensor
    return states, header["curve"]

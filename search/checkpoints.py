"""A network in mid-training, as one safetensors file: each fold's state, and the learning curve so far."""

import json

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from paceline.models.cohort import Metrics
from paceline.models.engine import State
from paceline.models.predictor import join, separate

FORMAT = 1


def pack(states: list[State], curve: list[Metrics]) -> bytes:
    header = json.dumps({"format": FORMAT, "curve": curve}).encode()
    return save(join(states) | {"header": torch.frombuffer(bytearray(header), dtype=torch.uint8)})


def unpack(content: bytes | None) -> tuple[list[State], list[Metrics]]:
    """Nothing for a missing or damaged file: training then starts again from its seed, to the same result."""
    try:
        tensors = load(content or b"")
    except SafetensorError:
        return [], []
    header = json.loads(tensors.pop("header").numpy().tobytes())
    return separate(tensors), header["curve"]

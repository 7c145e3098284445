"""A network in mid-training, as one safetensors file: each fold's state, and the learning curve so far."""

import json

import torch

from paceline.models import checksums
from paceline.models.engine import State
from paceline.models.predictor import join, separate
from paceline.models.training.cohort import Metrics

FORMAT = 1


def pack(states: list[State], curve: list[Metrics]) -> bytes:
    header = json.dumps({"format": FORMAT, "curve": curve}).encode()
    return checksums.dumps(join(states) | {"header": torch.frombuffer(bytearray(header), dtype=torch.uint8)})


def unpack(content: bytes | None) -> tuple[list[State], list[Metrics]]:
    """Nothing for a missing or damaged file: training then starts again from its seed, to the same result."""
    tensors = checksums.loads(content) or {}
    try:
        curve = json.loads(tensors.pop("header").numpy().tobytes())["curve"]
    except KeyError, ValueError:
        return [], []
    return separate(tensors), curve

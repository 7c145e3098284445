"""Lets networks of different widths share a cohort, each filled up with units whose weights are all 0.

Such a unit gives 0 and receives no gradient, so it stays at 0, and the other units train as they would without it.
"""

from typing import Any

import torch

from paceline.models.data.dataset import Schema
from paceline.models.engine import State
from paceline.models.engines.reference import ReferenceEngine
from paceline.models.mlp import MLPParams
from paceline.models.model import Model


def resized(state: State, params: MLPParams) -> State:
    """The state of a network of any width, cut or filled with 0 to that of `params`."""
    out = dict(state)
    for name, tensor in state.items():
        if "layers." in name:
            layer, shape = int(name.split(".")[1]), [*tensor.shape]
            shape[0] = params.width if layer < params.depth else shape[0]
            shape[1:] = [params.width if layer else size for size in shape[1:]]
            common = tuple(slice(min(sizes)) for sizes in zip(shape, tensor.shape, strict=True))
            out[name] = tensor.new_zeros(shape)
            out[name][common] = tensor[common]
    return out


class PaddedReference(ReferenceEngine):
    def __init__(self, model: Model[Any], params: Any, schema: Schema, slots: int, device: torch.device) -> None:
        super().__init__(model, params.padded(), schema, slots, device)
        self._params: dict[int, MLPParams] = {}

    def load(self, slot: int, params: Any, state: State) -> None:
        self._params[slot] = params
        super().load(slot, params.padded(), resized(state, params.padded()))

    def state(self, slot: int) -> State:
        return resized(super().state(slot), self._params[slot])

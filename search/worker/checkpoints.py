"""A network in mid-training, as one safetensors file.

The first state's tensors have their own names, as in the plain module. Those of later folds begin with `fold-N/`.
The rest is JSON in the file's metadata.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from paceline.models import checksums
from paceline.models.engine import State
from paceline.models.predictor import separate
from paceline.models.training.cohort import Metrics

FORMAT = 2


@dataclass(frozen=True)
class Checkpoint:
    states: list[State]  # one for each fold
    curve: list[Metrics]  # a row for each epoch so far
    params: dict[str, Any] = field(default_factory=dict)  # that it was trained with

    def pack(self) -> bytes:
        tensors = {
            f"fold-{fold}/{name}" if fold else name: tensor
            for fold, state in enumerate(self.states)
            for name, tensor in state.items()
        }
        about = {"format": FORMAT, "epoch": len(self.curve), "curve": self.curve, "params": self.params}
        return checksums.dumps(tensors, {"checkpoint": json.dumps(about)})

    @classmethod
    def unpack(cls, content: bytes | None) -> Checkpoint | None:
        """None for a missing or damaged file."""
        if not (content and (tensors := checksums.loads(content))):
            return None
        metadata = checksums.metadata(content)
        if "checkpoint" not in metadata:
            return _from_format_1(tensors, metadata)
        folds: dict[int, State] = {}
        for name, tensor in tensors.items():
            fold, own = name.removeprefix("fold-").split("/", 1) if name.startswith("fold-") else ("0", name)
            folds.setdefault(int(fold), {})[own] = tensor
        about = json.loads(metadata["checkpoint"])
        return cls([folds[fold] for fold in sorted(folds)], about["curve"], about["params"])


def _from_format_1(tensors: State, metadata: dict[str, str]) -> Checkpoint | None:
    try:
        if "member" in metadata:  # a Trainable's, which has only its last epoch's metrics
            about = json.loads(metadata["member"])
            return Checkpoint([tensors], [about["metrics"]] * about["epoch"], about["params"])
        curve = json.loads(tensors.pop("header").numpy().tobytes())["curve"]
    except KeyError, ValueError:
        return None
    return Checkpoint(separate(tensors), curve)

"""A study's winner, ready to use: the ensemble of its refitted members, on the CPU."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from paceline.models import checksums, figures, registry
from paceline.models.activity import beat
from paceline.models.data.dataset import Schema, Split
from paceline.models.data.loading import conform, read_inputs
from paceline.models.engine import State
from paceline.models.errors import InputError
from paceline.models.export import pretrained, requirements
from paceline.models.export.folders import DESCRIPTION, WEIGHTS
from paceline.models.export.module import Ensemble, Member
from paceline.models.model import METRICS, Model
from paceline.models.params import Params
from paceline.models.training import heads

FORMAT = 2  # adds `members`, the settings of each
CHUNK_ROWS = 256

_SCHEMA, _JSON = TypeAdapter(Schema), TypeAdapter(dict[str, Any])


def join(states: list[State]) -> State:
    """Several members' states as the one flat mapping that safetensors stores."""
    return {f"{number}/{name}": tensor for number, state in enumerate(states) for name, tensor in state.items()}


def separate(joined: State) -> list[State]:
    states: dict[int, State] = {}
    for key, tensor in joined.items():
        number, name = key.split("/", 1)
        states.setdefault(int(number), {})[name] = tensor
    return [states[number] for number in sorted(states)]


class Predictor:
    """`members` come from `heads.export_members`. One that diverged is counted, and left out of the ensemble.

    `params` are the winner's. In an ensemble of several trials, `settings` has each member's own.
    """

    def __init__(
        self,
        model: Model[Any],
        params: Params,
        schema: Schema,
        head: str,
        members: list[State],
        settings: Sequence[Params] = (),
    ) -> None:
        self.model, self.params, self.schema, self.head, self.members = model, params, schema, head, members
        self.settings = [*settings] or [params] * len(members)
        sound = [
            Member(model.build(own, schema), state)
            for own, state in zip(self.settings, members, strict=True)
            if not any(tensor.isnan().any() for tensor in state.values())
        ]
        if not sound:
            raise InputError(f"params.eta: all {len(members)} seeds diverged; lower it from {params.eta:g}")
        self.module = Ensemble(sound, schema.task)

    def predict(self, x: Any) -> np.ndarray:
        """The user's labels [N], 0 or 1 for each of `schema.classes` [N, classes], or values [N, targets].

        `x` holds rows in the training file's units: an array, a data frame whose columns are matched by name, or a
        file's path.
        """
        outputs = self.module.mean(self._outputs(self.inputs(x))).numpy()
        if self.schema.multilabel:
            return (outputs > 0).astype(np.int64)
        return outputs if self.schema.regression else np.array(self.schema.classes)[outputs.argmax(1)]

    def predict_proba(self, x: Any) -> np.ndarray:
        """The probability of each of `schema.classes` [N, classes]. An SVM has none, so they are the softmax's."""
        if self.schema.regression:
            raise InputError("a regression has no probabilities")
        logits = self.module.mean(self._outputs(self.inputs(x), with_head=False), with_head=False).double()
        return (logits.sigmoid() if self.schema.multilabel else logits.softmax(1)).numpy()

    def evaluate(self, split: Split, objective: str = "val_error", known: np.ndarray | None = None) -> dict[str, Any]:
        """The error (for regression, RMSE) of each member and of their ensemble, and the objective, as JSON values.

        Given the `known` targets, each figure has a trivial one beside it: that of always predicting their mean.
        """
        outputs, targets = self._outputs(split.x), torch.tensor(split.y)
        ensemble, constant = self.module.mean(outputs), None if known is None else figures.constant(known, self.schema)
        error, predicted = partial(heads.error, self.model), ensemble.argmax(1)
        report: dict[str, Any] = figures.describe(error, outputs, ensemble, targets, constant, split.groups) | {
            "diverged": len(self.members) - len(outputs),
            "errors": [error(own, targets) for own in outputs],
            "metrics": {
                name: float(value) for name, value in self.model.scores(ensemble, targets, [objective]).items()
            },
        }
        if measure := self._measure(objective):
            if self.head != heads.SOFTMAX and objective == "val_loss":
                outputs = self._outputs(split.x, with_head=False)
                ensemble = self.module.mean(outputs, with_head=False)
            described = figures.describe(measure, outputs, ensemble, targets, constant, split.groups)
            report["objective"] = {"name": objective.removeprefix("val_")} | described
        if self.schema.task == "classification":
            count, units = self.schema.outputs, len(targets if split.groups is None else np.unique(split.groups))
            report["interval"] = figures.of_a_share(report["ensemble"], units, report["interval"])
            confusion = torch.bincount(targets * count + predicted, minlength=count**2).view(count, count)
            report |= {"confusion": confusion.tolist(), "classes": list(self.schema.classes)}
        return report

    def inputs(self, x: Any) -> np.ndarray:
        """What `module` takes for these rows: [N, *input_shape], with a table's columns in order and encoded."""
        return read_inputs(Path(x), self.schema) if isinstance(x, str | Path) else conform(x, self.schema)

    def _measure(self, objective: str) -> figures.Measure | None:
        """None where the error already tells it: a regression's loss is in standardised units."""
        if objective == "val_loss" and not self.schema.regression:
            return lambda outputs, targets: self.model.loss(outputs, targets).item()
        if objective in METRICS:
            return None
        return lambda outputs, targets: self.model.scores(outputs, targets, [objective])[objective]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / WEIGHTS).write_bytes(checksums.dumps(join(self.members)))
        requirements.write(folder, name := self.model.export(folder))
        pretrained.copy(self.model.fingerprint, folder)
        description = {
            "format": FORMAT,
            "model": name,
            "params": self.params.model_dump(mode="json"),
            "schema": self.schema,
            "head": self.head,
            "members": [own.model_dump(mode="json") for own in self.settings],
        }
        (folder / DESCRIPTION).write_bytes(_JSON.dump_json(description, indent=2))

    @classmethod
    def load(cls, folder: Path) -> Predictor:
        with pretrained.served_from(folder):
            return cls._read(folder)

    @classmethod
    def _read(cls, folder: Path) -> Predictor:
        try:
            description = _JSON.validate_json((folder / DESCRIPTION).read_bytes())
            if (found := description["format"]) not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {found}, and this version of paceline reads up to {FORMAT}")
            model = registry.find(description["model"], folder)
            params, schema = model.params(**description["params"]), _SCHEMA.validate_python(description["schema"])
            if not (weights := checksums.loads((folder / WEIGHTS).read_bytes())):
                raise ValueError(f"{WEIGHTS} is damaged. Running its study again writes it anew")
            settings = [model.params(**own) for own in description.get("members", ())]
            return cls(model, params, schema, description["head"], separate(weights), settings)
        except (OSError, KeyError, ValueError) as error:
            raise InputError(f"{folder}: cannot load the model: {error}") from error

    @torch.no_grad()
    def _outputs(self, x: np.ndarray, with_head: bool = True) -> Tensor:
        """[members, N, outputs]"""
        outputs = torch.empty(len(self.module.members), len(x), self.schema.outputs)
        for first in range(0, len(x), CHUNK_ROWS):
            beat()
            chunk = torch.from_numpy(np.array(x[first : first + CHUNK_ROWS], np.float32))
            part = self.module.each(chunk, with_head)
            sound = ~chunk.isinf().flatten(1).any(1) & part.isfinite().all(2).all(0)
            if not sound.all():
                row = first + int(sound.int().argmin()) + 1
                raise InputError(f"row {row}: no finite prediction; look for an infinite or huge value in it")
            outputs[:, first : first + CHUNK_ROWS] = part
        return outputs

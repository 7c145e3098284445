"""What turns a trained network into a prediction: its own output layer, or an SVM on its features (Algorithm 1).

A head is named `softmax`, `svm@C` or `standardised_svm@C`. For regression, `softmax` is the network's own output.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.models.device import out_of_memory
from paceline.models.engine import OPTIMIZER, State
from paceline.models.model import Model
from paceline.models.training import svm
from paceline.models.training.cohort import Cohort

SOFTMAX = "softmax"
# What an exported member holds besides the plain module's `state_dict`.
INPUTS, TARGETS, SVM = "inputs/", "targets/", "head/svm"

Fitted = dict[str, Tensor]  # SVMs' weights [members, classes, features + 1], by head


def error(model: Model[Any], outputs: Tensor, targets: Tensor) -> float:
    """The share of wrong labels, or the RMSE, whatever metrics the model adds. Infinite if the member diverged."""
    return Model.score(model, outputs, targets)["val_error"] if outputs.isfinite().all() else math.inf


def score_heads(
    cohort: Cohort, slots: list[int], names: tuple[str, ...], fitted: Fitted | None = None
) -> list[dict[str, float]]:
    """Each head's validation error, for each of those slots. An SVM is fitted on its member's own training rows."""
    subsets = [cohort.subset(slot) for slot in slots]
    rows = torch.stack([subset.validation for subset in subsets])
    outputs: dict[str, list[Tensor]] = {}
    if SOFTMAX in names:
        own = _evaluate(cohort, cohort.engine.predict, slots, rows).cpu()
        outputs[SOFTMAX] = [s.targets.invert(out) if s.targets else out for s, out in zip(subsets, own, strict=True)]
    if fitted := fitted or fit(cohort, slots, names):
        features = _evaluate(cohort, cohort.engine.features, slots, rows).double()
        outputs |= {name: list(svm.decide(features, weights).cpu()) for name, weights in fitted.items()}
    return [
        {name: error(cohort.model, outputs[name][member], targets) for name in names}
        for member, targets in enumerate(cohort.data.y[rows].cpu())
    ]


def export_members(cohort: Cohort, slots: list[int], head: str, fitted: Fitted | None = None) -> list[State]:
    """All that a `Predictor` needs of each of those members."""
    fitted, states = fitted or fit(cohort, slots, (head,)), []
    for member, slot in enumerate(slots):
        state = {name: tensor for name, tensor in cohort.engine.state(slot).items() if not name.startswith(OPTIMIZER)}
        for prefix, scaling in ((INPUTS, cohort.subset(slot).inputs), (TARGETS, cohort.subset(slot).targets)):
            if scaling:
                state |= {f"{prefix}shift": scaling.shift, f"{prefix}scale": scaling.scale}
        if head in fitted:
            state[SVM] = fitted[head][member]
        # Copies, because safetensors refuses tensors that share memory.
        states.append({name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in state.items()})
    return states


def fit(cohort: Cohort, slots: list[int], names: tuple[str, ...]) -> Fitted:
    """Each SVM among `names`."""
    kinds: dict[str, dict[str, float]] = {}
    for name in names:
        if name != SOFTMAX:
            kind, cost = name.split("@")
            kinds.setdefault(kind, {})[name] = float(cost)
    if not kinds:
        return {}
    rows = torch.stack([cohort.fitting_rows(slot) for slot in slots])
    try:
        return _fit_on(cohort.data.device, cohort, slots, rows, kinds)
    except Exception as error:
        if not out_of_memory(error) or cohort.data.device.type == "cpu":
            raise
    fitted = _fit_on(torch.device("cpu"), cohort, slots, rows, kinds)  # slower, but the training is not lost
    return {name: weights.to(cohort.data.device) for name, weights in fitted.items()}


def _fit_on(
    device: torch.device, cohort: Cohort, slots: list[int], rows: Tensor, kinds: dict[str, dict[str, float]]
) -> dict[str, Tensor]:
    features, labels = _evaluate(cohort, cohort.engine.features, slots, rows, device), cohort.data.y[rows].to(device)
    fitted: dict[str, Tensor] = {}
    for kind, costs in kinds.items():
        standardise = {"svm": False, "standardised_svm": True}[kind]
        weights = svm.fit(features, labels, cohort.data.schema.outputs, list(costs.values()), standardise)
        fitted |= zip(costs, weights.unbind(1), strict=True)
    return fitted


def _evaluate(
    cohort: Cohort, call: Callable[[Tensor], Tensor], slots: list[int], rows: Tensor, device: torch.device | None = None
) -> Tensor:
    """`call` on rows [len(slots), N], filled in piece by piece: MNIST's features are too large to hold twice."""
    padded = rows.new_zeros(cohort.slots, rows.shape[1])
    padded[slots] = rows
    out = torch.empty(0)
    for first in range(0, rows.shape[1], 2048):
        part = cohort.evaluate(call, padded[:, first : first + 2048])[slots]
        if first == 0:
            out = part.new_empty(*rows.shape, *part.shape[2:], dtype=torch.float32, device=device or part.device)
        out[:, first : first + 2048] = part
    return out

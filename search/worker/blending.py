"""A worker's part in the ensemble of trials: it keeps networks' validation outputs, and later picks among them."""

import math
from typing import Any

import torch
from torch import Tensor

from paceline.models import checksums
from paceline.models.errors import InputError
from paceline.models.model import Model
from paceline.models.training.cohort import Cohort
from paceline.models.training.ensembles import PARTS, Picker, mean_outputs
from paceline.models.training.subsets import DeviceData, Rows
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store
from paceline.search.worker.messages import OUTPUTS, Assignment, Report

MOST_CELLS, LEAST_ROWS = 2**17, 2000  # that are kept of one network's outputs


class Blending:
    def __init__(self, spec: StudySpec, model: Model[Any], data: DeviceData, store: Store) -> None:
        self._spec, self._model, self._data, self._store = spec, model, data, store / OUTPUTS

    def outputs(self, cohort: Cohort, slots: list[int]) -> Tensor:
        """Of a network's last epoch, fold after fold."""
        return self._thinned(torch.cat([cohort.outputs[slot] for slot in slots]))

    def keep(self, key: str, outputs: Tensor) -> None:
        self._store.put(key, checksums.dumps({OUTPUTS: outputs}))

    def choose(self, assignment: Assignment) -> Report:
        """Picks trials, if as many of them as the winner has seeds do better than those seeds."""
        trials, seeds = (self._load(assignment.values[name]) for name in ("trials", "seeds"))
        subsets = [self._data.subset(Rows(self._spec.folds, fold)) for fold in range(self._spec.folds)]
        targets = self._thinned(self._data.y[torch.cat([subset.validation for subset in subsets])].cpu())
        report = Report(assignment.key, 0, [{}], end="complete")
        if len(trials) < 2 or len(seeds) < 2 or len(targets) < 2 * PARTS:
            return report
        task, sign = self._data.schema.task, self._spec.sign(self._spec.objective[0])
        picker = Picker(task, self._cost, torch.stack([*trials.values()]), targets)
        rivals = picker.held_out(len(seeds)), mean_outputs(torch.stack([*seeds.values()]), task)
        ours, theirs = (self._cost(outputs, targets) for outputs in rivals)
        if ours < theirs and math.isfinite(theirs[0]):
            report.picks = [[*trials][pick] for pick in picker.picks(assignment.values["size"])]
            report.curve = [{"trials": sign * ours[0], "seeds": sign * theirs[0]}]
        return report

    def _load(self, keys: list[str]) -> dict[str, Tensor]:
        return {key: state[OUTPUTS] for key in keys if (state := checksums.loads(self._store.get(key)))}

    def _thinned(self, rows: Tensor) -> Tensor:
        return rows[:: math.ceil(len(rows) / max(MOST_CELLS // self._data.schema.outputs, LEAST_ROWS))].clone()

    def _cost(self, outputs: Tensor, targets: Tensor) -> tuple[float, float]:
        """The objective, and the loss for its ties."""
        objective, scaling = self._spec.objective[0], self._data.subset(Rows(self._spec.folds)).targets
        both = [(one - scaling.shift.cpu()) / scaling.scale.cpu() if scaling else one for one in (outputs, targets)]
        try:
            value = loss = self._model.loss(*both).item()
            if objective != "val_loss":
                value = self._model.scores(outputs, targets, [objective]).get(objective, math.nan)
        except InputError:  # a user's metric may refuse rows that lack a class
            return math.inf, math.inf
        return self._spec.sign(objective) * value if math.isfinite(value) else math.inf, loss

"""The built-in models as class Trainables, for people who write their own `tune.Tuner`."""

import os
from pathlib import Path
from typing import Any, ClassVar

import ray
import torch
from pydantic import BaseModel, Field, ValidationError
from ray import tune

from paceline.models import registry
from paceline.models.data.loading import load
from paceline.models.device import gpu_obstacle, prepare
from paceline.models.engine import OPTIMIZER, State
from paceline.models.errors import InputError
from paceline.models.params import Params
from paceline.models.training.cohort import Cohort, Member, Metrics, diverged
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData
from paceline.search.spec.study_spec import Data, SpecError, problems
from paceline.search.worker.checkpoints import Checkpoint

CHECKPOINT = "member.safetensors"
# What a diverged trial scores. NaN leaves a trial running in Optuna, and infinity turns ASHA's cut-off into NaN.
WORST = torch.finfo(torch.float32).max


class _Context(BaseModel):
    """The keys of a config that are not parameters."""

    data: Data
    seed: int = Field(0, ge=0, lt=2**31)


class CohortTrainable(tune.Trainable):
    """A cohort of one, trained an epoch a step. The config is a spec's `params`, `data` and, optionally, `seed`."""

    model: ClassVar[str]

    def setup(self, config: dict[str, Any]) -> None:
        self._model = registry.find(self.model)
        self._device = prepare(ray.is_initialized() and bool(ray.get_gpu_ids()) and not gpu_obstacle())
        self._source: Data | None = None
        self._kept: tuple[Any, Cohort] | None = None  # with its shape
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """The member starts when first needed, since Tune may yet bring a checkpoint."""
        self.config, self._started = new_config, False
        self._curve: list[Metrics] = []
        return True

    def step(self) -> dict[str, Any]:
        cohort = self._cohort()
        params = cohort.members[0].params
        if cohort.epochs[0] < params.epochs:  # a checkpoint can be of the last epoch
            self._curve.append(cohort.train_epoch()[0])
        metrics, lost = self._curve[-1], diverged(self._curve[-1])
        if lost:
            metrics = {
                "train_loss": WORST,
                "val_loss": WORST,
                "val_error": WORST if self._data.schema.regression else 1.0,
            }
        done = lost or cohort.epochs[0] >= params.epochs
        return metrics | {"epoch": cohort.epochs[0], "diverged": lost, "done": done, "params": params.model_dump()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        cohort = self._cohort()
        saved = Checkpoint([cohort.engine.state(0)], self._curve, cohort.members[0].params.model_dump())
        Path(checkpoint_dir, CHECKPOINT).write_bytes(saved.pack())

    def load_checkpoint(self, checkpoint: Any) -> None:
        """The weights and the epoch come from the checkpoint, the hyperparameters from the config."""
        file = Path(checkpoint, CHECKPOINT)
        if not (saved := Checkpoint.unpack(file.read_bytes())):
            raise InputError(f"{file} is damaged")
        self._start(self._params(saved.params), saved.states[0], len(saved.curve))
        self._curve = saved.curve

    def _cohort(self) -> Cohort:
        if not self._started:
            self._start(self._params({}))
        assert self._kept
        return self._kept[1]

    def _params(self, earlier: dict[str, Any]) -> Params:
        """Population-based training scales values past their bounds. Such a value stays as it was `earlier`."""
        values = {name: value for name, value in self.config.items() if name not in _Context.model_fields}
        try:
            return self._model.params(**values)
        except ValidationError as error:
            beyond = {item["loc"][0] for item in error.errors() if item["type"].startswith(("less_", "greater_"))}
        try:
            return self._model.params(**values | {name: earlier[name] for name in earlier.keys() & beyond})
        except ValidationError as error:
            raise SpecError(*problems(error, self._model.params, "config")) from None

    def _start(self, params: Params, state: State | None = None, epoch: int = 0) -> None:
        try:
            context = _Context.model_validate(self.config)
        except ValidationError as error:
            raise SpecError(*problems(error, _Context, "config")) from None
        self._load(context.data)
        schema, member = self._data.schema, Member(params, context.seed)
        self._model.check(params, schema)
        if state:
            wanted = {name: tensor.shape for name, tensor in self._model.build(params, schema).state_dict().items()}
            if wanted != {name: tensor.shape for name, tensor in state.items() if not name.startswith(OPTIMIZER)}:
                raise InputError("config: the checkpoint is of a network of another shape; mutate no size of a layer")
        shape = self._model.shape(params, schema)
        if self._kept is None or self._kept[0] != shape:
            self._kept = None  # frees the device first
            self._kept = shape, self._selector.cohort(member, 1)
        cohort = self._kept[1]
        if cohort.members:
            cohort.remove(0)
        cohort.add(member, state, epoch)
        self._started = True

    def _load(self, source: Data) -> None:
        if source != self._source:
            found = source
            if not isinstance(source, str):  # Tune has moved into the trial's folder
                path = Path(os.environ.get("TUNE_ORIG_WORKING_DIR", ""), Path(source.path).expanduser())
                found = source.model_copy(update={"path": str(path)})
            self._kept = None
            self._data, self._source = DeviceData(load(found)[0], self._model.scaling, self._device), source
            self._selector = Selector(self._model, self._data)


class SResNetTrainable(CohortTrainable):
    model = "sresnet"


class DBNTrainable(CohortTrainable):
    model = "dbn"

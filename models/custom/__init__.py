"""A user's own network, given as a class, or as a function such as `build(input_shape, num_classes, ...)`."""

import copy
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.models.custom import signature
from paceline.models.custom.blame import blame
from paceline.models.custom.code import Code
from paceline.models.data.dataset import AS_IS, Schema
from paceline.models.errors import InputError, Unbuildable
from paceline.models.model import METRICS, Model, padded_width
from paceline.models.params import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from paceline.models.custom.endings import Ending
    from paceline.models.custom.leading import Leading
    from paceline.models.custom.trace import Trace
    from paceline.models.engine import Engine, Option, State
    from paceline.models.engines.reference import ReferenceEngine

PROBE_RATES = (0.125, 0.25)


class CustomModel(Model[Params]):
    def __init__(self, name: str, code: Code, attribute: str) -> None:
        self.name, self.fingerprint, self._code, self._attribute = name, code.fingerprint, code, attribute
        with blame(f"cannot load {name}"):
            self._build, self.params = signature.read_build(name, code.find(attribute))
        self._loss, self._metrics = signature.read_loss(code.load()), signature.read_metrics(name, code.load())
        self.metrics = (*METRICS, *self._metrics)
        self._loss_on = cache(self._move_loss)
        self._traced = lru_cache(1024)(self._trace)
        self._led, self._widened = lru_cache(64)(self._find_leading), lru_cache(1024)(self._widen)
        self._widths: dict[str, bool] = {}
        self._rates: dict[Hashable, bool] = {}
        self._shares: dict[Hashable, bool] = {}
        self._integers: dict[Hashable, bool] = {}
        self._settings = set(Params.model_fields) - ({"class_weight"} - self.params.per_member)
        self._ending: Ending | None = None  # known once a module has been built

    def __reduce__(self) -> tuple[Any, ...]:
        """The source travels, and each process runs it for itself."""
        return CustomModel, (self.name, self._code, self._attribute)

    def export(self, folder: Path) -> str:
        return f"{self._code.write(folder)}:{self._attribute}" if self._code.root else self.name

    def build(self, params: Params, schema: Schema) -> nn.Module:
        """Always from one seed, so that whatever the module draws but does not save is the same everywhere."""
        return self._module(self._own(params), schema, 0)

    def random_state(self, params: Params, seed: int, schema: Schema) -> State:
        from paceline.models.engines.reference import snapshot

        return snapshot(self._module(self._own(params), schema, seed).state_dict())

    def check(self, params: Params, schema: Schema) -> None:
        from paceline.models.custom import checks

        super().check(params, schema)
        checks.check(self, params, self._fed(self._own(params), schema))
        self.trace(params, schema)

    def check_meaning(self, params: Params, schema: Schema) -> None:
        from paceline.models.custom import checks

        super().check_meaning(params, schema)
        checks.check_meaning(self, params, self._fed(self._own(params), schema), has_loss=self._loss is not None)

    def takes_integers(self, params: Params, schema: Schema) -> bool:
        return self._needs_integers(self._own(params), schema)

    def effect(self, params: Params, schema: Schema) -> Hashable:
        trace = self.trace(params, schema)
        return repr(params.model_dump(include=self._settings)), trace.digest, trace.outcome, trace.rates

    def size(self, params: Params, schema: Schema) -> int:
        return self.trace(params, schema).parameters

    def padded(self, params: Params, schema: Schema) -> Params | None:
        wider = self._widened(_Own(self._own(params)), schema) if self.ranged else None
        return params.model_copy(update=wider) if wider else None

    def shape(self, params: Params, schema: Schema) -> Hashable:
        """A dropout rate is left out, and the trace's digest stands for any other effect that it has."""
        params = self.padded(params, schema) or params
        left_out = params.per_member | self.rate_names(params, schema)
        settings = tuple((name, repr(value)) for name, value in params if name not in left_out)
        return settings, self.trace(params, schema).digest

    def slots(self, params: Params, schema: Schema, device: torch.device) -> int:
        from paceline.models.custom import choice

        return choice.slots(self, params, schema, device)

    def engine(self, params: Params, schema: Schema, slots: int, device: torch.device) -> Engine:
        from paceline.models.custom import choice

        return choice.engine(self, params, schema, slots, device)

    def fallbacks(self, params: Params, schema: Schema, device: torch.device) -> list[Option]:
        from paceline.models.custom import choice

        return choice.fallbacks(self, params, schema, device)

    def plain_engine(self) -> type[ReferenceEngine]:
        from paceline.models.custom.engines import OneByOne

        return OneByOne

    def forward(self, module: nn.Module, x: Tensor, key: Tensor) -> Tensor:
        from paceline.models.custom import constants, dropout, generators

        with generators.seeded(int(key), x.device), constants.brought_to(x.device), dropout.Masked(dropout.keyed(key)):
            return module(x)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._loss is None and targets.dim() > 1:
            return super().loss(outputs, targets)
        if self._loss is None:  # under vmap, torch's cross-entropy is a slow decomposition in Python
            return -outputs.log_softmax(-1).gather(-1, targets[:, None]).mean()
        from paceline.models.custom.constants import brought_to

        # Some losses raise on NaN, which would end the whole cohort. The second term still shows the divergence.
        with brought_to(outputs.device):
            return (
                self._loss_on(outputs.device)(*self._as_written(outputs.nan_to_num(), targets))
                + (0 * outputs.detach()).sum()
            )

    def score(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        scores = super().score(outputs, targets)
        for name, metric in self._metrics.items():
            with blame(f"the metric {name}(outputs, targets) must give one number"):
                scores[name] = float(metric(*self._as_written(outputs.clone(), targets.clone())))
        return scores

    def trace(self, params: Params, schema: Schema) -> Trace:
        return self._traced(_Own(self._own(params)), schema)

    def leading(self, params: Params, schema: Schema) -> Leading | None:
        return self._led(_Own(self._own(params)), schema)

    def rate_names(self, params: Params, schema: Schema) -> frozenset[str]:
        """The parameters that move a dropout rate."""
        own = self._own(params)
        floats = [name for name, value in own.items() if isinstance(value, float)]
        kind = _kind(own, schema)
        for name in floats:
            if (name, kind) not in self._rates:
                try:
                    low, high = (self._traced(_Own(own | {name: rate}), schema).rates for rate in PROBE_RATES)
                    self._rates[name, kind] = len(low) == len(high) and low != high
                except InputError:
                    self._rates[name, kind] = False
        return frozenset(name for name in floats if self._rates[name, kind])

    def _as_written(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._ending.as_written(outputs, targets) if self._ending else (outputs, targets)

    def _own(self, params: Params) -> dict[str, Any]:
        return {name: value for name, value in params if name not in self._settings}

    def _needs_integers(self, own: dict[str, Any], schema: Schema) -> bool:
        from paceline.models.custom import checks, generators

        if schema.highest and (kind := _kind(own, schema)) not in self._integers:
            with blame(f"{self.name} failed with {own}", Unbuildable), generators.seeded(0), checks.size_limit():
                self._integers[kind] = checks.needs_integers(self._built(own, schema), schema)
        return bool(schema.highest) and self._integers[kind]

    def _fed(self, own: dict[str, Any], schema: Schema) -> Schema:
        """The schema of the rows as they reach this network, to make up samples from."""
        return replace(schema, normalise=AS_IS) if self._needs_integers(own, schema) else schema

    def _built(self, own: dict[str, Any], schema: Schema) -> nn.Module:
        from paceline.models.custom import checks
        from paceline.models.export.pretrained import watching

        with watching(self.fingerprint):
            module = self._build(schema.input_shape, schema.outputs, **copy.deepcopy(own))
        return checks.require_module(self.name, module)

    def _module(self, own: dict[str, Any], schema: Schema, seed: int) -> nn.Module:
        from paceline.models.custom import checks, endings, generators

        def build() -> nn.Module:
            with generators.seeded(seed), checks.size_limit():
                module = self._built(own, schema)
                return checks.prepare(copy.deepcopy(module) if self._shares.get(kind) else module, schema, integers)

        kind, integers, schema = _kind(own, schema), self._needs_integers(own, schema), self._fed(own, schema)
        with blame(f"{self.name} failed with {own}", Unbuildable):
            if kind not in self._shares:  # a global layer or table must not be trained, or shared between members
                self._shares[kind] = checks.overlap(build(), build())
                with generators.seeded(0):
                    ending = endings.find(build(), schema) if endings.may_be_binary(schema) else endings.Ending()
                if (self._ending or ending) != ending:
                    raise InputError(f"model: {self.name} must give the same kind of output whatever its parameters")
                self._ending = ending
            module = build()
        if self._ending and self._ending != endings.Ending():
            module.register_forward_hook(self._ending.to_logits)
        return module

    def _trace(self, own: _Own, schema: Schema) -> Trace:
        from paceline.models.custom.trace import trace

        module = self._module(own.values, schema, 0)
        with blame(f"{self.name} cannot train on rows of shape {schema.input_shape} with {own.values}", Unbuildable):
            return trace(module, self._fed(own.values, schema), self.loss)

    def _find_leading(self, own: _Own, schema: Schema) -> Leading | None:
        from paceline.models.custom import leading, trace

        return leading.find(self._module(own.values, schema, 0), trace.sample(self._fed(own.values, schema))[0])

    def _widen(self, own: _Own, schema: Schema) -> dict[str, int]:
        """The padded values of the ranged parameters that are widths, if the network then trains just the same."""
        from paceline.models.custom import choice, trace, widths

        values, found = own.values, self._traced(own, schema)
        if found.obstacle or found.calls & choice.CONVOLUTIONS:
            return {}
        for name in self.ranged & values.keys() - self._widths.keys():
            self._widths[name] = type(values[name]) is int and values[name] > 0 and self._is_width(name, values, schema)
        wider = {name: padded_width(values[name]) for name, width in self._widths.items() if width}
        if (values | wider) == values:
            return wider
        try:
            narrow, wide = (self._module(one, schema, 0) for one in (values, values | wider))
            return wider if widths.fits_inside(narrow, wide, trace.sample(self._fed(values, schema))[0]) else {}
        except InputError:
            return {}

    def _is_width(self, name: str, values: dict[str, Any], schema: Schema) -> bool:
        """Whether twice as much gives the same tensors, but larger. A depth, say, does not."""
        try:
            one, other = (self._module(values | {name: n * values[name]}, schema, 0).state_dict() for n in (1, 2))
        except InputError:
            return False
        return one.keys() == other.keys() and any(one[key].shape != other[key].shape for key in one)

    def _move_loss(self, device: torch.device) -> Any:
        """A loss such as `nn.CrossEntropyLoss(weight)` holds tensors."""
        from torch import nn

        from paceline.models.device import move

        return move(copy.deepcopy(self._loss), device) if isinstance(self._loss, nn.Module) else self._loss


def _kind(own: dict[str, Any], schema: Schema) -> Hashable:
    """Equal for networks that differ in their real-valued parameters alone."""
    return repr([item for item in own.items() if not isinstance(item[1], float)]), schema


class _Own:
    """The values of a model's own parameters, which may be lists, as the key of a cache."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __hash__(self) -> int:
        return hash(repr(self.values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Own) and repr(self.values) == repr(other.values)

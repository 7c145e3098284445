"""What a user's file declares: the parameters of its build function, its loss and its metrics."""

import inspect
import json
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ForwardRef

from pydantic import PydanticUserError, TypeAdapter, create_model

from paceline.models.errors import InputError
from paceline.models.model import METRICS
from paceline.models.params import Params

GIVEN = ("input_shape", "num_classes")
Function = Callable[..., Any]


def read_build(name: str, build: Function) -> tuple[Function, type[Params]]:
    """`build` as a function of the input shape, the number of outputs and keywords, and a class for those."""
    try:
        signature = inspect.signature(build, eval_str=True)
    except NameError:  # an annotation that is imported for type checkers alone
        from annotationlib import Format

        signature = inspect.signature(build, annotation_format=Format.FORWARDREF)
    named = {key: p for key, p in signature.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    given = _given(named)
    fields: dict[str, Any] = {key: field for key, p in named.items() if key not in given and (field := _field(name, p))}
    positional = [key for key, p in named.items() if p.kind is p.POSITIONAL_ONLY]

    def call(input_shape: tuple[int, ...], outputs: int, **own: Any) -> Any:
        values = {key: (input_shape, outputs)[place] for key, place in given.items()} | own
        first = [values.pop(key, named[key].default) for key in positional]
        return build(*first, **values)

    return call, create_model("CustomParams", __base__=Params, **fields)


def _given(named: Mapping[str, inspect.Parameter]) -> dict[str, int]:
    """The parameters that get what GIVEN names, each with its place there: by their names, or else the first two."""
    by_name = {key: place for place, key in enumerate(GIVEN) if key in named}
    first = {key: place for place, key in enumerate([*named][:2]) if _required(named[key])}
    return first if len(first) == 2 and by_name.items() <= first.items() else by_name


def _required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _field(name: str, parameter: inspect.Parameter) -> tuple[Any, Any] | None:
    """None for one that no spec could give, such as `activation=nn.ReLU` or `momentum`: it keeps its default."""
    key, kind, default = parameter.name, parameter.annotation, parameter.default
    taken = key in Params.model_fields and key != "class_weight"  # a module's own takes the place of that setting
    if taken or key.startswith("_") or hasattr(Params, key):
        if _required(parameter):
            what = "the name of a training setting" if taken else "a reserved name"
            raise InputError(f"model: {name} takes {key}, which is {what}; rename it, or give it a default")
        return None
    if kind is parameter.empty or isinstance(kind, str | ForwardRef):
        kind = Any if _required(parameter) or default is None else type(default)
    try:
        json.dumps(None if _required(parameter) else default, allow_nan=False)
        TypeAdapter(kind).json_schema()
    except TypeError, ValueError, PydanticUserError:
        if _required(parameter):
            raise InputError(f"model: {name} takes {parameter}, which a spec cannot give; add a default") from None
        return None
    return (kind | None if default is None else kind), (... if _required(parameter) else default)


def read_loss(module: ModuleType) -> Function | None:
    """A script's last `loss` tensor, or an imported module of that name, is not the model's loss."""
    loss = getattr(module, "loss", None)
    return loss if callable(loss) else None


def read_metrics(name: str, module: ModuleType) -> dict[str, Function]:
    """Nor is `sklearn.metrics`, or a dictionary of results, the model's metrics."""
    metrics = getattr(module, "metrics", None)
    if not isinstance(metrics, Mapping) or not any(map(callable, metrics.values())):
        return {}
    for key, metric in metrics.items():
        if not isinstance(key, str) or not callable(metric):
            raise InputError(f"model: the metrics of {name} must map names to functions, got {key!r}: {metric!r}")
        if key in METRICS:
            raise InputError(f"model: the metrics of {name} include {key}, which is built in; rename it")
    return dict(metrics)

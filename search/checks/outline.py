"""What the driver knows of a user's model, learnt in another process. The driver itself runs none of its code."""

import json
from pathlib import Path
from typing import Any, NoReturn, get_args

from pydantic import create_model

from paceline.models import registry
from paceline.models.custom import CustomModel
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError
from paceline.models.model import Model
from paceline.models.params import Params
from paceline.search.checks.user_process import Died, UserProcess
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import StudySpec


class Outline(Model[Params]):
    """Its parameters take any value, since the spec has passed the real ones. Sent anywhere, it is the real model."""

    def __init__(self, source: tuple[Any, ...], fingerprint: str, metrics: tuple[str, ...], fields: Any) -> None:
        self.name, self.fingerprint, self.metrics, self._source = source[0], fingerprint, metrics, source
        loose = {name: (Any if kind is None else kind | Any, default) for name, (kind, default) in fields.items()}
        self.params = create_model("OutlineParams", __base__=Params, **loose)  # type: ignore[call-overload]

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomModel, self._source

    def build(self, params: Params, schema: Schema) -> NoReturn:
        raise RuntimeError("a user's network is not built in the driver")


def find(spec: StudySpec, folder: Path | None, process: UserProcess) -> Model[Any]:
    try:
        found = process.call(_outline, spec, folder or Path.cwd())
    except Died as error:
        raise InputError(f"model: cannot load {spec.model}: {error}") from None
    return Outline(*found) if found else registry.find(spec.model)


def _outline(spec: StudySpec, folder: Path) -> tuple[Any, ...] | None:
    """None for an installed subclass of `Model`, whose own methods the driver needs."""
    model = Space(spec, registry.find(spec.model, folder)).model
    if not isinstance(model, CustomModel):
        return None
    fields = {}
    for name, field in model.params.model_fields.items():
        if name not in Params.model_fields:
            types = {field.annotation, *get_args(field.annotation)}
            kind = float if float in types else int if int in types else None
            fields[name] = kind, ... if field.is_required() else json.loads(json.dumps(field.default))
    return model.__reduce__()[1], model.fingerprint, model.metrics, fields

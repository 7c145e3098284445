"""A spec that is still being written: the form's changes to its text, and what the service makes of it."""

import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from paceline.api.http import rules
from paceline.api.http.admission import Examined, can_read, examine
from paceline.api.http.first_rows import described, first_rows
from paceline.api.http.problems import readable
from paceline.api.http.schemas import Draft, DraftRequest
from paceline.api.http.service import Service
from paceline.api.http.uploads import upload_name
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from paceline.search.spec.parsing import for_file, name_of, parse_text
from paceline.search.spec.study_spec import SpecError, StudySpec, parse_spec


def parse_mapping(text: str | bytes, is_json: bool = False) -> dict[str, Any]:
    """JSON may be indented with tabs, which YAML refuses."""
    with suppress(ValueError, RecursionError):
        is_json = is_json or isinstance(json.loads(text), dict)
    content = parse_text(text, is_json) if text.strip() else {}
    if not isinstance(content, dict):
        raise SpecError(("spec", "must hold keys and values, such as `budget: {trials: 64}`"))
    return content


def review(request: DraftRequest, service: Service) -> Draft:
    """Whatever is wrong with the spec is the answer's `problem`, beside all that could be told of it."""
    draft = Draft()
    try:
        given = parse_mapping(request.text)
        content = _changed(given, request, service)
        draft.text = request.text if content == given else _as_yaml(content)
        draft.name, draft.model = str(content.get("name", "")), str(content.get("model", "sresnet"))
        _show_data(draft, content.get("data"), service)
        _show_plan(draft, examine(parse_spec(content), service))
    except InputError as error:
        draft.problem = readable(str(error))
    except RecursionError:
        draft.problem = "spec: is nested too deeply"
    return draft


def _changed(given: dict[str, Any], request: DraftRequest, service: Service) -> dict[str, Any]:
    content = dict(given)
    if request.data is not None:
        merged = (data if isinstance(data := content.get("data"), dict) else {}) | request.data
        merged = {key: value for key, value in merged.items() if value is not None}
        content = (content or for_file("study", "")) | {"data": merged}
    if request.name is not None:
        content = {"name": None} | content | {"name": request.name}
    elif request.suggest_name and content:
        path = data.get("path") if isinstance(data := content.get("data"), dict) else None
        file = upload_name(service.studies.store, str(path))
        stem = name_of(Path(file)) if file else str(content.get("name", "study"))
        taken = {study.name for study in service.studies.all()}
        names = itertools.chain([stem], (f"{stem:.56}-{number}" for number in itertools.count(2)))
        content = {"name": None} | content | {"name": next(name for name in names if name not in taken)}
    return content


def _show_data(draft: Draft, data: Any, service: Service) -> None:
    """Needs no valid spec, so that a table is in view while its label is picked."""
    if not (isinstance(data, dict) and isinstance(path := data.get("path"), str)):
        draft.data_name = f"{data} (built in)" if isinstance(data, str) else None
        return
    store = service.studies.store
    draft.data, draft.data_name = {"path": path}, upload_name(store, path) or path
    rules.permit_path(path, store, sees_data_folder=service.sees_data_folder)
    with suppress(ValueError):  # the check of the whole spec names the fault
        files = Files.model_validate(data)
        draft.data = files.model_dump(mode="json", exclude_unset=True)
        if can_read(files):
            draft.columns, draft.labels = first_rows(files, store)


def _show_plan(draft: Draft, found: Examined) -> None:
    draft.spec, draft.completed = found.spec.model_dump(mode="json"), _as_yaml(_essentials(found.spec))
    draft.notes = [*map(readable, found.notes)]
    if found.schema and found.reading:
        draft.task, draft.rows, draft.label = found.schema.task, found.reading.rows, ", ".join(found.reading.label)
        draft.columns = described(draft.columns, found.schema, found.reading)


def _essentials(spec: StudySpec) -> dict[str, Any]:
    """The same spec, without the defaults that would be the same for any data."""
    whole, content = spec.model_dump(mode="json"), spec.model_dump(mode="json", exclude_defaults=True)
    content |= {"model": spec.model, "budget": _whole(spec.budget.model_dump(exclude_defaults=True))}
    content["params"] = {k: _whole(v) if isinstance(v, dict) else v for k, v in content.get("params", {}).items()}
    if isinstance(spec.data, Files):
        content |= {"folds": spec.folds, "data": content["data"] | {"task": spec.data.task}}
    if spec.train:
        content["scored_at"] = spec.scored_at
    if spec.train or "class_weight" in spec.params:
        content["objective"] = spec.objective
    return {key: content[key] for key in whole if key in content}


def _whole(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: int(x) if isinstance(x, float) and x.is_integer() and abs(x) < 1e9 else x for key, x in section.items()
    }


def _as_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True, width=60)

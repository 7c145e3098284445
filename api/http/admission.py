"""Checks a new study as its job will, so that a fault in its spec or its data is refused before the study exists."""

import threading
from dataclasses import dataclass, field
from functools import lru_cache

from paceline.api.http import rules
from paceline.api.http.service import Service
from paceline.models.data.dataset import Reading, Schema
from paceline.models.data.source import Files
from paceline.models.errors import InputError, one_line
from paceline.models.home import data_dir
from paceline.search.checks.defaults import leaves_network_open
from paceline.search.checks.problem import Problem
from paceline.search.checks.reading import UPLOAD
from paceline.search.spec.study_spec import SpecError, StudySpec

READING = threading.Lock()  # one data set at a time is in memory


@dataclass(frozen=True)
class Examined:
    spec: StudySpec  # with all that it left open filled in
    schema: Schema | None = None  # None where the data was not read
    reading: Reading | None = None
    notes: list[str] = field(default_factory=list)


def can_read(data: Files) -> bool:
    """Of data that `rules.permit` allows. The data folder may be on the cluster's nodes alone."""
    return data.path.startswith(UPLOAD) or (data_dir() / data.path).exists()


def examine(spec: StudySpec, service: Service) -> Examined:
    rules.permit(spec, service.studies.store, sees_data_folder=service.sees_data_folder)
    asks_for_defaults = "model" in spec.model_fields_set and leaves_network_open(spec)
    if isinstance(spec.data, Files) and not can_read(spec.data):
        if asks_for_defaults:
            raise SpecError(("model", "default ranges need data that the service can read; upload it, or give ranges"))
    elif spec.data and (isinstance(spec.data, Files) or asks_for_defaults or "class_weight" in spec.params):
        lasting = isinstance(spec.data, str) or spec.data.path.startswith(UPLOAD)
        given = spec.model_copy(update={"name": "any"}).model_dump_json(exclude_unset=True)
        with READING:
            found = _read(given, service.studies.store.root) if lasting else _read.__wrapped__(given, "")
        return Examined(found.spec.model_copy(update={"name": spec.name}), found.schema, found.reading, found.notes)
    rules.check_space(spec)
    return Examined(spec)


@lru_cache(16)
def _read(given: str, store: str) -> Examined:
    """Remembered, since the page asks after every change of the name, and once more to start."""
    try:
        problem = Problem.of(StudySpec.model_validate_json(given), data_dir())
    except InputError, OSError:
        raise
    except Exception as error:  # of the model's own code
        raise SpecError(
            ("model", f"fails on this data ({one_line(error)}). With `model: auto`, one is chosen")
        ) from None
    return Examined(problem.space.spec, problem.dataset.schema, problem.dataset.reading, problem.notes)

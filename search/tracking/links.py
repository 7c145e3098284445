"""Where MLflow is, and which of its runs mirrors a trial. The answers need neither MLflow's code nor its server."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from paceline.models.home import home
from paceline.search.storage.record import MirrorState
from paceline.search.studies import Study

_PAGE = 1000  # trials to a file, so that a new run costs the same in a study of any size


def embedded_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def tracking_uri() -> str:
    """May hold a password: `redact` it before showing it."""
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri()


def trial_run_id(study: Study, number: int) -> str | None:
    """None until the mirror has reached the trial."""
    page = (study.store / "mlflow").get(f"{number // _PAGE}.json")
    return json.loads(page).get(str(number)) if page else None


def save_run_ids(study: Study, run_ids: Mapping[int, str], changed: Iterable[int]) -> None:
    for page in {number // _PAGE for number in changed}:
        content = {number: run_ids[number] for number in range(page * _PAGE, (page + 1) * _PAGE) if number in run_ids}
        (study.store / "mlflow").put(f"{page}.json", json.dumps(content).encode())


def note(study: Study, **changes: Any) -> None:
    """Updates the study's `mlflow` attribute."""
    stored = study.record().mlflow
    wanted = (stored or MirrorState()).model_copy(update=changes)
    if wanted != stored:
        study.set("mlflow", wanted)

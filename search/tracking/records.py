"""What MLflow should hold of a study and of each trial. The same truth always gives the same record, but for the
times on a running trial's curve.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlflow.entities import Metric

from paceline.models import registry
from paceline.search.errors import redact
from paceline.search.results.summary import Summary
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.record import Selection
from paceline.search.storage.trials import Trial
from paceline.search.studies import Curve
from paceline.search.trees import map_leaves

STUDY, TRIAL, STATE = "paceline.study", "paceline.trial", "paceline.state"  # tags
STAMP, PLOTS, RESULT = "paceline.stamp", "paceline.plots", "paceline.result"  # tags that say what is written
FILES, OWNER = "paceline.files", "paceline.store"

STATUS = {
    "waiting": "SCHEDULED",
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "complete": "FINISHED",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "diverged": "KILLED",  # Optuna holds it as pruned
    "skipped": "KILLED",
    "stopped": "KILLED",
    "failed": "FAILED",
}


@dataclass(frozen=True)
class Record:
    name: str
    state: str
    started: float | None
    ended: float | None
    stamp: str  # changes whenever the rest does. It is written last, so a run that bears it is whole
    tags: dict[str, str]
    params: dict[str, str]
    metrics: list[Metric]
    files: dict[str, Any] = field(default_factory=dict)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def settings(spec: StudySpec) -> dict[str, Any]:
    """The values of the parameters that a trial did not draw. A user's model is never run to find its defaults."""
    fields = registry.find(spec.model).params.model_fields if spec.model in registry.BUILT_IN else {}
    return {name: about.default for name, about in fields.items()} | spec.values({})


def trial_stamp(trial: Trial, parent: str) -> str:
    return f"{trial.state} {len(trial.params)} {trial.seed} {parent[:8]}"


def of_trial(trial: Trial, undrawn: Mapping[str, Any], parent: str, own_seed: bool) -> Record:
    """With `own_seed`, the model has a parameter of that name, and the trial's seed is only a tag."""
    # MLflow never lets a parameter change, and an open trial may be caught between two of its draws.
    params = {"seed": trial.seed} if trial.seed is not None and not own_seed else {}
    params |= (dict(undrawn) if trial.finished else {}) | trial.params
    tags = {
        TRIAL: trial.number,
        STATE: trial.state,
        "mlflow.parentRunId": parent,
        "paceline.origin": trial.origin,
        "paceline.seed": trial.seed,
        "paceline.reason": trial.reason,
        "paceline.feasible": trial.feasible if trial.state == "complete" else None,
    }
    metrics, ended = points(trial, trial.curve), trial.ended or 0
    if trial.best_epoch:  # MLflow's tables show a metric's last value
        scored = {f"best_{name}": value for name, value in trial.metrics.items() if name.startswith("val_")}
        metrics += [_metric(name, value, ended, trial.best_epoch) for name, value in scored.items()]
    return Record(
        name=f"trial-{trial.number}",
        state=trial.state,
        started=trial.started,
        ended=trial.ended,
        stamp=trial_stamp(trial, parent),
        tags=_strings({name: value for name, value in tags.items() if value is not None}),
        params=_strings(params),
        metrics=metrics,
    )


def points(trial: Trial, curve: Curve) -> list[Metric]:
    """Spread evenly over the trial's time so far."""
    started = trial.started or 0
    span = (trial.ended or time.time()) - started
    return [
        _metric(name, value, started + span * epoch / len(values), epoch)
        for name, values in curve.items()
        for epoch, value in enumerate(values, 1)
    ]


def of_study(summary: Summary, beat: float) -> Record:
    """The figures are left out until the study has ended."""
    spec, state = summary.spec, summary.state
    params = {name: value for name, value in spec.items() if name not in ("params", "budget")}
    params |= {f"params.{name}": value for name, value in spec["params"].items()}
    tags = {STATE: state, "paceline.reason": summary.reason or "", "paceline.budget": spec["budget"]}
    tags |= {f"version.{package}": version for package, version in (summary.versions or {}).items()}
    files = {"spec.json": spec}
    figures: dict[str, float | None] = {}
    if state not in ("queued", "running"):
        best, winner = summary.best_run, summary.winner or summary.earlier_winner
        files["summary.json"] = summary.model_dump(exclude={"mlflow"})
        tags |= {"paceline.best_trial": best.number if best else "", "paceline.engine": summary.engine or ""}
        tags |= {"paceline.ended_by": summary.ended_by or "", "paceline.divergence": summary.divergence or ""}
        tags |= {"paceline.notes": "\n".join(summary.notes)} if summary.notes else {}
        figures |= {f"trials_{name}": count for name, count in summary.counts.items()}
        figures |= {f"best_{name}": value for name, value in (best.metrics if best else {}).items()}
        if winner:
            tags |= {"paceline.winner": winner.number}
            figures |= {f"winner_{name}": value for name, value in winner.metrics.items()}
            figures |= {f"confirmed_{summary.objective[0]}": winner.confirmed.mean}
        if winner and (test := winner.test_error):
            tags |= {"paceline.model": describe_model(winner.number, winner)}
            figures |= {"test_error": test.mean, "test_error_sd": test.sd, "test_error_ensemble": test.ensemble}
            if own := test.objective:
                figures |= {f"test_{own.name}": own.mean, f"test_{own.name}_ensemble": own.ensemble}
    trials = sum(summary.counts.values())
    return Record(
        name=summary.name,
        state=state,
        started=summary.created,
        ended=beat or summary.created,
        stamp=digest([tags, files]),
        tags=_strings(tags),
        params=_strings(params),
        metrics=[_metric(name, value, beat, trials) for name, value in figures.items() if value is not None],
        files=map_leaves(files, str, redact),
    )


def describe_model(number: int, selection: Selection) -> str:
    if selection.ensemble:
        return f"an ensemble of trials {', '.join(map(str, sorted(set(selection.ensemble.trials))))}"
    return f"the seeds of trial {number}"


def _metric(name: str, value: float | None, time: float, step: int) -> Metric:
    return Metric(_key(name), math.nan if value is None else value, round(time * 1000), step)


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and nothing that reads as a relative path."""
    return re.sub(r"[^\w.\- ]|^\.|^$", "_", name)[:250]


def _strings(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        _key(name): (json.dumps(value) if isinstance(value, dict | list) else str(value))[:5000]
        for name, value in map_leaves(dict(values), str, redact).items()
    }

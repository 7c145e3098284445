"""A study's result: what `--json` prints and `GET /studies/{name}` returns."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

from paceline.search.storage.trials import STATES, Trial, pareto_front, ranked
from paceline.search.studies import Study

LARGE = 1000  # lines about trials


def summarise(study: Study, trials: list[Trial] | None = None) -> dict[str, Any]:
    """Plain values, all valid in JSON. Errors are fractions, or RMSE where `task` is regression.

    Once confirmation has picked a winner, `best` is that winner and also holds:

        confirmed      mean, sd and seeds of the first objective on validation data
        head           softmax, svm@C or standardised_svm@C
        test_error     mean, sd, seeds, errors (each seed's), ensemble, metrics, and for classes: classes, confusion
        runner_up      None, or its number, mean, sd and within_noise
        leaders        number, mean, sd and seeds of every trial that was confirmed, best first
    """
    attrs, spec, status = study.attrs(), study.spec, study.status()
    figures = _remembered(study) if trials is None and not status.driven else _of_trials(study, trials)
    origin = attrs.get("origin", {})
    return {
        "name": study.name,
        **status.model_dump(mode="json", exclude={"driver", "beat", "running", "searched"}),
        "notes": [*origin.get("notes", ()), *status.notes],
        "objective": spec.objective,
        "task": origin.get("task"),
        "data": origin.get("reading"),
        **figures,
        "has_model": "result" in attrs,
        "test_reads": attrs.get("test_reads", 0),
        "created": attrs["identity"]["created"],
        "versions": origin.get("versions"),
        "mlflow": attrs.get("mlflow"),
        "spec": attrs["spec"],
    }


def _of_trials(study: Study, trials: list[Trial] | None = None) -> dict[str, Any]:
    spec, result = study.spec, study.attrs().get("result")
    trials = study.trials() if trials is None else trials
    counts, leaders = Counter(trial.state for trial in trials), ranked(trials, spec)

    def describe(trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "params": spec.values(trial.params),
            "value": trial.value,
            "metrics": trial.metrics,
        }

    if result and result["trials"] == len(trials) and result["winner"] < len(trials):
        best = describe(trials[result["winner"]]) | result["best"]
    else:
        best = describe(leaders[0]) | {"test_error": None} if leaders else {}
    baseline = trials[0] if trials and trials[0].origin == "baseline" else None
    return {
        "counts": {state: counts[state] for state in STATES},
        "best": best or None,
        "baseline": baseline and describe(baseline) | {"state": baseline.state},
        "pareto": [describe(trial) for trial in pareto_front(leaders, spec)] if len(spec.objective) > 1 else None,
    }


def _remembered(study: Study) -> dict[str, Any]:
    """`_of_trials`, which for a large study in a journal is kept in the store, so that a list need not replay it."""
    revision = study.revision
    if revision is None or revision < LARGE:
        return _of_trials(study)
    stamp = [revision, study.attrs().get("result")]
    with suppress(OSError, ValueError):
        stored, figures = json.loads(study.store.get("summary.json") or b"")
        if stored == stamp:
            return figures
    figures = _of_trials(study)
    with suppress(OSError):
        study.store.put("summary.json", json.dumps([stamp, figures]).encode())
    return figures

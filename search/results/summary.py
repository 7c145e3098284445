"""A study's result: what `--json` prints and `GET /studies/{name}` returns."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from paceline.search.results import endings
from paceline.search.spec.study_spec import Range, StudySpec
from paceline.search.storage.record import DataReading, MirrorState, Origin, Value, Verdict, omitted
from paceline.search.storage.status import Activity, Status
from paceline.search.storage.trials import STATES, Trial, TrialStateName, pareto_front, ranked
from paceline.search.studies import Study

LARGE = 1000  # lines about trials
LISTED = 20  # skipped settings
EDGE = 0.05  # the share of a range that counts as its end


class Scored(Value):
    number: int = Field(examples=[17])
    params: dict[str, Any] = Field(description="The fixed ones and the searched ones", examples=[{"eta": 0.08}])
    value: float | None = Field(description="Of the first objective", examples=[0.021])
    metrics: dict[str, float | None]
    best_epoch: int | None = omitted("The epoch of these metrics, unless the study scores the last")


class Skipped(Value):
    params: dict[str, Any] = Field(description="The searched ones")
    reason: str


class Baseline(Scored):
    state: TrialStateName


class Unconfirmed(Scored):
    """The best trial so far."""

    test_error: None = Field(None, description="Null until a winner has been confirmed and tested")


class Winner(Verdict, Scored):
    pass


class Standings(Value):
    counts: dict[TrialStateName, int] = Field(examples=[{"complete": 31, "pruned": 223, "failed": 2, "running": 0}])
    best: Winner | Unconfirmed | None
    best_run: Scored | None = Field(description="The best single trial. Fresh seeds may have made another the winner")
    earlier_winner: Winner | None = Field(description="Whose the stored model is, where trials were added since")
    ended_by: endings.Ending | None = Field(
        description="Of a finished study: the part of its budget, or `space` once it has no settings left to try"
    )
    divergence: str | None = Field(description="Of a study that failed as its trials diverged: the cause and remedy")
    baseline: Baseline | None
    pareto: list[Scored] | None = Field(description="With several objectives, the trials that no other beats in all")
    skipped: list[Skipped] = Field(description="The first settings whose network could not be built")
    edges: dict[str, Literal["low", "high"]] = Field(description="The ranges at whose end the best trial lies")


class Summary(Standings, Activity):
    """Errors are fractions, or RMSE where `task` is regression."""

    name: str = Field(examples=["first"])
    objective: list[str]
    task: str | None
    data: DataReading | None = Field(description="For your own files: the label, and the columns used and left out")
    has_model: bool
    test_reads: int = Field(description="How often the test split was read")
    created: float = Field(description="Unix time")
    versions: dict[str, str] | None
    mlflow: MirrorState | None
    spec: dict[str, Any]

    @property
    def winner(self) -> Winner | None:
        return self.best if isinstance(self.best, Winner) else None


def summarise(study: Study, trials: list[Trial] | None = None) -> Summary:
    record, status = study.record(), study.status()
    standings = _remembered(study) if trials is None and not status.driven else _standings(study, trials)
    untrue = {"ended_by": status.state != "finished", "divergence": status.state != "failed"}
    standings = standings.model_copy(update={name: None for name, so in untrue.items() if so})
    origin = record.origin or Origin()
    return Summary(
        **status.model_dump(include=set(Activity.model_fields) - {"notes", "progress"}),
        **dict(standings),
        progress=_progress(study.spec, status, standings),
        name=study.name,
        notes=[*origin.notes, *status.notes],
        objective=study.spec.objective,
        task=origin.task,
        data=origin.reading,
        has_model=bool(record.result and record.result.model),
        test_reads=record.test_reads,
        created=record.identity.created,
        versions=origin.versions,
        mlflow=record.mlflow,
        spec=record.spec,
    )


def _progress(spec: StudySpec, status: Status, standings: Standings) -> float:
    """The last driver's figure knows nothing of a budget that was raised since, or of stages that will never come."""
    if status.state in ("running", "finished"):
        return status.progress
    if standings.divergence:
        return 1.0
    started = sum(count for state, count in standings.counts.items() if state != "skipped")
    limits = (started, spec.budget.trials), (status.elapsed, spec.budget.time)
    spent = max((used / limit for used, limit in limits if limit), default=1.0)
    return round(min(status.progress, spent, 0.99), 3)


def _standings(study: Study, trials: list[Trial] | None = None) -> Standings:
    spec, record = study.spec, study.record()
    trials = study.trials() if trials is None else trials
    counts, leaders = Counter(trial.state for trial in trials), ranked(trials, spec)

    def describe[S: Scored](kind: type[S], trial: Trial, **more: Any) -> S:
        scores = {name: getattr(trial, name) for name in ("number", "value", "metrics", "best_epoch")}
        return kind(params=spec.values(trial.params), **scores, **more)

    result, winner = record.result, None
    if result and result.winner < len(trials):
        winner = describe(Winner, trials[result.winner], **dict(result.best))
    extended = result is not None and result.trials != len(trials)
    best = winner if winner and not extended else describe(Unconfirmed, leaders[0]) if leaders else None
    baseline = trials[0] if trials and trials[0].origin == "baseline" else None
    return Standings(
        counts={state: counts[state] for state in STATES if counts[state] or state != "skipped"},
        best=best,
        best_run=describe(Scored, leaders[0]) if leaders else None,
        earlier_winner=winner if extended else None,
        ended_by=endings.limit_reached(spec, record, trials) or "space",
        divergence=None if leaders else endings.divergence(spec, trials),
        baseline=baseline and describe(Baseline, baseline, state=baseline.state),
        pareto=[describe(Scored, trial) for trial in pareto_front(leaders, spec)] if len(spec.objective) > 1 else None,
        skipped=[
            Skipped(params={name: spec.values(trial.params)[name] for name in trial.params}, reason=trial.reason or "")
            for trial in [trial for trial in trials if trial.state == "skipped"][:LISTED]
        ],
        edges=_edges(spec, best.params) if best else {},
    )


def _edges(spec: StudySpec, values: dict[str, Any]) -> dict[str, Literal["low", "high"]]:
    """0, and 1 at the top of a linear range of probabilities, are taken for limits that cannot be moved."""
    edges: dict[str, Literal["low", "high"]] = {}
    for name, domain in spec.params.items():
        if isinstance(domain, Range) and name in values:
            if domain.share(values[name]) <= EDGE and domain.low != 0:
                edges[name] = "low"
            elif domain.share(values[name]) >= 1 - EDGE and (domain.high != 1 or domain.log):
                edges[name] = "high"
    return edges


def _remembered(study: Study) -> Standings:
    """Those of a large study in a journal are kept in the store, so that a list need not replay it."""
    revision = study.revision
    if revision is None or revision < LARGE:
        return _standings(study)
    stamp = [revision, study.attrs().get("result"), study.record().spec, study.record().out_of_time]
    with suppress(OSError, ValueError):
        stored, content = json.loads(study.store.get("summary.json") or b"")
        if stored == stamp:
            return Standings.model_validate(content)
    standings = _standings(study)
    with suppress(OSError):
        study.store.put("summary.json", json.dumps([stamp, standings.model_dump()]).encode())
    return standings

"""A study's plots, for its page and its MLflow run. Each draws a bounded sample, so a study of any size is quick."""

import html
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import optuna
import plotly.graph_objects as go
from optuna.distributions import CategoricalDistribution
from optuna.study import StudyDirection

from paceline.models.errors import InputError, nearest
from paceline.search.results.summary import summarise
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.record import finite
from paceline.search.storage.trials import Trial, ranked
from paceline.search.studies import Study

POINTS, LINES, LEADERS, AXES, EPOCHS, CLASSES = 1000, 80, 8, 12, 200, 40  # the most of each that a plot draws
BLUE, GREY, ORANGE = "#2563eb", "#b6bcc6", "#ea580c"


def figure(study: Study, kind: str) -> go.Figure | None:
    """One of `KINDS`, or None while the study has nothing to show in it."""
    if kind not in _PLOTS:
        raise InputError(f"unknown plot {kind!r}; {nearest(kind, KINDS)}")
    title, draw = _PLOTS[kind]
    drawn = draw(study, study.spec, study.trials())
    if drawn is not None:
        drawn.layout.title = {"text": title}
        drawn.update_layout(template="plotly_white", margin={"l": 60, "r": 20, "t": 50, "b": 50})
    return drawn


def preload() -> None:
    """Imports what the first plots would otherwise keep a reader waiting seconds for."""
    import_module("optuna.importance")
    import_module("optuna.visualization")


def _text(value: Any) -> str:
    """Plotly reads tags, links among them, in every label."""
    return html.escape(str(value), quote=False)


def _spread[T](items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def _best_first(trials: list[Trial], spec: StudySpec) -> list[Trial]:
    """The trials whose settings were judged: those that can win, the others by how far they got, the diverged."""
    sign = spec.sign(spec.objective[0])
    judged = [trial for trial in trials if trial.state in ("complete", "pruned") and trial.value is not None]
    others = [trial for trial in judged if trial.state == "pruned" or not trial.feasible]
    others.sort(key=lambda trial: (not trial.feasible, -trial.epochs, sign * (trial.value or 0)))
    return ranked(judged, spec) + others + [trial for trial in trials if trial.state == "diverged"]


def _objective_axis(spec: StudySpec, values: Sequence[float | None]) -> dict[str, Any]:
    shown = [value for value in values if value is not None]
    return {"title": _text(spec.objective[0]), "type": "log" if 0 < 10 * min(shown) < max(shown) else "linear"}


def _in_optuna(study: Study, scored: list[tuple[Trial, list[float]]], signs: list[int]) -> optuna.Study:
    """A study in memory where these trials are complete, with these values."""
    stored = study.storage.get_all_trials(study.study_id, deepcopy=False)
    directions = [StudyDirection.MINIMIZE if sign > 0 else StudyDirection.MAXIMIZE for sign in signs]
    sample = optuna.create_study(directions=directions, sampler=optuna.samplers.RandomSampler())

    def safe(value: Any) -> Any:
        return _text(value) if isinstance(value, str) else value

    for trial, values in scored:
        params = {_text(name): safe(value) for name, value in trial.params.items()}
        distributions = {
            _text(name): CategoricalDistribution([*map(safe, domain.choices)])
            if isinstance(domain, CategoricalDistribution)
            else domain
            for name, domain in stored[trial.number].distributions.items()
        }
        with suppress(ValueError):  # a baseline may lie outside the ranges
            sample.add_trial(optuna.create_trial(params=params, distributions=distributions, values=values))
    return sample


def _history(study: Study, spec: StudySpec, trials: list[Trial]) -> go.Figure | None:
    sign, best = spec.sign(spec.objective[0]), math.inf
    groups: dict[str, list[Trial]] = {"pruned": [], "infeasible": [], "complete": []}
    records = []
    for trial in trials:
        if trial.value is not None and trial.state in groups:
            group = "infeasible" if trial.state == "complete" and not trial.feasible else trial.state
            groups[group].append(trial)
            if group == "complete" and sign * trial.value < best:
                best = sign * trial.value
                records.append(trial)
    traces = [
        go.Scatter(
            name=name,
            x=[trial.number for trial in shown],
            y=[trial.value for trial in shown],
            mode="markers",
            marker={"color": BLUE if name == "complete" else GREY, "symbol": "x" if name == "infeasible" else "circle"},
        )
        for name, group in groups.items()
        if (shown := _spread(group, POINTS))
    ]
    if not traces:
        return None
    if steps := _spread(records, POINTS):
        x, y = [trial.number for trial in steps] + [len(trials) - 1], [trial.value for trial in [*steps, steps[-1]]]
        traces.append(go.Scatter(name="best so far", x=x, y=y, mode="lines", line={"color": ORANGE, "shape": "hv"}))
    axis = _objective_axis(spec, [value for trace in traces for value in trace.y])
    return go.Figure(traces, {"xaxis": {"title": "trial"}, "yaxis": axis})


def _importance(study: Study, spec: StudySpec, trials: list[Trial]) -> go.Figure | None:
    """PED-ANOVA compares the best tenth with the rest, so ranks suffice, and pruned and diverged trials can count."""
    order = _best_first(trials, spec)
    if len(order) < 2:
        return None
    most = 5 * POINTS // max(5, len(order[0].params))
    sample = _in_optuna(study, [(trial, [rank]) for rank, trial in enumerate(_spread(order, most))], [1])
    with warnings.catch_warnings(action="ignore"):  # of too few trials
        weights = optuna.importance.get_param_importances(sample, normalize=False)
    if not (total := sum(weights.values())):
        return None
    shares = [weight / total for weight in weights.values()]
    return go.Figure(
        go.Bar(x=shares, y=list(weights), orientation="h", marker={"color": BLUE}, texttemplate="%{x:.2f}"),
        {
            "xaxis": {"title": f"share, for {_text(spec.objective[0])}"},
            "yaxis": {"type": "category", "autorange": "reversed"},
        },
    )


def _parallel(study: Study, spec: StudySpec, trials: list[Trial]) -> go.Figure | None:
    order = [trial for trial in ranked(trials, spec) if None not in map(trial.metrics.get, spec.objective)]
    shown = order[: LINES // 2] + _spread(order[LINES // 2 :], LINES // 2)
    scored = [(trial, [trial.metrics[name] or 0 for name in spec.objective]) for trial in reversed(shown)]
    sample = _in_optuna(study, scored, [*map(spec.sign, spec.objective)])
    names = list({name: None for trial in sample.get_trials(deepcopy=False) for name in trial.params})
    if not names:
        return None
    labels = [_text(name) for name in spec.objective]
    with warnings.catch_warnings(action="ignore"):  # of an experimental call
        sample.set_metric_names(labels)
        return optuna.visualization.plot_parallel_coordinate(sample, names[:AXES], target_name=labels[0])


def _curves(study: Study, spec: StudySpec, trials: list[Trial]) -> go.Figure | None:
    def points(trial: Trial) -> list[tuple[int | None, float | None]]:
        known = list(enumerate(trial.curve.get(spec.objective[0], []), 1)) or list(trial.rungs.items())
        return [(epoch, finite(value)) for epoch, value in _spread(known, EPOCHS)]

    def line(name: str, group: list[Trial], **style: Any) -> go.Scatter | None:
        path = [point for trial in group for point in [*points(trial), (None, None)]]  # None lifts the pen
        x, y = [epoch for epoch, _ in path], [value for _, value in path]
        if all(value is None for value in y):
            return None
        return go.Scatter(name=name, x=np.array(x, float), y=np.array(y, float), mode="lines+markers", **style)

    order = [trial for trial in _best_first(trials, spec) if trial.state != "diverged"]
    live = [trial for trial in trials if not trial.finished and trial.rungs]
    dots = {"size": 3}
    lines = [
        line("others", _spread(order[LEADERS:], LINES), line={"color": GREY, "width": 1}, marker=dots),
        line("unfinished", live[:LINES], line={"color": ORANGE, "width": 1, "dash": "dot"}, marker=dots),
        *(line(f"trial {trial.number}", [trial], marker=dots) for trial in order[:LEADERS]),
    ]
    if not (traces := [trace for trace in lines if trace is not None]):
        return None
    axis = _objective_axis(spec, [finite(value) for trace in traces for value in trace.y])
    return go.Figure(traces, {"xaxis": {"title": "epoch"}, "yaxis": axis})


def _confusion(study: Study, spec: StudySpec, trials: list[Trial]) -> go.Figure | None:
    winner = summarise(study, trials).winner
    if not (winner and winner.test_error and (classes := winner.test_error.classes)):
        return None
    counts = np.array(winner.test_error.confusion)
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:CLASSES])
    shown = counts[np.ix_(kept, kept)]
    # Positions, not the labels themselves: Plotly would take some of those for numbers or dates.
    ticks = {"tickvals": list(range(len(kept))), "ticktext": [_text(classes[index]) for index in kept]}
    which = f" (the {CLASSES} most confused of {len(counts)} classes)" if len(counts) > CLASSES else ""
    heatmap = go.Heatmap(
        z=np.log1p(shown).tolist(),  # so that a few mistakes show beside the diagonal
        text=[[str(count or "") for count in row] for row in shown],
        texttemplate="%{text}",
        hoverinfo="text",
        colorscale="Blues",
        showscale=False,
    )
    across, down = {"title": f"predicted{which}"}, {"title": "true", "autorange": "reversed"}
    return go.Figure(
        heatmap, {"xaxis": across | ticks | {"zeroline": False}, "yaxis": down | ticks | {"zeroline": False}}
    )


_PLOTS: dict[str, tuple[str, Callable[[Study, StudySpec, list[Trial]], go.Figure | None]]] = {
    "history": ("Optimisation history", _history),
    "importance": ("Parameter importance", _importance),
    "parallel": ("Parallel coordinates", _parallel),
    "curves": ("Learning curves", _curves),
    "confusion": ("Confusion matrix on the test split", _confusion),
}
KINDS = tuple(_PLOTS)

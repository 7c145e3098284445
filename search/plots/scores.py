"""Plots of how well trials did: by trial, by epoch, and on the test split."""

import math
from typing import Any

import numpy as np

from paceline.search.plots.subject import BLUE, GREY, LINES, ORANGE, POINTS, Drawing, Subject, spread, text
from paceline.search.storage.record import finite
from paceline.search.storage.trials import Trial

LEADERS, EPOCHS, CLASSES = 8, 200, 40  # the most of each that a plot draws


def history(subject: Subject) -> Drawing | None:
    groups: dict[str, list[Trial]] = {"pruned": [], "infeasible": [], "complete": []}
    records, best = [], math.inf
    for trial in subject.trials:
        if trial.value is not None and trial.state in groups and subject.fits(trial.value):
            group = "infeasible" if trial.state == "complete" and not trial.feasible else trial.state
            groups[group].append(trial)
            if group == "complete" and subject.sign * trial.value < best:
                best = subject.sign * trial.value
                records.append(trial)
    steps = spread(records, POINTS)
    traces: list[dict[str, Any]] = [
        {
            "name": name,
            "x": [trial.number for trial in shown],
            "y": [trial.value for trial in shown],
            "customdata": [trial.number for trial in shown],
            "mode": "markers",
            "marker": {
                "color": BLUE if name == "complete" else GREY,
                "symbol": "x" if name == "infeasible" else "circle",
            },
        }
        for name, group in groups.items()
        if (shown := spread(group, POINTS))
    ]
    if not traces:
        return None
    if steps:
        x = [*(trial.number for trial in steps), len(subject.trials) - 1]
        y = [trial.value for trial in [*steps, steps[-1]]]
        line = {"color": ORANGE, "shape": "hv"}
        traces.append({"name": "best so far", "x": x, "y": y, "mode": "lines", "line": line, "hoverinfo": "skip"})
    axis = subject.axis([value for trace in traces for value in trace["y"]])
    return {"data": traces, "layout": {"xaxis": _counting("trial", len(subject.trials)), "yaxis": axis}}


def curves(subject: Subject) -> Drawing | None:
    live = subject.study.live_curves() if any(not trial.finished for trial in subject.trials) else {}

    def points(trial: Trial) -> list[tuple[int | None, float | None]]:
        curve = trial.curve if trial.finished else live.get(trial.number, {})
        known = list(enumerate(curve.get(subject.objective, []), 1)) or list(trial.rungs.items())
        return [(epoch, finite(value) if subject.fits(value) else None) for epoch, value in spread(known, EPOCHS)]

    def line(name: str, group: list[Trial], **style: Any) -> dict[str, Any]:
        path = [(*point, t.number) for t in group for point in [*points(t), (None, None)]]  # None lifts the pen
        x, y, numbers = ([point[part] for point in path] for part in range(3))
        marks = {"mode": "lines+markers", "marker": {"size": 3}}
        return {"name": name, "x": x, "y": y, "customdata": numbers, "line": style} | marks

    order = [trial for trial in subject.judged() if trial.state != "diverged"]
    unfinished = [trial for trial in subject.trials if not trial.finished and (trial.rungs or trial.number in live)]
    lines = [
        line("others", spread(order[LEADERS:], LINES), color=GREY, width=1),
        line("unfinished", unfinished[:LINES], color=ORANGE, width=1, dash="dot"),
        *(line(f"trial {trial.number}", [trial]) for trial in order[:LEADERS]),
    ]
    if not (traces := [trace for trace in lines if any(value is not None for value in trace["y"])]):
        return None
    last = max(epoch or 0 for trace in traces for epoch in trace["x"])
    axis = subject.axis([value for trace in traces for value in trace["y"]])
    return {"data": traces, "layout": {"xaxis": _counting("epoch", last), "yaxis": axis}}


def confusion(subject: Subject) -> Drawing | None:
    """Of the stored model, even if trials were added since."""
    result = subject.study.record().result
    if not (result and (test := result.best.test_error) and (classes := test.classes)):
        return None
    counts = np.array(test.confusion)
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:CLASSES])
    shown = counts[np.ix_(kept, kept)]
    # Positions, not the labels themselves: Plotly would take some of those for numbers or dates.
    ticks = {"tickvals": list(range(len(kept))), "ticktext": [text(classes[i]) for i in kept], "zeroline": False}
    which = f" (the {CLASSES} most confused of {len(counts)} classes)" if len(counts) > CLASSES else ""
    heatmap = {
        "type": "heatmap",
        "z": np.log1p(shown).tolist(),  # so that a few mistakes show beside the diagonal
        "text": [[str(count or "") for count in row] for row in shown],
        "texttemplate": "%{text}",
        "hoverinfo": "text",
        "colorscale": [[0, "#f3f6fc"], [1, BLUE]],
        "showscale": False,
    }
    across, down = {"title": {"text": f"predicted{which}"}}, {"title": {"text": "true"}, "autorange": "reversed"}
    return {"data": [heatmap], "layout": {"xaxis": across | ticks, "yaxis": down | ticks}}


def _counting(title: str, last: int) -> dict[str, Any]:
    """Over a few whole numbers, Plotly would put ticks between them."""
    return {"title": {"text": title}} | ({"dtick": 1} if last < 10 else {})

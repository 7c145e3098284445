"""Plots of what the parameters do to the objective."""

import json
import math
import threading
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.study import StudyDirection

from paceline.search.plots import effects
from paceline.search.plots.subject import BLUE, GREY, LINES, POINTS, RED, Drawing, Subject, spread, text
from paceline.search.storage.trials import Trial, ranked

AXES, BARS, DOTS = 12, 20, 300  # the most parameters that a plot draws, or ranks; and trials in each small plot
COLUMNS = 3  # of small plots

_WARNINGS = threading.Lock()  # all threads share Python's warning filters


def importance(subject: Subject) -> Drawing | None:
    """Ranks suffice, so pruned and diverged trials count too."""
    trials = spread(subject.judged(), POINTS)
    if not (trials and trials[0].value is not None and (names := _varied(trials))):
        return None
    columns = [[trial.params.get(name) for trial in trials] for name in names]
    found = effects.shares(columns, _places(subject, trials)).round(3).tolist()
    bars = sorted(zip(found, names, strict=True), key=lambda bar: (-bar[0][1], -bar[0][2]))[:BARS]
    low, middle, high = ([points[part] for points, _ in bars] for part in range(3))
    clear = [text(name) for (least, _, _), name in bars if least > 0]
    if not clear:
        verdict = f"These {len(trials)} trials cannot tell what matters"
    elif len(clear) == len(names):
        verdict = "Every parameter has a clear effect"
    else:
        verdict = f"Only {clear[0]} has a clear effect" if len(clear) == 1 else "Only the blue ones have a clear effect"
    whiskers = {
        "array": [top - mid for mid, top in zip(middle, high, strict=True)],
        "arrayminus": [mid - bottom for bottom, mid in zip(low, middle, strict=True)],
        "color": "#7b8494",
        "thickness": 1.5,
    }
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": middle,
        "y": [text(name) for _, name in bars],
        "error_x": whiskers,
        "marker": {"color": [BLUE if least > 0 else GREY for least in low]},
    }
    across = {"title": {"text": "share of the ranking (90% interval)"}, "tickformat": ".0%", "range": [0, 1]}
    note = {"text": verdict, "showarrow": False, "xref": "paper", "yref": "paper", "y": 1, "yanchor": "bottom"}
    layout = {"xaxis": across, "yaxis": {"type": "category", "autorange": "reversed"}, "annotations": [note]}
    return {"data": [trace], "layout": layout}


def slices(subject: Subject) -> Drawing | None:
    """A small plot for each parameter. Diverged trials lie along its worse edge."""
    order = [trial for trial in subject.judged() if subject.fits(trial.value)]
    trials = order[: DOTS // 3] + spread(order[DOTS // 3 :], 2 * DOTS // 3)
    if not (trials and trials[0].value is not None and (names := _varied(trials)[:AXES])):
        return None
    down, distributions = subject.axis([trial.value for trial in trials]), subject.distributions()
    edge = subject.sign * max(subject.sign * trial.value for trial in trials if trial.value is not None)
    styles = {"pruned": {"color": GREY}, "diverged": {"color": RED, "symbol": "x"}, "complete": {"color": BLUE}}
    columns = min(COLUMNS, len(names))
    grid = {"rows": math.ceil(len(names) / columns), "columns": columns, "pattern": "independent"}
    layout: dict[str, Any] = {"grid": grid, "height": 110 + 240 * math.ceil(len(names) / columns)}
    traces: list[dict[str, Any]] = []
    for index, name in enumerate(names):
        place, having = str(index + 1) * (index > 0), [trial for trial in trials if name in trial.params]
        domain = distributions[having[0].number][name]
        scale = (
            "category" if isinstance(domain, CategoricalDistribution) else "log" if vars(domain)["log"] else "linear"
        )
        across = {"title": {"text": text(name)}, "type": scale, "exponentformat": "e"}
        if isinstance(domain, CategoricalDistribution):
            across["categoryarray"] = [*map(text, domain.choices)]
        layout |= {f"xaxis{place}": across, f"yaxis{place}": down}
        for state, marker in styles.items():
            if shown := [trial for trial in having if trial.state == state]:
                trace = {
                    "name": state,
                    "x": [text(t.params[name]) if scale == "category" else t.params[name] for t in shown],
                    "y": [edge if trial.value is None else trial.value for trial in shown],
                    "customdata": [trial.number for trial in shown],
                    "hovertemplate": "trial %{customdata}: %{x}" + ", %{y}" * (state != "diverged"),
                    "showlegend": all(earlier["name"] != state for earlier in traces),
                    "cliponaxis": False,
                }
                where = {"xaxis": f"x{place}", "yaxis": f"y{place}", "legendgroup": state}
                traces.append(trace | where | {"mode": "markers", "marker": marker})
    return {"data": traces, "layout": layout}


def parallel(subject: Subject) -> Drawing | None:
    spec, distributions = subject.spec, subject.distributions()
    order = [trial for trial in ranked(subject.trials, spec) if None not in map(trial.metrics.get, spec.objective)]
    order = [trial for trial in order if subject.fits(trial.value)]
    directions = [StudyDirection.MAXIMIZE if spec.sign(n) < 0 else StudyDirection.MINIMIZE for n in spec.objective]
    sample = optuna.create_study(directions=directions, sampler=optuna.samplers.RandomSampler())
    factors = {name: 100 if subject.in_percent(name) else 1 for name in spec.objective}

    def safe(value: Any) -> Any:
        return text(value) if isinstance(value, str) else value

    for trial in reversed(order[: LINES // 2] + spread(order[LINES // 2 :], LINES // 2)):
        params = {text(name): safe(value) for name, value in trial.params.items()}
        domains = {
            text(name): CategoricalDistribution([*map(safe, domain.choices)])
            if isinstance(domain, CategoricalDistribution)
            else domain
            for name, domain in distributions[trial.number].items()
        }
        values = [factor * (trial.metrics[name] or 0) for name, factor in factors.items()]
        with suppress(ValueError):  # a baseline may lie outside the ranges
            sample.add_trial(optuna.create_trial(params=params, distributions=domains, values=values))
    if not (names := list({name: None for trial in sample.get_trials(deepcopy=False) for name in trial.params})):
        return None
    labels = [text(name) + ", %" * (factor > 1) for name, factor in factors.items()]
    with _WARNINGS, warnings.catch_warnings(action="ignore"):  # of an experimental call
        sample.set_metric_names(labels)
        drawn = optuna.visualization.plot_parallel_coordinate(sample, names[:AXES], target_name=labels[0])
    return json.loads(drawn.update_layout(template=None).to_json())


def _places(subject: Subject, trials: list[Trial]) -> list[float]:
    """Trials are compared at equal epochs. How far one got says less, since early trials have few rivals."""
    contests: dict[float, dict[int, float]] = defaultdict(dict)
    for index, trial in enumerate(trials):
        final = {math.inf: trial.value} if trial.state == "complete" else {}
        for epoch, value in (*trial.rungs.items(), *final.items()):
            if value is not None and trial.state != "diverged":
                contests[epoch][index] = subject.sign * value
    places = effects.ranks([*map(subject.standing, trials)])
    return effects.reordered(places, (contests[epoch] for epoch in sorted(contests))).round(9).tolist()


def _varied(trials: list[Trial]) -> list[str]:
    """The parameters that took more than one value."""
    pairs = dict.fromkeys(pair for trial in trials for pair in trial.params.items())
    return [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]

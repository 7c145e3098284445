"""A study's plots, for its page and its MLflow run. Each draws a bounded sample, so a study of any size is quick."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from paceline.models.errors import InputError, nearest
from paceline.search.plots import parameters, scores
from paceline.search.plots.subject import Drawing, Subject
from paceline.search.storage.trials import Trial
from paceline.search.studies import Study

if TYPE_CHECKING:
    import plotly.graph_objects as go

_PLOTS: dict[str, tuple[str, Callable[[Subject], Drawing | None]]] = {
    "history": ("Optimisation history", scores.history),
    "importance": ("Parameter importance", parameters.importance),
    "slices": ("Each parameter against the objective", parameters.slices),
    "parallel": ("Parallel coordinates", parameters.parallel),
    "curves": ("Learning curves", scores.curves),
    "confusion": ("Confusion matrix on the test split", scores.confusion),
}
KINDS = tuple(_PLOTS)


def figure(study: Study, kind: str) -> go.Figure | None:
    """One of `KINDS`, or None while the study has nothing to show in it."""
    import plotly.graph_objects as go

    drawn = drawing(study, kind)
    return None if drawn is None else go.Figure(drawn).update_layout(template="plotly_white")


def drawing(study: Study, kind: str, trials: list[Trial] | None = None) -> Drawing | None:
    """The figure as plain values, which spares Plotly's import and its checking of every point."""
    if kind not in _PLOTS:
        raise InputError(f"unknown plot {kind!r}; {nearest(kind, KINDS)}")
    title, draw = _PLOTS[kind]
    if drawn := draw(Subject(study, study.trials() if trials is None else trials)):
        drawn["layout"] |= {"title": {"text": title}, "margin": {"l": 60, "r": 20, "t": 60, "b": 50}}
    return drawn


def preload() -> None:
    """Imports what the first parallel coordinates would otherwise keep a reader waiting seconds for."""
    import_module("optuna.visualization")

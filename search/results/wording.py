"""A study's summary in words, for a terminal or a notebook."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from paceline.search.results.summary import Scored, Summary
from paceline.search.storage.record import DataReading, Spread, TestFigure

OWN = "own"  # as a task: only the user's function knows what its metrics mean


def task_of(summary: Summary) -> str | None:
    return OWN if "train" in summary.spec else summary.task


def figure(name: str, value: Any, task: str | None = None) -> str:
    if value is None:
        return "-"
    if name in ("val_error", "test_error") and task not in ("regression", OWN):
        return f"{100 * value:.2f}%"
    if name == "parameters":
        return f"{value:,.0f}"
    if isinstance(value, float) and 1e4 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def spread(name: str, figures: Spread, task: str | None, unit: str = "seed") -> str:
    sd = "" if figures.sd is None else f" ± {figure(name, figures.sd, task)}"
    return f"{figure(name, figures.mean, task)}{sd} over {figures.seeds} {unit}{'s' * (figures.seeds > 1)}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def trial_counts(summary: Summary) -> str:
    return ", ".join(f"{count} {state}" for state, count in summary.counts.items() if count) or "none yet"


def scores(summary: Summary, trial: Scored) -> str:
    names = dict.fromkeys([*summary.objective, *["val_error"] * (task_of(summary) != OWN)])
    return ", ".join(f"{name} {figure(name, trial.metrics.get(name), task_of(summary))}" for name in names)


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {figure('', value)}" for name, value in values.items())


def data_rows(task: str | None, reading: DataReading | None) -> list[tuple[str, str]]:
    """What a user's files were taken for."""
    if not reading:
        return []
    sizes = ", ".join(f"{count:,} {split}" for split, count in reading.rows.items())
    rows = [("Data", f"{task}{' of ' * bool(reading.label)}{', '.join(reading.label)}; rows: {sizes}")]
    if reading.columns:
        rows.append(("Columns", _some(reading.columns)))
    for reason in dict.fromkeys(reading.left_out.values()):
        rows.append(
            ("Left out", f"{_some([name for name, why in reading.left_out.items() if why == reason])} ({reason})")
        )
    return rows


def _some(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 24 else [*names[:16], f"and {len(names) - 16:,} more"])


def tested_figures(summary: Summary) -> list[tuple[str, str, TestFigure]]:
    """Each with its label and its metric's name, the objective's first."""
    if not (summary.winner and summary.winner.test_error):
        return []
    error, own = summary.winner.test_error, summary.winner.test_error.objective
    figures = [(own.name, "", own)] if own else []
    return [*figures, ("RMSE" if summary.task == "regression" else "error", "test_error", error)]


def _tested(name: str, test: TestFigure, task: str | None, unit: str) -> str:
    text = f"{spread(name, test, task, unit)}; ensemble {figure(name, test.ensemble, task)}"
    if test.interval:
        text += f" (95% interval {' to '.join(figure(name, end, task) for end in test.interval)})"
    return text if test.trivial is None else f"{text}; trivial model {figure(name, test.trivial, task)}"


def findings(summary: Summary) -> list[tuple[str, str]]:
    """Each with its heading."""
    task, best, objective = task_of(summary), summary.best, summary.objective[0]
    rows = [("Study", f"{summary.name}: {summary.state}" + (f" ({summary.reason})" if summary.reason else ""))]
    rows += [*data_rows(task, summary.data), ("Trials", trial_counts(summary))]
    if summary.ended_by:
        limit = "trying all of its settings" if summary.ended_by == "space" else f"budget.{summary.ended_by}"
        rows.append(("Ended by", limit))
    if summary.divergence:
        rows.append(("Cause", summary.divergence))
    if summary.engine:
        rows.append(("Trained", f"{summary.epochs} epochs in {duration(summary.elapsed)}, {summary.engine} engine"))
    elif "train" in summary.spec:
        rows.append(("Trained", f"{summary.spec['train']} for {duration(summary.elapsed)}"))
    rows += [("Note", note) for note in summary.notes]
    rows += [("Skipped", f"{_settings(skipped.params)}: {skipped.reason}") for skipped in summary.skipped]
    if (baseline := summary.baseline) and baseline.state == "complete":
        rows.append(("Baseline", f"trial {baseline.number}: {scores(summary, baseline)}"))
    if best:
        rows.append(("Winner" if summary.winner else "Best", f"trial {best.number}: {scores(summary, best)}"))
        rows.append(("Settings", _settings(best.params)))
    if earlier := summary.earlier_winner:
        rows.append(("Note", f"the stored model is that of trial {earlier.number}, which won before trials were added"))
    if winner := summary.winner:
        if (single := summary.best_run) and single.number != winner.number:
            rows.append(("Best run", f"trial {single.number}: {scores(summary, single)}, with a single seed"))
        rows.append(("Confirmed", f"{objective} {spread(objective, winner.confirmed, task)}"))
        if second := winner.runner_up:
            verdict = "within noise of the winner" if second.within_noise else "clearly behind"
            rows.append(("Runner-up", f"trial {second.number}: {spread(objective, second, task)}, {verdict}"))
        if blend := winner.ensemble:
            ours, theirs = (figure(objective, value, task) for value in (blend.value, blend.seeds_value))
            numbers = ", ".join(map(str, blend.trials))
            rows.append(("Ensemble", f"trials {numbers}: {objective} {ours}, against {theirs} for the winner's seeds"))
        elif winner.epoch and summary.has_model:
            rows.append(("Weights", f"{'the mean over' if winner.averaged else 'at the end of'} epoch {winner.epoch}"))
        if winner.heads:
            rows.append(("Head", winner.head))
        unit = "member" if winner.ensemble else "seed"
        rows += [(f"Test {label}", _tested(name, test, task, unit)) for label, name, test in tested_figures(summary)]
    if summary.edges and summary.state == "finished":
        ends = ", ".join(f"params.{name}.{end}" for name, end in summary.edges.items())
        advice = "To look further, widen that, raise the budget, and run the study again: it keeps its trials"
        rows.append(("Edge", f"the best trial lies near {ends}. {advice}"))
    if summary.test_reads > 1:
        rows.append(("Note", f"the test split has been read {summary.test_reads} times"))
    if summary.has_model:
        registered = summary.mlflow and summary.mlflow.model
        rows.append(
            ("Model", f"paceline predict {summary.name} FILE" + (f"; in MLflow, {registered}" if registered else ""))
        )
    if summary.state == "stopped":
        rows.append(("Next", "run it again to go on"))
    return rows


def progress_line(summary: Summary) -> str:
    if summary.reason:
        return summary.reason
    parts = [f"{summary.phase or summary.state}: {trial_counts(summary)}"]
    if best := summary.best:
        parts.append(f"best {summary.objective[0]} {figure(summary.objective[0], best.value, task_of(summary))}")
    if summary.time_left is not None:
        unit = "reports" if "train" in summary.spec else "epochs"
        parts.append(f"{summary.rate:g} {unit}/s, {duration(summary.time_left)} left")
    return " | ".join(parts)

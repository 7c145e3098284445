"""Studies as text for a terminal."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from paceline.search.results.summary import Scored, Summary, summarise
from paceline.search.storage.record import DataReading, Origin, Spread, TestFigure
from paceline.search.studies import Studies

if TYPE_CHECKING:
    from paceline.search.tools.doctor import Diagnosis
    from paceline.search.tools.dry_run import Forecast
    from paceline.search.tools.reproduce import Comparison

LOG_SECONDS = 5.0  # between progress lines, where they cannot overwrite each other


def figure(name: str, value: Any, task: str | None = None) -> str:
    if value is None:
        return "-"
    if name in ("val_error", "test_error") and task not in ("regression", None):
        return f"{100 * value:.2f}%"
    if name == "parameters":
        return f"{value:,.0f}"
    if isinstance(value, float) and 1e4 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _spread(name: str, figures: Spread, task: str | None, unit: str = "seed") -> str:
    spread = "" if figures.sd is None else f" ± {figure(name, figures.sd, task)}"
    return f"{figure(name, figures.mean, task)}{spread} over {figures.seeds} {unit}{'s' * (figures.seeds > 1)}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _counts(summary: Summary) -> str:
    return ", ".join(f"{count} {state}" for state, count in summary.counts.items() if count) or "none yet"


def _table(rows: Sequence[Sequence[Any]], right: bool = False) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    align = str.rjust if right else str.ljust
    return ["  ".join(align(str(cell), size) for cell, size in zip(row, widths, strict=True)).rstrip() for row in rows]


def _scores(summary: Summary, trial: Scored) -> str:
    names = dict.fromkeys([*summary.objective, *["val_error"] * (summary.task is not None)])
    return ", ".join(f"{name} {figure(name, trial.metrics.get(name), summary.task)}" for name in names)


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {figure('', value)}" for name, value in values.items())


def _data(task: str | None, reading: DataReading | None) -> list[tuple[str, str]]:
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


def _test_figures(summary: Summary) -> list[tuple[str, str, TestFigure]]:
    """Each with its label and its metric's name, the objective's first."""
    if not (summary.winner and summary.winner.test_error):
        return []
    error, own = summary.winner.test_error, summary.winner.test_error.objective
    figures = [(own.name, "", own)] if own else []
    return [*figures, ("RMSE" if summary.task == "regression" else "error", "test_error", error)]


def _tested(name: str, test: TestFigure, task: str | None, unit: str) -> str:
    text = f"{_spread(name, test, task, unit)}; ensemble {figure(name, test.ensemble, task)}"
    if test.interval:
        text += f" (95% interval {' to '.join(figure(name, end, task) for end in test.interval)})"
    return text if test.trivial is None else f"{text}; trivial model {figure(name, test.trivial, task)}"


def describe(summary: Summary) -> str:
    task, best, objective = summary.task, summary.best, summary.objective[0]
    rows = [("Study", f"{summary.name}: {summary.state}" + (f" ({summary.reason})" if summary.reason else ""))]
    rows += [*_data(task, summary.data), ("Trials", _counts(summary))]
    if summary.engine:
        rows.append(("Trained", f"{summary.epochs} epochs in {_duration(summary.elapsed)}, {summary.engine} engine"))
    elif "train" in summary.spec:
        rows.append(("Trained", f"{summary.spec['train']} for {_duration(summary.elapsed)}"))
    rows += [("Note", note) for note in summary.notes]
    rows += [("Skipped", f"{_settings(skipped.params)}: {skipped.reason}") for skipped in summary.skipped]
    if (baseline := summary.baseline) and baseline.state == "complete":
        rows.append(("Baseline", f"trial {baseline.number}: {_scores(summary, baseline)}"))
    if best:
        rows.append(("Winner" if summary.winner else "Best", f"trial {best.number}: {_scores(summary, best)}"))
        rows.append(("Settings", _settings(best.params)))
    if winner := summary.winner:
        rows.append(("Confirmed", f"{objective} {_spread(objective, winner.confirmed, task)}"))
        if second := winner.runner_up:
            verdict = "within noise of the winner" if second.within_noise else "clearly behind"
            rows.append(("Runner-up", f"trial {second.number}: {_spread(objective, second, task)}, {verdict}"))
        if blend := winner.ensemble:
            ours, theirs = (figure(objective, value, task) for value in (blend.value, blend.seeds_value))
            numbers = ", ".join(map(str, blend.trials))
            rows.append(("Ensemble", f"trials {numbers}: {objective} {ours}, against {theirs} for the winner's seeds"))
        elif winner.epoch and summary.has_model:
            rows.append(("Weights", f"{'the mean over' if winner.averaged else 'at the end of'} epoch {winner.epoch}"))
        if winner.heads:
            rows.append(("Head", winner.head))
        unit = "member" if winner.ensemble else "seed"
        rows += [(f"Test {label}", _tested(name, test, task, unit)) for label, name, test in _test_figures(summary)]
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
    lines = _table(rows)
    if summary.pareto:
        lines += ["", "Pareto front", *(f"  trial {t.number}: {_scores(summary, t)}" for t in summary.pareto)]
    if winner and (test := winner.test_error) and test.classes and test.confusion and len(test.classes) <= 20:
        matrix = [[label, *row] for label, row in zip(test.classes, test.confusion, strict=True)]
        lines += [
            "",
            "Confusion matrix of the ensemble (rows are true labels)",
            *_table([["", *test.classes], *matrix], True),
        ]
    return "\n".join(lines)


def comparison(found: Comparison) -> str:
    rows = [("Test error, %", "Paper", "Ours", "Seeds", "Epochs", "SVM's C")]
    rows += [
        (
            row.name,
            "" if row.paper is None else f"{100 * row.paper:.2f}",
            f"{100 * row.mean:.2f}" + ("" if row.sd is None else f" ± {100 * row.sd:.2f}"),
            f"{row.seeds}" + (f" (and {row.diverged} diverged)" if row.diverged else ""),
            f"{row.epochs}" + (f" (shortened from {row.full_epochs})" if row.epochs < row.full_epochs else ""),
            row.head.partition("@")[2],
        )
        for row in found.rows
    ]
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return "\n".join([found.title, "", *_table(list(zip(*filled, strict=True))), "", f"Hardware: {found.hardware}"])


def overview(summaries: list[Summary]) -> str:
    if not summaries:
        return "No studies yet. Try: paceline run digits"
    rows = [("NAME", "STATE", "TRIALS", "BEST", "TEST")]
    for summary in summaries:
        best, objective, task = summary.best, summary.objective[0], summary.task
        score = f"{objective} {figure(objective, best.value, task)}" if best else "-"
        test = (
            ", ".join(f"{label} {figure(name, one.mean, task)}" for label, name, one in _test_figures(summary)) or "-"
        )
        rows.append((summary.name, summary.state, str(sum(summary.counts.values())), score, test))
    return "\n".join(_table(rows))


def forecast(found: Forecast) -> str:
    from paceline.search.driver.estimate import in_words

    if found.seconds is None:
        rows = [("Study", f"{found.name} is valid, and nothing was stored"), ("Time", "only its function can tell")]
        return "\n".join(_table([*rows, *(("Note", note) for note in found.notes)]))
    workers = f"{found.workers} {found.device.upper()} worker{'s' * (found.workers > 1)}"
    rows = [
        ("Study", f"{found.name} is valid, and nothing was stored"),
        *_data(found.task, found.data),
        ("Trains on", f"{workers}, {found.engine} engine"),
    ]
    rows.append(
        ("Time", f"{'about' if found.bounded else 'until its target is met, at most'} {in_words(found.seconds)}")
    )
    rows.append(("  Search", in_words(found.search_seconds)))
    if found.confirmation_seconds:
        rows.append(("  Confirmation", f"{in_words(found.confirmation_seconds)}, with the refit"))
    return "\n".join(_table([*rows, *(("Note", note) for note in found.notes)]))


def diagnosis(found: Diagnosis) -> str:
    lines = []
    for device in found.devices:
        title = " ".join(filter(None, [device.device.upper(), device.node and f"of {device.node}"]))
        lines.append(f"{title}: {device.problem or device.name}")
        rates = [
            (row.model, row.engine, f"K = {row.slots}", f"{row.rate:,.1f} member-steps/s")
            for row in device.engines
            if row.rate
        ]
        lines += [f"  {line}" for line in _table(rates)]
        lines += [f"  {row.model}: {row.problem}" for row in device.engines if row.problem]
        lines.append("")
    return "\n".join([*lines, *found.problems, "A study can run here." if found.ok else "No study can run here."])


def _progress_line(summary: Summary) -> str:
    if summary.reason:
        return summary.reason
    parts = [f"{summary.phase or summary.state}: {_counts(summary)}"]
    if best := summary.best:
        parts.append(f"best {summary.objective[0]} {figure(summary.objective[0], best.value, summary.task)}")
    if summary.time_left is not None:
        unit = "reports" if "train" in summary.spec else "epochs"
        parts.append(f"{summary.rate:g} {unit}/s, {_duration(summary.time_left)} left")
    return " | ".join(parts)


@contextmanager
def live(name: str) -> Iterator[None]:
    """Follows the study on standard error: a bar on a terminal, else a line now and then."""
    console, done, since = Console(stderr=True), threading.Event(), time.time()

    def follow() -> None:
        columns = BarColumn(12), TextColumn("{task.percentage:3.0f}%"), TextColumn("{task.description}", markup=False)
        bar, studies, shown = Progress(*columns, console=console, transient=True, auto_refresh=False), None, ""
        task = bar.add_task("", total=1)
        while not done.wait(1 if console.is_terminal or not shown else LOG_SECONDS):
            try:
                studies = studies or Studies()
                study = studies.get(name)
                if (status := study.status()).beat < since or not status.driven:
                    continue
                summary = summarise(study)
            except Exception:  # not stored yet, or a fault that the driver meets and reports
                continue
            if not shown:
                rows = [
                    *_data(summary.task, summary.data),
                    *(("Note", note) for note in (study.record().origin or Origin()).notes),
                ]
                print(*_table(rows), sep="\n", end="\n" * bool(rows), file=sys.stderr, flush=True)
            line = _progress_line(summary)
            if console.is_terminal:
                bar.start()
                bar.update(task, completed=summary.progress, description=line, refresh=True)
            elif line != shown:
                print(f"{summary.progress:4.0%} {line}", file=sys.stderr, flush=True)
            shown = line
        if console.is_terminal:
            bar.stop()

    thread = threading.Thread(target=follow, daemon=True, name="progress")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(2)

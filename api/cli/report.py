"""Studies as text for a terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from paceline.search.results.following import following
from paceline.search.results.summary import Summary
from paceline.search.results.wording import data_rows, findings, progress_line, scores, task_of, tested_figures
from paceline.search.results.wording import figure as figure
from paceline.search.storage.record import Origin
from paceline.search.studies import Study

if TYPE_CHECKING:
    from paceline.search.tools.doctor import Diagnosis
    from paceline.search.tools.dry_run import Forecast
    from paceline.search.tools.reproduce import Comparison

LOG_SECONDS = 5.0  # between progress lines, where they cannot overwrite each other


def table(rows: Sequence[Sequence[Any]], right: bool = False) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    align = str.rjust if right else str.ljust
    return ["  ".join(align(str(cell), size) for cell, size in zip(row, widths, strict=True)).rstrip() for row in rows]


def describe(summary: Summary) -> str:
    lines, winner = table(findings(summary)), summary.winner
    if summary.pareto:
        lines += ["", "Pareto front", *(f"  trial {t.number}: {scores(summary, t)}" for t in summary.pareto)]
    if winner and (test := winner.test_error) and test.classes and test.confusion and len(test.classes) <= 20:
        matrix = [[label, *row] for label, row in zip(test.classes, test.confusion, strict=True)]
        lines += [
            "",
            "Confusion matrix of the ensemble (rows are true labels)",
            *table([["", *test.classes], *matrix], True),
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
    return "\n".join([found.title, "", *table(list(zip(*filled, strict=True))), "", f"Hardware: {found.hardware}"])


def overview(summaries: list[Summary]) -> str:
    if not summaries:
        return "No studies yet. Try: paceline run digits"
    rows = [("NAME", "STATE", "TRIALS", "BEST", "TEST")]
    for summary in summaries:
        best, objective, task = summary.best, summary.objective[0], task_of(summary)
        score = f"{objective} {figure(objective, best.value, task)}" if best else "-"
        test = (
            ", ".join(f"{label} {figure(name, one.mean, task)}" for label, name, one in tested_figures(summary)) or "-"
        )
        rows.append((summary.name, summary.state, str(sum(summary.counts.values())), score, test))
    return "\n".join(table(rows))


def forecast(found: Forecast) -> str:
    from paceline.search.driver.estimate import in_words

    if found.seconds is None:
        rows = [("Study", f"{found.name} is valid, and nothing was stored"), ("Time", "only its function can tell")]
        return "\n".join(table([*rows, *(("Note", note) for note in found.notes)]))
    workers = f"{found.workers} {found.device.upper()} worker{'s' * (found.workers > 1)}"
    rows = [
        ("Study", f"{found.name} is valid, and nothing was stored"),
        *data_rows(found.task, found.data),
        ("Trains on", f"{workers}, {found.engine} engine"),
    ]
    rows.append(
        ("Time", f"{'about' if found.bounded else 'until its target is met, at most'} {in_words(found.seconds)}")
    )
    rows.append(("  Search", in_words(found.search_seconds)))
    if found.confirmation_seconds:
        rows.append(("  Confirmation", f"{in_words(found.confirmation_seconds)}, with the refit"))
    return "\n".join(table([*rows, *(("Note", note) for note in found.notes)]))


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
        lines += [f"  {line}" for line in table(rates)]
        lines += [f"  {row.model}: {row.problem}" for row in device.engines if row.problem]
        lines.append("")
    return "\n".join([*lines, *found.problems, "A study can run here." if found.ok else "No study can run here."])


@contextmanager
def live(name: str) -> Iterator[None]:
    """Follows the study on standard error: a bar on a terminal, else a line now and then."""
    console, shown = Console(stderr=True), ""
    columns = BarColumn(12), TextColumn("{task.percentage:3.0f}%"), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task("", total=1)

    def show(study: Study, summary: Summary) -> None:
        nonlocal shown
        if not shown:
            notes = [("Note", note) for note in (study.record().origin or Origin()).notes]
            rows = [*data_rows(summary.task, summary.data), *notes]
            print(*table(rows), sep="\n", end="\n" * bool(rows), file=sys.stderr, flush=True)
        line = progress_line(summary)
        if console.is_terminal:
            bar.start()
            bar.update(task, completed=summary.progress, description=line, refresh=True)
        elif line != shown:
            print(f"{summary.progress:4.0%} {line}", file=sys.stderr, flush=True)
        shown = line

    try:
        with following(name, show, 1 if console.is_terminal else LOG_SECONDS):
            yield
    finally:
        if console.is_terminal:
            bar.stop()

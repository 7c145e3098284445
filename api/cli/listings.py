"""Trials, and studies side by side, as text for a terminal."""

from paceline.api.cli import report
from paceline.search.results import wording
from paceline.search.results.summary import Summary
from paceline.search.storage.trials import Trial


def trials(summary: Summary, trials: list[Trial]) -> str:
    if not trials:
        return f"Study {summary.name} has no trials yet"
    metrics, params = summary.objective, [*dict.fromkeys(name for trial in trials for name in trial.params)]
    best = summary.best and summary.best.number
    rows = [["TRIAL", "STATE", "EPOCHS", *metrics, *params, ""]]
    for trial in trials:
        values = [trial.value, *map(trial.metrics.get, metrics[1:])]
        remark = ("winner" if summary.winner else "best") if trial.number == best else trial.reason or ""
        rows.append(
            [
                *map(str, (trial.number, trial.state, trial.epochs)),
                *(report.figure(name, value, summary.task) for name, value in zip(metrics, values, strict=True)),
                *(report.figure("", trial.params.get(name)) for name in params),
                f"{remark.partition('\n')[0]:.100}",
            ]
        )
    return "\n".join(report.table(rows))


def compare(summaries: list[Summary], data: list[str]) -> str:
    """`data` holds the fingerprint of each one's data."""
    columns = [*map(_column, summaries)]
    labels = sorted(dict.fromkeys(label for column in columns for label in column), key=lambda label: label[0])
    rows = [["", *(summary.name for summary in summaries)]]
    rows += [[label[1], *(column.get(label, "-") for column in columns)] for label in labels]
    notes = ["", "These studies have different data or splits, so their scores cannot be compared."]
    return "\n".join([*report.table(rows), *notes * (len({*data} - {""}) > 1)])


def _column(summary: Summary) -> dict[tuple[int, str], str]:
    """By each row's section and label."""
    objective, task = summary.objective[0], summary.task
    column = {
        (0, "State"): summary.state,
        (0, "Model"): str(summary.spec.get("train") or summary.spec.get("model")),
        (0, "Trials"): str(sum(summary.counts.values())),
        (0, "Time"): wording.duration(summary.elapsed),
    }
    if best := summary.best:
        column[1, f"Trial's {objective}"] = f"{report.figure(objective, best.value, task)} (trial {best.number})"
        column |= {(4, name): report.figure("", value) for name, value in best.params.items()}
    if winner := summary.winner:
        column[2, f"Confirmed {objective}"] = wording.spread(objective, winner.confirmed, task)
    for label, name, test in wording.tested_figures(summary):
        column[3, f"Test {label}"] = report.figure(name, test.ensemble, task)
    return column

"""A study's trials as a table: sorted, as JSON rows and as CSV."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from paceline.api.cells import csv_lines
from paceline.api.http.schemas import TrialRow
from paceline.models.errors import nearest
from paceline.search.spec.study_spec import SpecError
from paceline.search.storage.trials import Trial

_FIELDS = tuple(TrialRow.model_fields)
_PLAIN = tuple(name for name in _FIELDS if name not in ("params", "metrics"))
_CSV_CHUNK = 500  # rows


def row(trial: Trial) -> dict[str, Any]:
    return {name: getattr(trial, name) for name in _FIELDS}


def columns(trials: list[Trial]) -> list[str]:
    """A parameter is `params.NAME` and a metric `metrics.NAME`."""
    params = dict.fromkeys(name for trial in trials for name in trial.params)
    metrics = dict.fromkeys(name for trial in trials for name in trial.metrics)
    return [*_PLAIN, *(f"params.{name}" for name in params), *(f"metrics.{name}" for name in metrics)]


def _reader(column: str) -> Callable[[Trial], Any]:
    group, _, name = column.partition(".")
    if group in ("params", "metrics") and name:
        return lambda trial: getattr(trial, group).get(name)
    if column not in _PLAIN:
        raise SpecError(("sort", f"unknown column; {nearest(column, [*_PLAIN, 'params.NAME', 'metrics.NAME'])}"))
    return lambda trial: getattr(trial, column)


def ordered(trials: list[Trial], sort: str) -> list[Trial]:
    """By the column `sort`, descending after a minus sign. Trials without a value come last either way."""
    cells = list(map(_reader(sort.removeprefix("-")), trials))
    known = [index for index, cell in enumerate(cells) if cell is not None]
    # A list of choices may mix words and numbers.
    words = [index for index in known if isinstance(cells[index], str)]
    numbers = [index for index in known if not isinstance(cells[index], str)] if words else known
    order = [
        index for kind in (numbers, words) for index in sorted(kind, key=cells.__getitem__, reverse="-" in sort[:1])
    ]
    return [trials[index] for index in order] + [t for t, cell in zip(trials, cells, strict=True) if cell is None]


def as_csv(trials: list[Trial], header: list[str]) -> Iterator[bytes]:
    readers = [(_reader(column), column in ("started", "ended")) for column in header]
    yield csv_lines([header])
    for start in range(0, len(trials), _CSV_CHUNK):
        chunk = trials[start : start + _CSV_CHUNK]
        yield csv_lines([[_date(read(t)) if is_time else read(t) for read, is_time in readers] for t in chunk])


def _date(unix: float | None) -> str | None:
    return None if unix is None else datetime.fromtimestamp(unix, UTC).isoformat(timespec="milliseconds")

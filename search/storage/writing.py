"""Writes changed trials to Optuna's storage: to a journal line by line, and to a database in one transaction.

Optuna's own calls cost a database several statements and a commit for each value, which a few GPUs outrun.
The storage's private names are used in this module alone.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from optuna.distributions import distribution_to_json
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal._storage import JournalOperation
from optuna.trial import FrozenTrial

from paceline.search.errors import StudyFailed

Entries = dict[tuple[str, Any], Any]  # by a trial's field and the key within it
INTRUDER = "another program added or ended trials while the study ran. Run it again to go on"


@dataclass
class Change:
    trial: FrozenTrial  # as it is to be stored
    trial_id: int | None  # the storage's, once it holds the trial
    entries: Entries  # that the storage lacks
    moved: bool  # whether the stored state is another
    redrawn: bool = False  # whether its intermediate values replace the stored ones


def study_ids(storage: BaseStorage) -> dict[str, int]:
    """By name, in one query."""
    return {study.study_name: study._study_id for study in storage.get_all_studies()}


def entries(trial: FrozenTrial) -> Entries:
    parts = ("params", "intermediate_values", "system_attrs", "user_attrs")
    return {(part, key): value for part in parts for key, value in getattr(trial, part).items()}


def write(storage: BaseStorage, study_id: int, changes: list[Change]) -> Iterator[tuple[Change, int]]:
    """Yields each change, with its trial's id, once it is stored. They come in order of their trials' numbers."""
    database = getattr(storage, "_backend", None)
    if not isinstance(database, RDBStorage):
        yield from ((change, _write_one(storage, study_id, change)) for change in changes)
    elif changes:
        with database.engine.begin() as connection:
            ids = _write_rows(connection, study_id, changes)
        yield from zip(changes, ids, strict=True)


def _write_one(storage: BaseStorage, study_id: int, change: Change) -> int:
    trial, trial_id = change.trial, change.trial_id
    if trial_id is None:
        trial_id = storage.create_new_trial(study_id, trial)
        if storage.get_trial_number_from_id(trial_id) != trial.number:
            raise StudyFailed(INTRUDER)
        return trial_id
    for (part, key), value in change.entries.items():
        if part == "params":
            distribution = trial.distributions[key]
            storage.set_trial_param(trial_id, key, distribution.to_internal_repr(value), distribution)
        elif part != "intermediate_values":
            getattr(storage, f"set_trial_{part[:-1]}")(trial_id, key, value)
    points = {step: value for (part, step), value in change.entries.items() if part == "intermediate_values"}
    if points and isinstance(storage, JournalStorage):  # in one append, since each takes the lock
        line = {"op_code": JournalOperation.SET_TRIAL_INTERMEDIATE_VALUE, "worker_id": "", "trial_id": trial_id}
        storage._backend.append_logs([line | {"step": step, "intermediate_value": points[step]} for step in points])
    else:
        for step, value in points.items():
            storage.set_trial_intermediate_value(trial_id, step, value)
    if change.moved:  # last, because a finished trial takes no more writes
        storage.set_trial_state_values(trial_id, trial.state, trial.values)
    return trial_id


def _write_rows(connection: Any, study_id: int, changes: list[Change]) -> list[int]:
    """The rows that Optuna would write, with one statement for each table."""
    from optuna.storages._rdb import models  # here, so that a study on a journal never imports SQLAlchemy
    from sqlalchemy import bindparam, select

    tables = models.BaseModel.metadata.tables
    trials, attrs = tables["trials"], tables["trial_user_attributes"]
    stored = [change for change in changes if change.trial_id is not None]
    new_ids = iter(_create(connection, tables, study_id, [c.trial for c in changes if c.trial_id is None]))
    ids = [next(new_ids) if change.trial_id is None else change.trial_id for change in changes]
    if stored:
        query = select(trials.c.state).where(trials.c.trial_id.in_([change.trial_id for change in stored]))
        if any(state.is_finished() for state in connection.scalars(query.with_for_update())):
            raise StudyFailed(INTRUDER)
    if ended := [change.trial_id for change in stored if change.trial.state.is_finished()]:
        # A study copied from a journal may hold the outcome of a trial whose end was cut short.
        connection.execute(attrs.delete().where(attrs.c.trial_id.in_(ended), attrs.c.key == "outcome"))
    if redrawn := [change.trial_id for change in stored if change.redrawn]:
        points = tables["trial_intermediate_values"]
        connection.execute(points.delete().where(points.c.trial_id.in_(redrawn)))
    rows = defaultdict(list)
    for change, trial_id in zip(changes, ids, strict=True):
        for table, row in _rows(change):
            rows[table].append(row | {"trial_id": trial_id})
    for table, batch in rows.items():
        connection.execute(tables[table].insert(), batch)
    if moved := [_state(change.trial) | {"id": change.trial_id} for change in stored if change.moved]:
        connection.execute(trials.update().where(trials.c.trial_id == bindparam("id")), moved)
    return ids


def _create(connection: Any, tables: Any, study_id: int, new: list[FrozenTrial]) -> list[int]:
    if not new:
        return []
    studies, trials = tables["studies"], tables["trials"]
    connection.execute(studies.select().where(studies.c.study_id == study_id).with_for_update())  # as Optuna does
    connection.execute(trials.insert(), [_state(t) | {"study_id": study_id, "number": t.number} for t in new])
    query = trials.select().where(trials.c.study_id == study_id).order_by(trials.c.trial_id.desc())
    latest = connection.execute(query.limit(len(new) + 1)).all()[::-1]
    if [row.number for row in latest] != list(range(max(new[0].number - 1, 0), new[-1].number + 1)):
        raise StudyFailed(INTRUDER)
    return [row.trial_id for row in latest[-len(new) :]]


def _state(trial: FrozenTrial) -> dict[str, Any]:
    def utc(moment: datetime | None) -> datetime | None:
        return moment and moment.astimezone(UTC).replace(tzinfo=None)

    start, end = utc(trial.datetime_start), utc(trial.datetime_complete)
    return {"state": trial.state, "datetime_start": start, "datetime_complete": end}


def _rows(change: Change) -> Iterator[tuple[str, dict[str, Any]]]:
    from optuna.storages._rdb import models

    trial = change.trial
    for (part, key), value in change.entries.items():
        if part == "params":
            domain = trial.distributions[key]
            row = {"param_value": domain.to_internal_repr(value), "distribution_json": distribution_to_json(domain)}
            yield "trial_params", row | {"param_name": key}
        elif part == "intermediate_values":
            value, kind = models.TrialIntermediateValueModel.intermediate_value_to_stored_repr(value)
            yield "trial_intermediate_values", {"step": key, part[:-1]: value, "intermediate_value_type": kind}
        else:
            yield f"trial_{part.removesuffix('_attrs')}_attributes", {"key": key, "value_json": json.dumps(value)}
    for objective, value in enumerate(trial.values or ()):
        stored, value_type = models.TrialValueModel.value_to_stored_repr(value)
        yield "trial_values", {"objective": objective, "value": stored, "value_type": value_type}

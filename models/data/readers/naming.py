"""Finds a table's columns by their names."""

import re
from collections.abc import Collection

from paceline.models.data.part import tidy
from paceline.models.data.readers.cells import Table
from paceline.models.errors import InputError, nearest

LABELS = ("label", "labels", "target", "class", "y")
# Row numbers are no feature: in a file sorted by class they give the label away.
ROW_NUMBERS = re.compile(r"id|unnamed: 0(\.\d+)?|__index_level_\d+__", re.I)


def candidates(table: Table, keep: Collection[str] = ()) -> list[int]:
    """The columns that may be a feature or the label."""
    if not table.names:
        return list(range(table.width))
    return [
        column
        for column, name in enumerate(table.names)
        if name in keep or (name and not ROW_NUMBERS.fullmatch(name) and (column, name.lower()) != (0, "index"))
    ]


def label(table: Table, name: str) -> int:
    if tidy(name).lower() in (found.lower() for found in table.names):
        return by_name(table, [tidy(name)])[0]
    if name in ("first", "last") and (usable := candidates(table)):
        return usable[0 if name == "first" else -1]
    if not table.names:
        raise InputError(f"{table.where} has no header; add one, or set data.label to first or last")
    raise InputError(f"{table.where} has no column {name!r} for data.label; it has {some(table.names)}")


def likely_label(table: Table, task: str | None = None, legacy: bool = True) -> int:
    if not table.names:
        return label(table, "")
    lowered = [found.lower() for found in table.names]
    usual = [column for column, found in enumerate(lowered) if found in LABELS]
    others = [column for column in usual if lowered[column] != "y"]
    # Beside an x and a label, y is a coordinate. But a class is no likely target of a regression.
    if others and (legacy or ("x" in lowered and (task != "regression" or "class" not in lowered))):
        usual = others
    if len(usual) == 1:
        return usual[0]
    choices = [table.names[column] for column in usual] or table.names
    raise InputError(f"{table.where}: cannot tell which column is the label; set data.label to one of {some(choices)}")


def by_name(table: Table, wanted: Collection[str]) -> list[int]:
    """Case matters only where it tells two columns apart."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    spelled = set(wanted)
    for column, name in enumerate(table.names):
        exact.setdefault(name, []).append(column)
        if name not in spelled:
            loose.setdefault(name.lower(), []).append(column)
    found = {name: exact.get(name) or loose.get(name.lower(), []) for name in wanted}
    if absent := [name for name, columns in found.items() if not columns]:
        raise InputError(f"{table.where} lacks the training data's columns {some(absent)}")
    if twice := [name for name, columns in found.items() if len(columns) > 1]:
        raise InputError(f"{table.where} has more than one column named {some(twice)}")
    return [columns[0] for columns in found.values()]


def some(names: Collection[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]])


def named(table: Table, names: list[str], key: str) -> list[int]:
    known = {name.lower() for name in table.names}
    for name in names:
        if tidy(name).lower() not in known:
            cause = nearest(name, table.names[:100]) if table.names else "it has no header"
            raise InputError(f"data.{key}: {table.where} has no column {name!r}; {cause}")
    return by_name(table, [*map(tidy, names)])

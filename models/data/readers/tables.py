"""Tables in any format: which columns are labels and features, to train on or to predict on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from paceline.models.data import encoding, labels, limits
from paceline.models.data.dataset import Column, Schema
from paceline.models.data.part import COUNTER, Part, tidy
from paceline.models.data.readers import arff, naming
from paceline.models.data.readers.cells import Batch, Table
from paceline.models.data.readers.files import File, reading
from paceline.models.data.readers.grid import Hints
from paceline.models.data.readers.naming import LABELS
from paceline.models.data.readers.scan import Scan
from paceline.models.data.readers.unlabelled import Sieve
from paceline.models.data.source import Files
from paceline.models.errors import InputError

if TYPE_CHECKING:
    import pandas


def open_labelled(file: File, source: Files) -> Table:
    names = (*LABELS, *source.labels, *source.ignore, *filter(None, [source.group, source.time]))
    hints = Hints(frozenset(tidy(name).lower() for name in names), sheet=source.sheet)
    return _only(_open(file, hints), "set data.sheet to one of them")


def open_inputs(file: File, schema: Schema) -> Table:
    values = frozenset(value for column in schema.encoding for value in column.categories)
    hints = Hints(frozenset(map(str.lower, (*LABELS, *schema.columns))), schema.columns, values, every_row=True)
    return _only(_open(file, hints), "keep one of them in the file")


def _open(file: File, hints: Hints) -> list[Table]:
    """A workbook may have several. Each format's library is imported only for a file that needs it."""
    with file.open() as stream:
        if (head := stream.read(2**16)).startswith(b"PAR1"):
            from paceline.models.data.readers import parquet

            return [parquet.table(head + stream.read(), file)]
        if head.startswith(b"PK\x03\x04"):
            from paceline.models.data.readers import workbook

            return workbook.tables(head + stream.read(), file, hints)
    if arff.START.match(head):
        return [arff.table(file)]
    from paceline.models.data.readers import delimited

    return [delimited.table(file, hints)]


def _only(tables: list[Table], advice: str) -> Table:
    if len(tables) > 1:
        raise InputError(f"{tables[0].where} and {tables[1].where} could both be meant; {advice}")
    return tables[0]


def from_frame(frame: pandas.DataFrame, where: str) -> Table:
    def batches(columns: list[int]) -> Iterator[Batch]:
        with reading(where, pa.ArrowException):
            picked = (frame.iloc[:, column] for column in columns)
            arrays = [pa.array(cells.astype("str") if cells.dtype == object else cells) for cells in picked]
        yield np.arange(len(frame)), [a.combine_chunks() if isinstance(a, pa.ChunkedArray) else a for a in arrays]

    names = tuple(tidy(str(name)) for name in frame.columns)
    return Table(where, names, len(names), batches, counting=" (counting from 0)")


@dataclass(frozen=True)
class _Roles:
    """A table's columns, by their numbers."""

    labels: list[int]
    features: dict[int, Column | None]  # with its kind, if that is known before it is read
    group: list[int]  # one or none
    time: list[int]
    margins: list[int]  # without a name, and so to be empty
    left_out: dict[int, str]


def labelled(tables: dict[str, Table], source: Files, legacy: bool) -> tuple[dict[str, Part], Files]:
    """Also returns the source with the task that its label shows. Rows that are images hold only plain numbers."""
    parts: dict[str, Part] = {}
    mixed = False
    for split in sorted(tables, key=lambda split: split != "train"):
        table = tables[split]
        roles = _roles(table, source, legacy, parts["train"].schema if parts else None)
        others = [*roles.labels, *roles.group, *roles.time, *roles.margins]
        sieve = None if legacy or source.task == "multilabel" else Sieve(table, roles.labels)
        scan = Scan(sieve.table if sieve else table, roles.features, others, blanks=not (legacy or source.shape))
        if not parts and not legacy:
            source = _with_task(source, scan, roles.labels, splits=len(tables))
        parts[split] = part = _part(scan, roles, source, legacy)
        if sieve:
            parts[split] = part = sieve.finish(part)
        mixed |= bool(scan.unusable) or set(scan.kinds.values()) != {Column()} or bool(np.isnan(part.x.min()))
    if mixed:
        return {split: replace(part, x=part.x.astype(np.float32, copy=False)) for split, part in parts.items()}, source
    return {split: replace(part, schema=replace(part.schema, encoding=())) for split, part in parts.items()}, source


def _roles(table: Table, source: Files, legacy: bool, trained: Schema | None) -> _Roles:
    """`trained` is of the training split, unless this is that split."""
    targets = [naming.label(table, name) for name in source.labels] or [naming.likely_label(table, source.task, legacy)]
    group, time = (naming.named(table, [*filter(None, [getattr(source, key)])], key) for key in ("group", "time"))
    ignored = [] if trained else naming.named(table, source.ignore, "ignore")  # another split need not have them
    if set(targets) & {*ignored, *group, *time}:
        raise InputError("data.label: the label cannot also be in data.ignore, data.group or data.time")
    usable = naming.candidates(table, [*source.keep, *source.categorical])
    used = {*usable, *targets}
    left_out = {
        column: COUNTER for column, name in enumerate(table.names) if column not in used and (name or not column)
    }
    left_out |= dict.fromkeys(ignored, "it is in data.ignore") | dict.fromkeys(group, "it is data.group")
    left_out |= {column: "it is data.time" for column in time if table.names[column] not in source.keep}
    features = [column for column in usable if column not in targets and column not in left_out]
    # Unnamed columns before the first name are an index. Later ones are a spreadsheet's empty margin, or a fault.
    first = next((column for column, name in enumerate(table.names) if name), 0)
    margins = [column for column, name in enumerate(table.names) if not name and column > first]
    if trained:
        return _Roles(targets, _as_trained(table, features, trained), group, time, margins, left_out)
    forced = {*naming.named(table, source.categorical, "categorical"), *table.categorical}
    kinds = {column: Column("category") if column in forced else None for column in features}
    return _Roles(targets, kinds, group, time, margins, left_out)


def _as_trained(table: Table, features: list[int], trained: Schema) -> dict[int, Column | None]:
    if trained.columns and table.names:
        features = naming.by_name(table, trained.columns)
    elif len(features) != (width := len(trained.encoding) + len(trained.skipped)):
        raise InputError(f"{table.where} has {len(features):,} columns of features, but training has {width:,}")
    else:
        features = [column for place, column in enumerate(features) if place not in trained.skipped]
    return dict(zip(features, trained.encoding, strict=True))


def _with_task(source: Files, scan: Scan, columns: list[int], splits: int) -> Files:
    if source.task_is_open:
        values = [own for column in columns if (own := scan.if_numbers(column)) is not None]
        if len(values) == len(columns) and not labels.are_codes(scan.texts(columns[0], 1000)):
            source = labels.with_task(source, np.stack(values, 1), splits)
    return source


def _part(scan: Scan, roles: _Roles, source: Files, legacy: bool) -> Part:
    table, regression = scan.table, source.task == "regression"
    if not scan.kinds:
        raise InputError(f"{table.where} has no columns to learn from besides the label")
    if len(roles.labels) > 1 and source.task == "classification":
        raise InputError("data.label: several columns need data.task: multilabel, or regression")
    columns = tuple(table.names[column] for column in scan.kinds) if table.names else ()
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(f"{table.where} has more than one column named {naming.some(twice)}")
    for column in roles.margins:
        if filled := [row for row, text in enumerate(scan.texts(column)) if text.strip()]:
            raise InputError(f"{scan.locate(column)(filled[0])} has a value, but the header gives it no name")
    if regression or len(roles.labels) > 1:
        y = np.stack([scan.numbers(column, blanks=regression and not legacy) for column in roles.labels], 1)
    else:
        y = scan.texts(roles.labels[0])
    names = tuple(table.names[column] for column in roles.labels) if table.names else tuple(source.labels)
    skipped = () if table.names else tuple(place for place, own in enumerate(roles.features) if own in scan.unusable)
    schema = Schema((), columns=columns, label=names[0], encoding=tuple(scan.kinds.values()), skipped=skipped)
    left_out = {
        (table.names[column] or "(no name)") if table.names else table.name(column): why
        for column, why in (roles.left_out | scan.unusable).items()
    }
    groups = _groups(scan, *roles.group) if roles.group else None
    times = scan.times(*roles.time) if roles.time else None
    scan.finish()
    return Part(table.where, scan.x, y, scan.locate(), schema, names, left_out, table.notes, groups, times)


def _groups(scan: Scan, column: int) -> np.ndarray:
    groups = np.array([text.strip().lower() for text in scan.texts(column)], object)
    if (blank := groups == "").any():
        raise InputError(f"{scan.locate(column)(int(blank.argmax()))}: the group is missing")
    return groups


def inputs(table: Table, schema: Schema) -> np.ndarray:
    features, width = naming.candidates(table), len(schema.encoding) or prod(schema.input_shape)
    numbered = table.names == tuple(map(str, range(table.width)))
    if schema.columns and table.names and (not numbered or set(schema.columns) <= set(table.names)):
        features = naming.by_name(table, schema.columns)
    else:
        names, fewest = [name.lower() for name in table.names], width
        if len(features) >= width + len(schema.skipped):  # it has the training file's row numbers too
            width += len(schema.skipped)
        if len(features) == width + 1 and schema.label in ("first", "last"):
            features.remove(naming.label(table, schema.label))
        elif len(features) == width + 1 and set(names) & set(LABELS):
            features.remove(naming.likely_label(table))
        elif set(names) & set(LABELS[:-1]):
            features = [column for column in features if names[column] not in LABELS[:-1]]
        if len(features) not in (fewest, width):
            raise InputError(
                f"{table.where} has {len(features):,} columns of features, but the model takes {width:,}"
                + ("; if one holds labels, name it label in a header" if len(features) == width + 1 else "")
            )
    if schema.encoding and len(features) > len(schema.encoding):
        features = [column for place, column in enumerate(features) if place not in schema.skipped]
    kinds = dict(zip(features, schema.encoding or repeat(Column()), strict=False))
    scan = Scan(table, {**kinds}, [], blanks=len(schema.input_shape) == 1)
    scan.finish()
    return encoding.encode(scan.x, schema.encoding, schema.encoding, table.where) if schema.encoding else scan.x


def check(file: File) -> None:
    table, count = _open(file, Hints(frozenset(LABELS)))[0], 0
    if table.width < 2:
        raise InputError(f"{file.where} is not a table with a label and at least one feature")
    for rows, _ in table.batches(naming.candidates(table)):
        count += len(rows)
        limits.check_size(file.where, count, table.width - 1)
    if count < 2:
        raise InputError(f"{file.where} holds too few rows to be a table")

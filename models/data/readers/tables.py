"""CSV, Parquet, ARFF and data frames: which column is the label, and which are features."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.models.data import encoding, limits
from paceline.models.data.dataset import Column, Schema
from paceline.models.data.part import COUNTER, Part, compact, tidy
from paceline.models.data.readers import arff, delimited
from paceline.models.data.readers.cells import Batch, NotNumbers, Numbers, Table, texts
from paceline.models.data.readers.files import File, reading
from paceline.models.data.source import Files
from paceline.models.errors import InputError, nearest

if TYPE_CHECKING:
    import pandas

LABELS = ("label", "labels", "target", "class", "y")
# Row numbers are no feature: in a file sorted by class they give the label away.
ROW_NUMBERS = re.compile(r"id|unnamed: 0(\.\d+)?|__index_level_\d+__", re.I)
MAX_CELL = 256  # characters in a Parquet cell, which could otherwise repeat a huge one a million times for free


def open_table(
    file: File, labels: Collection[str] = (), columns: tuple[str, ...] = (), every_row: bool = False
) -> Table:
    with file.open() as stream:
        if (head := stream.read(2**16)).startswith(b"PAR1"):
            return _parquet(head + stream.read(), file)
    if arff.START.match(head):
        return arff.table(file)
    return delimited.table(file, {name.lower() for name in (*LABELS, *columns, *map(tidy, labels))}, columns, every_row)


def from_frame(frame: pandas.DataFrame, where: str) -> Table:
    def batches(columns: list[int]) -> Iterator[Batch]:
        with reading(where, pa.ArrowException):
            picked = (frame.iloc[:, column] for column in columns)
            arrays = [pa.array(cells.astype("str") if cells.dtype == object else cells) for cells in picked]
        yield np.arange(len(frame)), [a.combine_chunks() if isinstance(a, pa.ChunkedArray) else a for a in arrays]

    names = tuple(tidy(str(name)) for name in frame.columns)
    return Table(where, names, len(names), batches, counting=" (counting from 0)")


def open_labelled(file: File, source: Files) -> Table:
    named = [source.label] if isinstance(source.label, str) else source.label or []
    return open_table(file, [*named, *source.ignore, *filter(None, [source.group])])


def labelled(files: dict[str, Table], source: Files, legacy: bool) -> dict[str, Part]:
    """A table of plain numbers is read in one pass. Any other is first surveyed, unless its rows are images."""
    try:
        return _labelled(files, source, legacy, mixed=bool(source.categorical))
    except NotNumbers:
        if legacy or source.shape or source.categorical:
            raise
    return _labelled(files, source, legacy, mixed=True)


def _labelled(files: dict[str, Table], source: Files, legacy: bool, mixed: bool) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    kinds: tuple[Column, ...] = ()
    named = [source.label] if isinstance(source.label, str) else source.label or []
    for split in sorted(files, key=lambda split: split != "train"):
        table = files[split]
        labels = [_label(table, name) for name in named] or [_likely_label(table, source.task, legacy)]
        candidates = _candidates(table, [*source.keep, *source.categorical])
        training = split == "train"  # another split need not have the columns that are ignored
        ignored = _named(table, source.ignore if training else [], "ignore")
        group = _named(table, [source.group] if source.group else [], "group")
        if set(labels) & {*ignored, *group}:
            raise InputError("data.label: the label cannot also be in data.ignore or data.group")
        features = [column for column in candidates if column not in (*labels, *ignored, *group)]
        unusable: dict[int, str] = {}
        if training and (mixed or table.categorical & {*features}):
            from paceline.models.data.readers.kinds import survey

            found = survey(table, features, {*_named(table, source.categorical, "categorical"), *table.categorical})
            unusable = {column: kind for column, kind in found.items() if isinstance(kind, str)}
            kinds = tuple(kind for kind in found.values() if isinstance(kind, Column))
            features = [column for column in features if column not in unusable]
            if unusable and not table.names:
                column, why = unusable.popitem()
                raise InputError(f"{table.where}, column {column + 1}: {why}. Remove it, or add a header")
        if not features:
            raise InputError(f"{table.where} has no columns to learn from besides the label")
        if kinds and len(features) != len(kinds) and not table.names:
            raise InputError(
                f"{table.where} has {len(features):,} columns of features, but training has {len(kinds):,}"
            )
        if parts and parts["train"].schema.columns and table.names:
            features = _by_name(table, parts["train"].schema.columns)
        if len(labels) > 1 and source.task == "classification":
            raise InputError("data.label: several columns need data.task: multilabel, or regression")
        columns = tuple(table.names[column] for column in features) if table.names else ()
        names = tuple(table.names[label] for label in labels) if table.names else tuple(named)
        schema = Schema((), columns=columns, label=names[0], encoding=kinds)
        part = _read(table, features, labels, source.task == "regression", schema)
        used = {*candidates, *labels}
        reasons = {
            column: COUNTER for column, name in enumerate(table.names) if column not in used and (name or column == 0)
        }
        reasons |= unusable | dict.fromkeys(ignored, "it is in data.ignore") | dict.fromkeys(group, "it is data.group")
        left_out = {table.names[column] or "(no name)": why for column, why in reasons.items()}
        parts[split] = replace(part, labels=names, left_out=left_out, groups=_groups(table, *group) if group else None)
        if source.task != "multilabel":
            parts[split] = _without_unlabelled(parts[split])
    return parts


def _without_unlabelled(part: Part) -> Part:
    """A word such as NA may be a class, so among classes only an empty cell counts."""
    blank = np.isnan(part.y).any(1) if part.y.ndim > 1 else np.array([not text.strip() for text in part.y])
    if blank.all():
        raise InputError(f"{part.where}: no row has a label")
    if not blank.any():
        return part
    kept = np.flatnonzero(~blank)
    first = part.locate(int(blank.argmax()))
    note = f"{blank.sum():,} of {len(blank):,} rows have no label and are left out, such as {first}"
    groups = None if part.groups is None else part.groups[kept]
    return replace(
        part, x=part.x[kept], y=part.y[kept], groups=groups, locate=lambda row: part.locate(kept[row]), notes=(note,)
    )


def _named(table: Table, names: list[str], key: str) -> list[int]:
    known = {name.lower() for name in table.names}
    for name in names:
        if tidy(name).lower() not in known:
            cause = nearest(name, table.names[:100]) if table.names else "it has no header"
            raise InputError(f"data.{key}: {table.where} has no column {name!r}; {cause}")
    return _by_name(table, [*map(tidy, names)])


def _groups(table: Table, column: int) -> np.ndarray:
    found = []
    for rows, [cells] in table.batches([column]):
        found.append(texts(pc.utf8_lower(pc.utf8_trim_whitespace(cells.cast(pa.string())))))
        if (blank := found[-1] == "").any():
            raise InputError(f"{table.locate(rows[blank.argmax()], column)}: the group is missing")
    return np.concatenate(found)


def inputs(table: Table, schema: Schema) -> np.ndarray:
    features, width = _candidates(table), len(schema.encoding) or prod(schema.input_shape)
    numbered = table.names == tuple(map(str, range(table.width)))
    if schema.columns and table.names and (not numbered or set(schema.columns) <= set(table.names)):
        features = _by_name(table, schema.columns)
    else:
        names, fewest = [name.lower() for name in table.names], width
        if len(features) >= width + len(schema.skipped):  # it has the training file's row numbers too
            width += len(schema.skipped)
        if len(features) == width + 1 and schema.label in ("first", "last"):
            features.remove(_label(table, schema.label))
        elif len(features) == width + 1 and set(names) & set(LABELS):
            features.remove(_likely_label(table))
        elif set(names) & set(LABELS[:-1]):
            features = [column for column in features if names[column] not in LABELS[:-1]]
        if len(features) not in (fewest, width):
            raise InputError(
                f"{table.where} has {len(features):,} columns of features, but the model takes {width:,}"
                + ("; if one holds labels, name it label in a header" if len(features) == width + 1 else "")
            )
    if not schema.encoding:
        return _read(table, features, [], False, schema).x
    if len(features) > len(schema.encoding):
        features = [column for place, column in enumerate(features) if place not in schema.skipped]
    return encoding.encode(_read(table, features, [], False, schema).x, schema.encoding, schema.encoding, table.where)


def check(file: File) -> None:
    table, count = open_table(file), 0
    if table.width < 2:
        raise InputError(f"{file.where} is not a table with a label and at least one feature")
    for rows, _ in table.batches(_candidates(table)):
        count += len(rows)
        limits.check_size(file.where, count, table.width - 1)
    if count < 2:
        raise InputError(f"{file.where} holds too few rows to be a table")


def _parquet(content: bytes, file: File) -> Table:
    import pyarrow.parquet as pq

    with reading(file.where, pa.ArrowException):
        opened = pq.ParquetFile(pa.BufferReader(content))
        metadata, fields = opened.metadata, opened.schema_arrow
    limits.check(file.where, len(fields), limits.MAX_COLUMNS, "columns")
    limits.check_size(file.where, metadata.num_rows, len(fields) - 1)
    unpacked = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    limits.check(file.where, unpacked, file.allowance, "unpacked bytes")
    stored = fields.names
    names = tuple(map(tidy, stored))

    def batches(columns: list[int]) -> Iterator[Batch]:
        wanted, start = [stored[column] for column in columns], 0
        for column in columns:
            if pa.types.is_nested(fields.types[column]):
                raise InputError(f"{file.where}, column {stored[column]!r}: give each value a column of its own")
        with reading(file.where, pa.ArrowException):
            reader = pq.ParquetFile(pa.BufferReader(content), metadata=metadata, read_dictionary=wanted)
            for batch in reader.iter_batches(2**22 // max(64, len(wanted)), columns=wanted, use_threads=False):
                for name, cells in zip(wanted, batch.columns, strict=True):
                    if pa.types.is_dictionary(cells.type):
                        longest = pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
                        limits.check(f"{file.where}, column {name!r}", longest, MAX_CELL, "bytes in a cell")
                yield np.arange(start, start + len(batch)), batch.columns
                start += len(batch)

    return Table(file.where, names, len(names), batches, counting=" (counting from 0)")


def _candidates(table: Table, keep: Collection[str] = ()) -> list[int]:
    """The columns that may be a feature or the label."""
    if not table.names:
        return list(range(table.width))
    return [
        column
        for column, name in enumerate(table.names)
        if name in keep or (name and not ROW_NUMBERS.fullmatch(name) and (column, name.lower()) != (0, "index"))
    ]


def _label(table: Table, name: str) -> int:
    if tidy(name).lower() in (found.lower() for found in table.names):
        return _by_name(table, [tidy(name)])[0]
    if name in ("first", "last") and (candidates := _candidates(table)):
        return candidates[0 if name == "first" else -1]
    if not table.names:
        raise InputError(f"{table.where} has no header; add one, or set data.label to first or last")
    raise InputError(f"{table.where} has no column {name!r} for data.label; it has {_some(table.names)}")


def _likely_label(table: Table, task: str | None = None, legacy: bool = True) -> int:
    if not table.names:
        return _label(table, "")
    lowered = [found.lower() for found in table.names]
    usual = [column for column, found in enumerate(lowered) if found in LABELS]
    others = [column for column in usual if lowered[column] != "y"]
    # Beside an x and a label, y is a coordinate. But a class is no likely target of a regression.
    if others and (legacy or ("x" in lowered and (task != "regression" or "class" not in lowered))):
        usual = others
    if len(usual) == 1:
        return usual[0]
    choices = [table.names[column] for column in usual] or table.names
    raise InputError(f"{table.where}: cannot tell which column is the label; set data.label to one of {_some(choices)}")


def _by_name(table: Table, wanted: Collection[str]) -> list[int]:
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
        raise InputError(f"{table.where} lacks the training data's columns {_some(absent)}")
    if twice := [name for name, columns in found.items() if len(columns) > 1]:
        raise InputError(f"{table.where} has more than one column named {_some(twice)}")
    return [columns[0] for columns in found.values()]


def _some(names: Collection[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]])


def _locate(table: Table, rows: np.ndarray, column: int, index: int) -> str:
    return table.locate(rows[index], column)


def _read(table: Table, features: list[int], labels: list[int], regression: bool, schema: Schema) -> Part:
    if twice := [name for name, count in Counter(schema.columns).items() if count > 1]:
        raise InputError(f"{table.where} has more than one column named {_some(twice)}")
    # Unnamed columns before the first name are an index. Later ones are a spreadsheet's empty margin, or a fault.
    named = next((column for column, name in enumerate(table.names) if name), 0)
    unnamed = [column for column, name in enumerate(table.names) if not name and column > named]
    columns = features + ([*labels, *unnamed] if labels else [])
    numbers, xs, ys, lines, count = Numbers(table), [], [], [], 0
    for rows, arrays in table.batches(columns):
        count += len(rows)
        limits.check_size(table.where, count, len(features))
        x = np.empty((len(features), len(rows)), np.float32)
        for values, column, cells, kind in zip(x, features, arrays, schema.encoding or repeat(Column()), strict=False):
            if kind.kind == "number":
                values[:] = numbers.read(cells, rows, column, blanks=bool(schema.encoding)) + 0
            else:
                from paceline.models.data.readers import kinds

                values[:] = kinds.read(cells, kind, partial(_locate, table, rows, column))
        x[np.isnan(x)] = np.nan  # so that equal rows have equal bytes
        xs.append(np.ascontiguousarray((x if schema.encoding else compact(x, table.locate)).T))
        lines.append(rows)
        if labels:
            own, margins = arrays[len(features) :][: len(labels)], arrays[len(features) + len(labels) :]
            if regression or len(labels) > 1:
                ys.append(
                    np.stack(
                        [
                            numbers.read(cells, rows, label, regression)
                            for cells, label in zip(own, labels, strict=True)
                        ],
                        1,
                    )
                )
            else:
                ys.append(texts(own[0]))
            for column, cells in zip(unnamed, margins, strict=True):
                if filled := [row for row, text in zip(rows, texts(cells), strict=True) if text.strip()]:
                    raise InputError(f"{table.locate(filled[0], column)} has a value, but the header gives it no name")
    if not count:
        raise InputError(f"{table.where} holds no rows")
    numbers.finish()
    rows = np.concatenate(lines)
    y = np.concatenate(ys) if ys else np.empty(0)
    return Part(table.where, np.concatenate(xs), y, lambda row: table.locate(rows[row]), schema)

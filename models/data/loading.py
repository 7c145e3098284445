"""The way in to all data. Readers are imported when needed, since their libraries are slow to start."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.models.data import builtin, labels
from paceline.models.data.assembly import assemble
from paceline.models.data.dataset import Dataset, Schema, Split
from paceline.models.data.part import Part, by_index, compact, reshape
from paceline.models.data.readers import arrays, libsvm, memory
from paceline.models.data.readers.contents import Contents, identify
from paceline.models.data.readers.files import listing, reading
from paceline.models.data.source import Files, Source
from paceline.models.errors import InputError, nearest

BUILT_IN = {"digits": builtin.digits, "usps": builtin.usps, "mnist": builtin.mnist}
# What an upload's name may end with.
SUFFIXES = (
    *(".npz", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".pq", ".arff", ".libsvm", ".svm", ".svmlight"),
    *(".zip", ".gz", ".bz2", ".xz"),
)


def load(source: Source, legacy: bool = False) -> tuple[Dataset, Callable[[], Split]]:
    """The rows that a search may see, and a function that gives the test split. Faults in either are raised now.

    With `legacy`, a study that release 0.1.0 began gets the very rows that it began with: row counters are kept, labels
    are taken as they are spelled, and equal rows may be split.
    """
    if isinstance(source, str):
        if source not in BUILT_IN:
            raise InputError(f"data: there is no data set {source!r}; {nearest(source, BUILT_IN)}")
        return BUILT_IN[source]()
    with reading(source.path):
        path = Path(source.path).expanduser()
    with listing(path, str(path)) as files:
        contents = identify(files, str(path))
        if "train" not in contents.splits:
            raise InputError(f"{path} has no training split, only {' and '.join(contents.splits)}")
        if contents.unknown and not legacy:
            raise InputError(f"{contents.unknown[0].where} is neither x nor y, and cannot be used; remove it")
        return _assembled(source, *_labelled(contents, source, legacy), legacy)


def quick_shape(path: Path) -> tuple[int, int] | None:
    """For large photos, a `data.shape` that trains in good time."""
    with listing(path, str(path)) as files:
        if (contents := identify(files, str(path))).format != "images":
            return None
        from paceline.models.data.readers import images

        return (images.SIDE, images.SIDE) if images.are_large(next(iter(contents.splits.values()))) else None


def from_memory(data: Any, source: Files) -> tuple[Dataset, Callable[[], Split]]:
    """As `load`, for a data frame, an `(x, y)` pair or a torch `Dataset`. Messages call it `source.path`."""
    return _assembled(source, *memory.labelled(*memory.gathered(data, source)), legacy=False)


def _assembled(
    given: Files, parts: dict[str, Part], source: Files, legacy: bool
) -> tuple[Dataset, Callable[[], Split]]:
    """`source` is what was `given`, with the task that the labels show."""
    if source.task != given.task:
        parts["train"] = replace(parts["train"], notes=(labels.REGRESSION, *parts["train"].notes))
    dataset, test = assemble(parts, source, legacy)
    return dataset, lambda: test


def read_inputs(path: Path, schema: Schema) -> np.ndarray:
    """[rows, *input_shape] in the file's own units and order. Of several splits, the test or else the validation."""
    with listing(path, str(path)) as files:
        contents = identify(files, str(path))
        files = next(contents.splits[split] for split in ("test", "validation", "train") if split in contents.splits)
        if contents.format == "images":
            from paceline.models.data.readers import images

            return images.inputs(files, schema)
        if contents.format == "table":
            from paceline.models.data.readers import tables

            x = tables.inputs(tables.open_inputs(files[0], schema), schema)
            return x if schema.encoding else _conform(x, schema, files[0].where)
        if contents.format == "arrays":
            return conform(arrays.read(files[0]), schema, files[0].where)
        if schema.encoding:
            raise InputError(f"{path}: the model was trained on a table with text or blanks, and takes only tables")
        return _conform(libsvm.inputs(files[0], schema), schema, files[0].where)


def conform(values: Any, schema: Schema, where: str = "the input") -> np.ndarray:
    """[rows, *input_shape], uint8 or float32, from rows in memory or from a single one. Named columns go by name."""
    if isinstance(values, str | os.PathLike):
        return read_inputs(Path(values).expanduser(), schema)
    values = memory.without_labels(values)
    rows = values if isinstance(values, list | tuple) and values else [values]
    if len(schema.input_shape) == 3 and all(isinstance(row, str | os.PathLike) for row in rows):
        return np.concatenate([conform(row, schema) for row in rows])
    if all(hasattr(row, "getbands") for row in rows):
        from paceline.models.data.readers import images

        return images.inputs(rows, schema)
    frame = memory.as_frame(values)
    if frame is None and schema.encoding:
        import pandas

        with reading(where):
            cells = np.asarray(values, object) if isinstance(values, list | tuple) else memory.as_array(values, where)
            frame = pandas.DataFrame(np.atleast_2d(cells))
    if frame is not None:
        from paceline.models.data.readers import tables

        values = tables.inputs(tables.from_frame(frame, where), schema)
        if schema.encoding:
            return values
    with reading(where, TypeError):
        x = memory.as_array(values, where)
        return _conform(x.astype(np.float64) if x.dtype.hasobject else x, schema, where)


def check_upload(path: Path, name: str | None = None) -> None:
    """Refuses a file that no label, shape or task could make usable. Messages call it `name`, never by its path."""
    where = name or path.name
    with listing(path, where) as files:
        contents = identify(files, where)
        for split in contents.splits.values():
            if contents.format == "images":
                from paceline.models.data.readers import images

                images.check(split, contents.depth)
            elif contents.format == "table":
                from paceline.models.data.readers import tables

                tables.check(split[0])
            elif contents.format == "arrays":
                arrays.labelled(split)
            elif not sum(len(chunk.indices) for chunk in libsvm.chunks(split[0])):
                raise InputError(f"{split[0].where} holds no index:value pairs")


def _labelled(contents: Contents, source: Files, legacy: bool) -> tuple[dict[str, Part], Files]:
    if contents.format == "table":
        from paceline.models.data.readers import tables

        opened = {split: tables.open_labelled(file, source) for split, [file] in contents.splits.items()}
        return tables.labelled(opened, source, legacy)
    source.refuse_columns()
    if contents.format == "images":
        from paceline.models.data.readers import images

        return images.labelled(contents, source.shape), source
    if contents.format == "arrays":
        parts = {split: arrays.labelled(files) for split, files in contents.splits.items()}
    else:
        parts = libsvm.labelled({split: file for split, [file] in contents.splits.items()}, source)
    return parts, source if legacy else labels.with_task(source, parts["train"].y, len(parts))


def _conform(x: np.ndarray, schema: Schema, where: str) -> np.ndarray:
    if schema.skipped and x.shape[-1:] == (schema.input_shape[0] + len(schema.skipped),):
        x = np.delete(x, schema.skipped, -1)
    x = compact(np.atleast_1d(x), by_index(where), blanks=len(schema.input_shape) == 1)
    try:
        return reshape(x, schema, where)
    except InputError:
        with suppress(InputError):
            return reshape(x[None], schema, where)
        raise

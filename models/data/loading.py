"""The way in to all data. Readers are imported when needed, since their libraries are slow to start."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
    *(".npz", ".csv", ".tsv", ".txt", ".parquet", ".pq", ".arff", ".libsvm", ".svm", ".svmlight"),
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
        guess = not legacy and contents.format != "images"
        return _assembled(partial(_labelled, contents, legacy=legacy), source, legacy, guess)


def from_memory(data: Any, source: Files) -> tuple[Dataset, Callable[[], Split]]:
    """As `load`, for a data frame, an `(x, y)` pair or a torch `Dataset`. Messages call it `source.path`."""
    data, source = memory.gathered(data, source)
    return _assembled(partial(memory.labelled, data), source, legacy=False, guess=True)


def _assembled(
    read: Callable[[Files], dict[str, Part]], source: Files, legacy: bool, guess: bool
) -> tuple[Dataset, Callable[[], Split]]:
    parts = read(source)
    unsaid = "task" not in source.model_fields_set and not source.classes
    if guess and unsaid and labels.is_quantity(parts["train"].y, 4 - len(parts)):
        parts = read(source := source.model_copy(update={"task": "regression"}))
        parts["train"] = replace(parts["train"], notes=(labels.REGRESSION, *parts["train"].notes))
    dataset, test = assemble(parts, source, legacy)
    return dataset, lambda: test


def read_inputs(path: Path, schema: Schema) -> np.ndarray:
    """[rows, *input_shape] in the file's own units and order. Of data that has several splits, the test split."""
    with listing(path, str(path)) as files:
        contents = identify(files, str(path))
        if len(contents.splits) > 1 and "test" not in contents.splits:
            raise InputError(f"{path} holds {' and '.join(contents.splits)} splits; give the rows to predict alone")
        files = contents.splits.get("test") or next(iter(contents.splits.values()))
        if contents.format == "images":
            from paceline.models.data.readers import images

            return images.read(files, schema.input_shape)
        if contents.format == "table":
            from paceline.models.data.readers import tables

            x = tables.inputs(tables.open_table(files[0], columns=schema.columns, every_row=True), schema)
            if schema.encoding:
                return x
        elif schema.encoding:
            raise InputError(f"{path}: the model was trained on a table with text or blanks, and takes only tables")
        else:
            x = arrays.read(files[0]) if contents.format == "arrays" else libsvm.inputs(files[0], schema)
        return _conform(x, schema, files[0].where)


def conform(values: Any, schema: Schema) -> np.ndarray:
    """[rows, *input_shape], uint8 or float32, from rows in memory or from a single one. Named columns go by name."""
    where = "the input"
    frame = memory.as_frame(values)
    if frame is None and schema.encoding:
        import pandas

        with reading(where):
            frame = pandas.DataFrame(np.atleast_2d(np.asarray(values, object)))
    if frame is not None:
        from paceline.models.data.readers import tables

        values = tables.inputs(tables.from_frame(frame, where), schema)
        if schema.encoding:
            return values
    with reading(where, TypeError):
        x = np.asarray(values)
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


def _labelled(contents: Contents, source: Files, legacy: bool) -> dict[str, Part]:
    if contents.format != "table":
        source.refuse_columns()
    if contents.format == "arrays":
        return {split: arrays.labelled(files) for split, files in contents.splits.items()}
    if contents.format == "images":
        from paceline.models.data.readers import images

        return images.labelled(contents)
    files = {split: file for split, [file] in contents.splits.items()}
    if contents.format == "libsvm":
        return libsvm.labelled(files, source)
    from paceline.models.data.readers import tables

    return tables.labelled({split: tables.open_labelled(file, source) for split, file in files.items()}, source, legacy)


def _conform(x: np.ndarray, schema: Schema, where: str) -> np.ndarray:
    if schema.skipped and x.shape[-1:] == (schema.input_shape[0] + len(schema.skipped),):
        x = np.delete(x, schema.skipped, -1)
    x = compact(np.atleast_1d(x), by_index(where))
    try:
        return reshape(x, schema, where)
    except InputError:
        with suppress(InputError):
            return reshape(x[None], schema, where)
        raise

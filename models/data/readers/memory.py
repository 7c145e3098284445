"""Data that a program holds: data frames, arrays, tensors and torch's data sets."""

from collections.abc import Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.labels import with_task
from paceline.models.data.part import Part, by_index, compact
from paceline.models.data.readers.files import reading
from paceline.models.data.source import Files
from paceline.models.errors import InputError

if TYPE_CHECKING:
    import pandas

type Gathered = pandas.DataFrame | tuple[np.ndarray, np.ndarray]
EXPECTED = "a data frame, a pair (x, y), or a torch Dataset of such pairs"


def gathered(data: Any, source: Files) -> tuple[Gathered, Files]:
    """A table that includes its labels, or two arrays. The source then names the table's label columns."""
    where = source.path
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], Mapping):
        x, y = data
    elif (frame := as_frame(data)) is not None:
        return frame, source
    elif hasattr(data, "batch_sampler"):
        raise InputError(f"{where}: give the DataLoader's .dataset, since paceline makes the batches itself")
    elif isinstance(data, np.ndarray | str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"{where}: expected {EXPECTED}, got {type(data).__name__}")
    else:
        x, y = _stacked(data, where)
    frame, labels = as_frame(x), as_array(y, where)
    x = as_array(x, where) if frame is None else frame
    if not (x.ndim and labels.ndim and len(x) and len(x) == len(labels)):
        raise InputError(f"{where}: x has shape {list(x.shape)} and y {list(labels.shape)}; each needs a row a sample")
    if frame is None and not (x.ndim == 2 and (x.dtype.kind in "OU" or (x.dtype.kind == "f" and np.isnan(x).any()))):
        return (np.asarray(x), labels), source
    return _joined(x, labels.reshape(len(labels), -1), y, source)


def labelled(data: Gathered, source: Files) -> tuple[dict[str, Part], Files]:
    where = source.path
    if isinstance(data, tuple):
        source.refuse_columns()
        x, y = data
        limits.check_size(where, len(x), x[0].size)
        y = y.astype(str) if y.dtype.hasobject else y
        part = Part(where, compact(x, by_index(where)), y, by_index(where), Schema(()))
        return {"train": part}, with_task(source, y, splits=1)
    from paceline.models.data.readers import tables

    return tables.labelled({"train": tables.from_frame(data, where)}, source, legacy=False)


def without_labels(values: Any) -> Any:
    """The inputs of a torch `Dataset` as a list. Anything else stays as it is."""
    if not any(kind.__name__ == "Dataset" and kind.__module__.startswith("torch.") for kind in type(values).__mro__):
        return values
    inputs = (sample[0] if isinstance(sample, tuple | list) else sample for sample in samples(values))
    return [as_array(own, "the input") if hasattr(own, "detach") else own for own in inputs]


def as_array(values: Any, where: str) -> np.ndarray:
    with reading(where, TypeError):
        if hasattr(values, "detach"):  # a tensor, which may be on a GPU or of a type that NumPy lacks
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() else values
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def as_frame(values: Any) -> pandas.DataFrame | None:
    """Whatever has named columns: a data frame of pandas or Polars, an Arrow table, records, or one named row."""
    if isinstance(values, np.ndarray) and not values.dtype.names:
        return None
    import pandas

    if isinstance(values, pandas.DataFrame):
        return values
    if isinstance(values, pandas.Series):
        return values.to_frame().T.infer_objects() if values.index.inferred_type == "string" else None
    if hasattr(values, "to_pandas"):
        return as_frame(values.to_pandas())
    if isinstance(values, Mapping):
        with reading("the input"):
            return pandas.DataFrame({name: np.atleast_1d(column) for name, column in values.items()})
    records = isinstance(values, np.ndarray) or (isinstance(values, list) and values and isinstance(values[0], Mapping))
    return pandas.DataFrame(values) if records else None


def _joined(x: Any, labels: np.ndarray, y: Any, source: Files) -> tuple[pandas.DataFrame, Files]:
    import pandas

    frame = pandas.DataFrame(x).reset_index(drop=True)
    given = getattr(y, "columns", [getattr(y, "name", None)] * labels.shape[1])
    usual = ["label"] if labels.shape[1] == 1 else [f"label {number}" for number in range(labels.shape[1])]
    names = [own if isinstance(own, str) else other for own, other in zip(given, usual, strict=True)]
    if twice := set(names).intersection(frame.columns):
        raise InputError(f"{source.path}: x has the label's column {min(twice)!r} too; drop it from x, or rename it")
    joined = pandas.concat([frame, pandas.DataFrame(labels, columns=names)], axis=1)
    return joined, source.model_copy(update={"label": names})


def samples(data: Any) -> Iterable[Any]:
    """Of a torch `Dataset`, which may lack a length, or never raise IndexError."""
    indexed = isinstance(data, Sized) and not isinstance(data, Iterable)
    return map(data.__getitem__, range(len(data))) if indexed else data


def _stacked(data: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
    """Each sample is fetched once, so a random transform in the data set is drawn once."""
    xs: list[np.ndarray] = []
    ys: list[np.ndarray] = []
    for sample in samples(data):
        place = by_index(where)(len(xs))
        if not (isinstance(sample, tuple | list) and len(sample) == 2):
            raise InputError(f"{place}: a sample must be a pair (x, y); give {EXPECTED}")
        for arrays, value in zip((xs, ys), sample, strict=True):
            arrays.append(as_array(value, place).copy())
            if arrays[-1].shape != arrays[0].shape:
                raise InputError(
                    f"{place} has shape {list(arrays[-1].shape)}, but the first has {list(arrays[0].shape)}; "
                    "resize or pad the samples to one shape"
                )
        limits.check_size(where, len(data) if isinstance(data, Sized) else len(xs), xs[0].size)
    return np.array(xs), np.array(ys)

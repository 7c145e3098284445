"""LIBSVM text: a label, then index:value pairs."""

import io
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.part import Part, compact
from paceline.models.data.readers.files import File
from paceline.models.data.source import Files
from paceline.models.errors import InputError

CHUNK = 2**22  # characters parsed at once


@dataclass(frozen=True)
class Chunk:
    where: str
    lines: np.ndarray
    labels: np.ndarray
    starts: np.ndarray  # row i has the pairs starts[i]:starts[i + 1]
    indices: np.ndarray
    values: np.ndarray

    def locate(self, pair: int) -> str:
        return f"{self.where}, row {self.lines[np.searchsorted(self.starts, pair, 'right') - 1]}"


def labelled(files: dict[str, File], source: Files) -> dict[str, Part]:
    splits = {split: list(chunks(file)) for split, file in files.items()}
    everything = [chunk for found in splits.values() for chunk in found]
    first = _first_index(everything, source.first_index)
    last = max(int(chunk.indices.max(initial=first)) for chunk in everything)
    width = prod(source.shape) if source.shape else last - first + 1
    return {split: _dense(found, first, width) for split, found in splits.items()}


def inputs(file: File, schema: Schema) -> np.ndarray:
    found = list(chunks(file))
    return _dense(found, _first_index(found, schema.first_index), prod(schema.input_shape) + len(schema.skipped)).x


def chunks(file: File) -> Iterator[Chunk]:
    rows: list[tuple[int, str, str]] = []
    size = count = width = 0

    def flush() -> Chunk:
        nonlocal width
        chunk = _parse(file.where, rows)
        width = max(width, int(chunk.indices.max(initial=0)))
        limits.check_size(file.where, count, width)
        return chunk

    for number, line in file.lines():
        if not (words := line.partition("#")[0].split(None, 1)):
            continue
        if size > CHUNK:
            yield flush()
            rows, size = [], 0
        rows.append((number, "", line) if ":" in words[0] else (number, words[0], "".join(words[1:])))
        size, count = size + len(line) + 64, count + 1
    if not rows:
        raise InputError(f"{file.where} holds no rows")
    yield flush()


def _parse(where: str, rows: list[tuple[int, str, str]]) -> Chunk:
    lines, labels, pairs = zip(*rows, strict=True)
    matrix = _matrix(pairs)
    if matrix is None:
        bad = bisect_left(range(len(pairs)), True, key=lambda row: _matrix(pairs[: row + 1]) is None)
        raise InputError(
            f"{where}, row {lines[bad]}: expected index:value pairs with rising indices up to {limits.MAX_INDEX:,}, "
            f"got {pairs[bad].strip()[:60]!r}"
        )
    fields = where, np.array(lines), np.array(labels, object), matrix.indptr, matrix.indices.astype(np.int32)
    return Chunk(*fields, compact(matrix.data, Chunk(*fields, matrix.data).locate))


def _matrix(pairs: tuple[str, ...]) -> Any:
    from sklearn.datasets import load_svmlight_file

    try:
        # The labels stay out of it, since scikit-learn takes only numbers and would respell them.
        matrix, _ = load_svmlight_file(io.BytesIO(("0 " + "\n0 ".join(pairs)).encode()), zero_based=True)
    except ValueError, OverflowError:
        return None
    return matrix if matrix.shape[1] <= limits.MAX_INDEX + 1 else None


def _first_index(found: list[Chunk], given: int | None) -> int:
    """The format counts from 1, but scikit-learn writes from 0."""
    return min(int(chunk.indices.min(initial=1)) for chunk in found) if given is None else given


def _dense(found: list[Chunk], first: int, width: int) -> Part:
    where, lines = found[0].where, np.concatenate([chunk.lines for chunk in found])
    limits.check_size(where, len(lines), width)
    dtype = np.result_type(*{chunk.values.dtype for chunk in found})
    limits.check_sparse(where, len(lines) * width * dtype.itemsize, sum(len(chunk.values) for chunk in found))
    x = np.zeros((len(lines), width), dtype)
    start = 0
    for chunk in found:
        columns = chunk.indices - first
        if (outside := (columns < 0) | (columns >= width)).any():
            pair = int(outside.argmax())
            raise InputError(
                f"{chunk.locate(pair)}: index {chunk.indices[pair]} is outside {first} to {first + width - 1}"
            )
        x[np.repeat(np.arange(len(chunk.lines)) + start, np.diff(chunk.starts)), columns] = chunk.values
        start += len(chunk.lines)
    y = np.concatenate([chunk.labels for chunk in found])
    return Part(where, x, y, lambda row: f"{where}, row {lines[row]}", Schema((), first_index=first))

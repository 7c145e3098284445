"""What every reader gives, and the rules that make their numbers and shapes alike."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError

COUNTER, EMPTY = "it numbers the rows", "it is empty"


@dataclass(frozen=True)
class Part:
    """One split as its file has it."""

    where: str
    x: np.ndarray  # [rows, ...], from `compact`
    y: np.ndarray  # the user's labels or targets
    locate: Callable[[int], str]  # names the file and row of a label
    schema: Schema  # only what the file itself says; the input shape is () unless it is certain
    labels: tuple[str, ...] = ()  # the names of a table's label columns
    left_out: dict[str, str] = field(default_factory=dict)  # its other unused columns, each with the reason
    notes: tuple[str, ...] = ()
    groups: np.ndarray | None = None  # each row's text in the column `data.group`
    times: np.ndarray | None = None  # each row's number, or days since 1970, in the column `data.time`


def compact(values: np.ndarray, locate: Callable[[int], str], blanks: bool = False) -> np.ndarray:
    """uint8 if every value fits one, else float32: the type follows from the values and not from the format."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{locate(0)}: expected numbers, got values of type {values.dtype}")
    if values.dtype == np.uint8 or not values.size:
        return values.astype(np.uint8, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        floats = np.add(values, 0, dtype=np.float32, casting="unsafe")  # adding 0 turns -0.0 into 0.0
    low, high = floats.min(), floats.max()
    if (
        not (np.isfinite(low) and np.isfinite(high))
        and (bad := np.isinf(floats) if blanks else ~np.isfinite(floats)).any()
    ):
        index = np.unravel_index(bad.argmax(), floats.shape)
        cause = "a value is missing (NaN)" if np.isnan(floats[index]) else f"{values[index]} is too large for float32"
        raise InputError(f"{locate(int(index[0]))}: {cause}")
    if low >= 0 and high <= 255 and np.array_equal(small := floats.astype(np.uint8), floats):
        return small
    return floats


def tidy(name: str) -> str:
    """A label or column name without its padding, and with accents spelled one way (macOS has its own)."""
    return unicodedata.normalize("NFC", name.strip())


def by_index(where: str) -> Callable[[int], str]:
    return lambda row: f"{where}, row {row} (counting from 0)"


def layout(found: tuple[int, ...], shape: tuple[int, ...] | None, where: str) -> tuple[tuple[int, ...], bool]:
    """The input shape for rows of the shape found, and whether the file puts channels last."""
    given = shape or found or (1,)
    if len(given) > 3:
        raise InputError(f"{where}: rows of shape {list(given)} are neither features nor images")
    if len(given) == 1:
        return given, False
    if len(given) == 2:
        given = (1, *given)
    else:
        first, last = ((size in (1, 3)) + (size <= 4) for size in given[::2])  # how like a channel count each is
        if first == last and not shape:
            raise InputError(
                f"{where}: cannot tell which axis of {list(given)} holds the channels; "
                "set data.shape to [channels, height, width]"
            )
        if last > first:
            found, given = given if len(found) < 3 else found, (given[2], *given[:2])
    limits.check(where, given[1] * given[2], limits.MAX_PIXELS, "pixels in an image")
    return given, given[0] > 1 and len(found) == 3 and found != given


def reshape(x: np.ndarray, schema: Schema, where: str) -> np.ndarray:
    """[rows, *input_shape], from any of the ways in which such rows are stored."""
    shape, found = schema.input_shape, x.shape[1:]
    if len(shape) == 3:
        turned = (*shape[1:], shape[0])
        if found != shape and (found == turned or (found == (prod(shape),) and schema.channels_last)):
            x, found = x.reshape(len(x), *turned).transpose(0, 3, 1, 2), shape
    if found in (shape, (prod(shape),)) or (x.ndim and (1, *found) == shape):
        return np.ascontiguousarray(x.reshape(len(x), *shape))
    raise InputError(
        f"{where}: rows of shape {list(found)} do not fit the input shape {list(shape)}, of {prod(shape):,} values"
    )

"""NumPy and IDX arrays."""

import struct
from math import prod
from tokenize import TokenError
from typing import IO

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.part import Part, by_index, compact
from paceline.models.data.readers.files import File, reading
from paceline.models.errors import InputError

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read(file: File) -> np.ndarray:
    with file.open() as stream, reading(file.where, struct.error, TokenError, SyntaxError, TypeError):
        shape, fortran, dtype = _header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{file.where} holds Python objects, and unpickling them could run code; "
                "save it as numbers, or labels as text with .astype(str)"
            )
        if not shape or min(shape) <= 0 or not dtype.itemsize:
            raise InputError(f"{file.where} holds no rows")
        limits.check_size(file.where, shape[0], prod(shape[1:]))
        size = prod(shape) * dtype.itemsize
        limits.check(file.where, size, file.allowance, "bytes")
        limits.check_memory(file.where, size)
        content = np.empty(size, np.uint8)
        if stream.readinto(content.data) != size or stream.read(1):
            raise InputError(f"{file.where} is cut short or damaged: its header promises shape {list(shape)}")
        return content.view(dtype).reshape(shape, order="F" if fortran else "C")


def labelled(files: list[File]) -> Part:
    where = files[0].where
    if len(files) < 2:
        raise InputError(f"{where} has no labels; give an npz with x and y, or a folder with IDX images and labels")
    x, y = compact(read(files[0]), by_index(where)), read(files[1])
    if len(x) != len(y):
        raise InputError(f"{where} has {len(x):,} rows, but {files[1].where} has {len(y):,}")
    return Part(where, x, y, by_index(files[1].where), Schema(()))


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read apart from the values, so that the limits apply before anything is allocated."""
    magic = stream.read(4)
    if magic.startswith(b"\0\0"):
        return struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3])), False, np.dtype(IDX_TYPES[magic[2]])
    if stream.read(4)[2:3] == b"\x01":
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)

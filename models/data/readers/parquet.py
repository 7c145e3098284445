"""Parquet."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from paceline.models.data import limits
from paceline.models.data.part import tidy
from paceline.models.data.readers.cells import Batch, Table
from paceline.models.data.readers.files import File, reading
from paceline.models.errors import InputError

MAX_CELL = 256  # characters in a Parquet cell, which could otherwise repeat a huge one a million times for free


def table(content: bytes, file: File) -> Table:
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

"""One pass over a table. Numbers are converted as they come, and only the other columns are kept as cells."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa

from paceline.models.data import limits
from paceline.models.data.dataset import Column
from paceline.models.data.part import EMPTY, compact
from paceline.models.data.readers.cells import Numbers, Table, texts
from paceline.models.data.readers.files import reading
from paceline.models.errors import InputError


class Scan:
    """`features` has each column's kind, or None to find it out. The `others` can be asked for afterwards.

    `x` is [rows, features], as `encoding` describes it, without the columns that prove to be `unusable`.
    """

    def __init__(self, table: Table, features: dict[int, Column | None], others: Collection[int], blanks: bool) -> None:
        self.table, self._numbers, self._blanks = table, Numbers(table), blanks
        self._chunks: dict[int, list[pa.Array]] = {column: [] for column in others}
        self._text = {column for column, kind in features.items() if kind and kind.kind != "number"}
        self.kinds: dict[int, Column] = {}
        self.unusable: dict[int, str] = {}
        with reading(table.where, pa.ArrowException):
            blocks = self._pass(features)
            self.x = np.concatenate(blocks, dtype=np.float32 if self._text else None)
            blocks.clear()
            empty = np.isnan(self.x[0]) if self.x.dtype.kind == "f" else np.zeros(len(features), bool)
            for place, (column, kind) in enumerate(features.items()):
                if column in self._text:
                    self._read_text(place, column, kind)
                elif not kind and empty[place] and np.isnan(self.x[:, place]).all():
                    self.unusable[column] = EMPTY
                else:
                    self.kinds[column] = Column()
                if column not in others:
                    self._chunks.pop(column, None)
        if self.unusable:
            self.x = self.x.compress([column in self.kinds for column in features], 1)
        self._numeric = [column for column, kind in self.kinds.items() if kind.kind == "number"]

    def finish(self) -> None:
        """Once all numbers have been asked for."""
        self._numbers.finish(self._numeric)

    def locate(self, column: int | None = None) -> Callable[[int], str]:
        table, rows = self.table, self._rows  # not the scan, which would keep all cells in memory
        return lambda index: table.locate(rows[index], column)

    def texts(self, column: int, rows: int | None = None) -> np.ndarray:
        with reading(self.table.where, pa.ArrowException):
            return texts(self._cells(column)[:rows])

    def if_numbers(self, column: int) -> np.ndarray | None:
        return self._numbers.attempt(self._cells(column), self._rows, column)

    def numbers(self, column: int, blanks: bool) -> np.ndarray:
        self._numeric.append(column)
        return self._numbers.read(self._cells(column), self._rows, column, blanks)

    def times(self, column: int) -> np.ndarray:
        """Numbers as they are, or dates as days. They stay float64, which tells seconds apart."""
        from paceline.models.data.readers import dates, kinds

        if self.if_numbers(column) is not None:
            return self.numbers(column, blanks=False)
        days = kinds.read(self._cells(column), Column("date", date_format=dates.ISO), *self._places(column))
        if (blank := np.isnan(days)).any():
            raise InputError(f"{self.locate(column)(int(blank.argmax()))}: the time is missing")
        return days

    def _pass(self, features: dict[int, Column | None]) -> list[np.ndarray]:
        columns, blocks, lines, count = [*{**features, **self._chunks}], [], [], 0
        late: list[int] = []  # columns that began as numbers, and so must be read again for their text
        for rows, arrays in self.table.batches(columns):
            limits.check_size(self.table.where, count := count + len(rows), len(features))
            x = np.zeros((len(features), len(rows)), np.float32)
            for place, (column, cells) in enumerate(zip(columns, arrays, strict=True)):
                if column in features and column not in self._text:
                    if features[column] or not self._blanks:
                        x[place] = self._numbers.read(cells, rows, column, self._blanks)
                    elif (values := self._numbers.attempt(cells, rows, column)) is not None:
                        x[place] = values
                    else:
                        self._text.add(column)
                        late += [column] * bool(count > len(rows) and column not in self._chunks)
                if column in self._chunks or (column in self._text and column not in late):
                    self._chunks.setdefault(column, []).append(cells)
            x[np.isnan(x)] = np.nan  # so that equal rows have equal bytes
            blocks.append(np.ascontiguousarray(compact(x, self.table.locate, blanks=True).T))
            lines.append(rows)
        if not count:
            raise InputError(f"{self.table.where} holds no rows")
        self._rows = np.concatenate(lines)
        for _, arrays in self.table.batches(late) if late else ():
            for column, cells in zip(late, arrays, strict=True):
                self._chunks.setdefault(column, []).append(cells)
        return blocks

    def _read_text(self, place: int, column: int, kind: Column | None) -> None:
        from paceline.models.data.readers import kinds  # pandas is slow to import

        cells, (where, locate) = self._cells(column), self._places(column)
        if kind and (kind.categories or kind.date_format):
            self.kinds[column], self.x[:, place] = kind, kinds.read(cells, kind, where, locate)
        elif isinstance(found := kinds.survey(cells, bool(kind), where), str):
            self.unusable[column] = found
        else:
            self.kinds[column], values = found
            self.x[:, place] = self._numbers.read(cells, self._rows, column, True) if values is None else values

    def _places(self, column: int) -> tuple[str, Callable[[int], str]]:
        return f"{self.table.where}, {self.table.name(column)}", self.locate(column)

    def _cells(self, column: int) -> pa.Array:
        return pa.concat_arrays(self._chunks[column])

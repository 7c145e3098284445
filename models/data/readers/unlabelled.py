"""Leaves out the rows of a table that are no samples: those without a label, and a last row of totals."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pyarrow.compute as pc

from paceline.models.data.part import Part
from paceline.models.data.readers.cells import Batch, Table, distinct
from paceline.models.errors import InputError

TOTAL = r"(?i)^\s*((grand )?totals?|sum|average|mean):?\s*$"


class Sieve:
    """Its `table` lacks those rows, so that a row of units under the header cannot spoil the columns' kinds."""

    def __init__(self, table: Table, labels: list[int]) -> None:
        self._whole, self._labels, self.table = table, labels, replace(table, batches=self._batches)
        self._empty: list[int] = []
        self._total = 0

    def finish(self, part: Part) -> Part:
        """NA may be a class, so it counts as no label only now, and only in a regression."""
        blank = np.isnan(part.y).any(1) if part.y.ndim > 1 else np.zeros(len(part.y), bool)
        if blank.all():
            raise InputError(f"{part.where}: no row has a label")
        notes, locate = part.notes, part.locate
        if count := len(self._empty) + blank.sum():
            first = self._whole.locate(self._empty[0]) if self._empty else locate(int(blank.argmax()))
            notes += (
                f"{count:,} of {len(self._empty) + len(blank):,} rows have no label and are left out, such as {first}",
            )
        if self._total:
            notes += (f"{self._whole.locate(self._total)} holds totals, and is left out",)
        if not blank.any():
            return replace(part, notes=notes)
        kept = np.flatnonzero(~blank)
        x, y, groups, times = (
            part.x[kept],
            part.y[kept],
            *(own if own is None else own[kept] for own in (part.groups, part.times)),
        )
        return replace(part, x=x, y=y, groups=groups, times=times, locate=lambda row: locate(kept[row]), notes=notes)

    def _batches(self, columns: list[int]) -> Iterator[Batch]:
        wanted = [*dict.fromkeys([*columns, *self._labels, *[0] * self._whole.handmade])]
        self._empty, count = [], 0
        for batch, following in pairwise(chain(self._whole.batches(wanted), [None])):
            assert batch
            rows, cells = batch[0], dict(zip(wanted, batch[1], strict=True))
            dropped = np.zeros(len(rows), bool)
            for label in self._labels:
                text, index = distinct(cells[label])
                dropped |= pc.match_substring_regex(text.fill_null(""), r"^[\s\p{Z}]*$").to_numpy(False)[index]
            self._empty += rows[dropped].tolist()
            if self._whole.handmade and not following and not dropped.all():
                totals = pc.match_substring_regex(cells[0], TOTAL).to_numpy(False)
                if totals[last := np.flatnonzero(~dropped)[-1]] and totals.sum() == 1:
                    self._total, dropped[last] = rows[last], True
            if not dropped.all():
                count += 1
                yield rows[~dropped], [cells[c].filter(~dropped) if dropped.any() else cells[c] for c in columns]
        if self._empty and not count:
            raise InputError(f"{self._whole.where}: no row has a label")

"""The top of a table, and what each of its columns was taken for."""

import tempfile
from functools import lru_cache
from pathlib import Path

from paceline.api.http.admission import READING
from paceline.api.http.schemas import TableColumn
from paceline.models.data.dataset import Column, Reading, Schema
from paceline.models.data.readers import tables
from paceline.models.data.readers.cells import texts
from paceline.models.data.readers.contents import identify
from paceline.models.data.readers.files import listing
from paceline.models.data.source import Files
from paceline.models.home import data_dir
from paceline.search.checks.reading import UPLOAD
from paceline.search.storage.file_store import Store

ROWS, CHARACTERS = 5, 40  # that are shown, and of each cell


def first_rows(files: Files, store: Store) -> tuple[list[TableColumn], list[str]]:
    """The columns, and the values that `data.label` can take. Both are empty for data that is no table."""
    with READING:
        if files.path.startswith(UPLOAD):
            return _of_upload(files.model_dump_json(), store)
        return _of_path(data_dir() / files.path, files)


@lru_cache(16)
def _of_upload(given: str, store: Store) -> tuple[list[TableColumn], list[str]]:
    files = Files.model_validate_json(given)
    with tempfile.TemporaryDirectory() as folder:
        (store / "datasets" / files.path.removeprefix(UPLOAD)).download(Path(folder))
        return _of_path(next(Path(folder).iterdir()), files)


def _of_path(path: Path, source: Files) -> tuple[list[TableColumn], list[str]]:
    with listing(path, path.name) as files:
        contents = identify(files, path.name)
        if contents.format != "table" or "train" not in contents.splits:
            return [], []
        table = tables.open_labelled(contents.splits["train"][0], source)
        _, cells = next(table.batches(list(range(table.width))), (None, []))
    names = table.names or [str(number + 1) for number in range(table.width)]
    columns = [
        TableColumn(name=name, cells=[text[:CHARACTERS] for text in texts(own[:ROWS])])
        for name, own in zip(names, cells, strict=False)
    ]
    return columns, [*filter(None, table.names)] or ["first", "last"]


def described(columns: list[TableColumn], schema: Schema, reading: Reading) -> list[TableColumn]:
    names, labels = list(schema.columns), set(reading.label)
    if not names and columns:  # no header, so the columns go by their places
        places = [column.name for column in columns]
        labels = {places.pop(0 if schema.label == "first" else -1)}
        names = [name for place, name in enumerate(places) if place not in schema.skipped]
    roles = dict.fromkeys(names, "number") | dict(zip(names, map(_kind, schema.encoding), strict=False))
    roles |= {name: f"left out: {why}" for name, why in reading.left_out.items()} | dict.fromkeys(labels, "label")
    return [column.model_copy(update={"taken_for": roles.get(column.name, "left out")}) for column in columns]


def _kind(column: Column) -> str:
    if column.kind == "category":
        return f"category, of {len(column.categories)}"
    return column.kind + ", with blanks" * column.blanks

"""Points the local MLflow database at its files again after the home has been moved. It does not import MLflow."""

import sqlite3
from contextlib import closing, suppress
from urllib.parse import unquote

from paceline.models.home import home

# MLflow stores absolute addresses, in these columns.
PLACES = {
    "experiments": ("artifact_location",),
    "runs": ("artifact_uri",),
    "model_versions": ("source", "storage_location"),
}
OURS = "SELECT artifact_location, value FROM experiments JOIN experiment_tags USING (experiment_id) WHERE key = ?"


def follow_home() -> None:
    if not (file := home() / "mlflow.db").exists():
        return
    # A database that cannot be written now is put right by a later command.
    with suppress(sqlite3.Error), closing(sqlite3.connect(file, timeout=5)) as database, database:
        for old, identity in database.execute(OURS, ["paceline.study"]).fetchall():
            new = (home() / "mlruns" / identity).as_uri()
            if old != new and old.startswith("file:") and unquote(old).endswith(f"/mlruns/{identity}"):
                for table, columns in PLACES.items():
                    for column in columns:
                        change = f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                        database.execute(f"{change} WHERE instr({column}, :old) = 1", {"old": old, "new": new})

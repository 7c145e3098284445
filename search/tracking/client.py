"""Opens MLflow, and creates or upgrades its local SQLite database."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from paceline.models.home import home
from paceline.search.storage.mlflow_paths import follow_home


def _is_database(uri: str) -> bool:
    return urlsplit(uri).scheme.partition("+")[0] in ("sqlite", "postgresql", "mysql", "mssql")


def _sqlite_file(uri: str) -> Path | None:
    return Path(sqlalchemy.make_url(uri).database or "").absolute() if uri.startswith("sqlite:///") else None


def artifact_location(uri: str, folder: str) -> str | None:
    """A server decides for itself. For a bare database MLflow would choose the working directory."""
    return (home() / "mlruns" / folder).as_uri() if _is_database(uri) else None


def connect(uri: str) -> MlflowClient:
    if not _is_database(uri):
        return MlflowClient(uri)
    if not sqlalchemy.event.contains(sqlalchemy.Engine, "connect", _skip_syncs):
        sqlalchemy.event.listen(sqlalchemy.Engine, "connect", _skip_syncs)
    file = _sqlite_file(uri)
    with FileLock(f"{file or home() / 'mlflow'}.lock"):  # two processes that migrate a new database wreck it
        if file and not file.exists():
            _migrate(file)
        follow_home()
        try:
            return MlflowClient(uri)
        except MlflowException as error:
            if file != home() / "mlflow.db" or "out-of-date database schema" not in str(error):
                raise  # any other database is its owner's to upgrade
        _migrate(home() / "mlflow.db")
        return MlflowClient(uri)


def settle(uri: str) -> None:
    """Moves SQLite's write-ahead log into the database, so that a copy of that one file is whole."""
    if file := _sqlite_file(uri):
        with closing(sqlite3.connect(file)) as database:
            database.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _skip_syncs(connection: Any, record: Any) -> None:
    """A trial takes six commits. With a write-ahead log they stay consistent without each waiting for the disk."""
    if isinstance(connection, sqlite3.Connection) and connection.execute("PRAGMA journal_mode").fetchone() == ("wal",):
        connection.execute("PRAGMA synchronous=NORMAL")


def _migrate(file: Path) -> None:
    """Creates or upgrades the database. MLflow's migrations run aside, since one killed half-way never recovers."""
    aside = file.with_name(f"{file.name}.new")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir()
    uri = sqlalchemy.URL.create("sqlite", database=str(aside / "draft")).render_as_string()
    with closing(sqlite3.connect(aside / "draft")) as draft:
        draft.execute("PRAGMA journal_mode=WAL")
        if file.exists():
            with closing(sqlite3.connect(file)) as present:
                present.backup(draft)
                subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", uri], check=True, capture_output=True)
                draft.backup(present)  # in one transaction
        else:
            with chdir(aside.parent), closing(sqlite3.connect(aside / "whole")) as whole:
                MlflowClient(uri)  # the default experiment's artifacts go to the working directory
                draft.backup(whole)
            for leftover in ("-wal", "-shm"):  # of a database that was deleted
                Path(f"{file}{leftover}").unlink(missing_ok=True)
            (aside / "whole").replace(file)
    shutil.rmtree(aside)

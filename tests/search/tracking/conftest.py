import shutil

import pytest

from paceline.search.tracking import tracking_uri
from paceline.search.tracking.client import connect


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    file = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    connect(f"sqlite:///{file}")
    return file


@pytest.fixture
def client(home, empty_database):
    """Of the default store, with the second that its migrations take saved."""
    home.mkdir(exist_ok=True)
    shutil.copy(empty_database, home / "mlflow.db")
    return connect(tracking_uri())

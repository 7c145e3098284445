import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from paceline.search.imports import collect_seldom

collect_seldom()
CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs_data"):
        folder = os.environ.get("PACELINE_DATA_DIR")
        if not folder or not (Path(folder) / mark.args[0]).is_dir():
            pytest.skip(f"needs {mark.args[0]} in PACELINE_DATA_DIR")
    for mark in item.iter_markers("needs_program"):
        if not shutil.which(mark.args[0]):
            pytest.skip(f"needs {mark.args[0]} on PATH")
    if item.get_closest_marker("real_gpu") and not CUDA:
        pytest.skip("needs a CUDA device; the pretend one is too slow for it")
    if item.get_closest_marker("pretend") and CUDA:
        pytest.skip("needs the pretend device, which runs only where there is no real one")
    if item.get_closest_marker("triton") and not find_spec("triton"):
        pytest.skip("needs Triton")


@pytest.fixture(autouse=True)
def card(request):
    """The pretend device, for a test that needs a GPU where there is none. The marker's arguments describe it."""
    mark = request.node.get_closest_marker("pretend") or request.node.get_closest_marker("gpu")
    if CUDA or not mark:
        yield None
        return
    from tests.pretend import pretend_gpu

    gc.freeze()  # every capture collects, which would walk all that the tests have imported
    with pretend_gpu(**mark.kwargs) as pretended:
        yield pretended
    gc.unfreeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets its own state, and none of the developer's servers."""
    for name in ("PACELINE_STORAGE", "PACELINE_STORE", "PACELINE_TOKEN", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from paceline.search.tracking.client import connect

    file = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    connect(f"sqlite:///{file}")
    return file


@pytest.fixture
def database(home, empty_database):
    """Saves the home the seconds that MLflow takes to make its database."""
    home.mkdir(exist_ok=True)
    empty_database.copy(home / "mlflow.db")

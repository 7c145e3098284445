import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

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
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets its own state, and none of the developer's servers."""
    for name in ("PACELINE_STORAGE", "PACELINE_STORE", "PACELINE_TOKEN", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"

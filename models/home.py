"""Where local state lives."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("PACELINE_HOME") or "~/.paceline").expanduser().absolute()


def data_dir() -> Path:
    return Path(os.environ.get("PACELINE_DATA_DIR") or home() / "data").expanduser().absolute()

"""Where local state lives."""

import os
from pathlib import Path

USER_HOME = "PACELINE_USER_HOME"  # where a private Ray, which has a HOME of its own, keeps the user's


def home() -> Path:
    return Path(os.environ.get("PACELINE_HOME") or "~/.paceline").expanduser().absolute()


def data_dir() -> Path:
    return Path(os.environ.get("PACELINE_DATA_DIR") or home() / "data").expanduser().absolute()


def restore_home() -> None:
    """Gives a process of a private Ray the user's caches and credentials back."""
    if USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[USER_HOME]

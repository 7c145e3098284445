"""Hyperparameter search that trains many trials in lock-step on one device."""

import sys

if sys.platform == "win32":
    raise ImportError("paceline runs on Linux. On Windows, install it inside WSL 2, or use its Docker image")

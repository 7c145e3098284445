"""Mirrors studies into MLflow, from a process of its own. Importing this package does not import MLflow."""

from paceline.search.tracking.links import tracking_uri, trial_run_id
from paceline.search.tracking.process import MirrorProcess

__all__ = ["MirrorProcess", "tracking_uri", "trial_run_id"]

"""Hyperparameter search that trains many trials in lock-step on one device."""

"""Runs a user's own training function, an Optuna objective or a Tune trainable, in a process beside the worker."""

"""Samplers and pruners, and the copy of the Optuna study that they work on."""

"""Trains networks in lock-step: cohorts, their data and schedules, the choice of an engine, and the heads."""

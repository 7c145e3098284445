"""Summaries of stored studies. Reading one imports neither torch nor Ray."""

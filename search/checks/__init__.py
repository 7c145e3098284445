"""Checks a spec against its model and its data, before Ray starts. A user's code runs in a process of its own."""

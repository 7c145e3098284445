"""Data sets: the built-in ones and the readers of users' files. Nothing here imports torch."""

"""Turns a failure of the user's code into a message that names the line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from paceline.models.errors import InputError


def describe(error: BaseException) -> str:
    """The error, and the last line of the user's own files that it passed through."""
    lines = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("_paceline_")
    ]
    return f"{type(error).__name__}: {error}{lines[-1] if lines else ''}"


@contextmanager
def blame(what: str, kind: type[InputError] = InputError) -> Iterator[None]:
    """What the user's code prints goes to standard error, since standard output may be JSON or predictions."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except SystemExit as error:
        advice = 'put the script\'s own work under `if __name__ == "__main__":`'
        raise InputError(f"model: {what}: {describe(error)}; {advice}") from error
    except Exception as error:
        raise kind(f"model: {what}: {describe(error)}") from error

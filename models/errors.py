"""The error for input that the user can correct, and the wording of errors."""

import textwrap
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Says what was wrong, where, and what to do. Shown without a traceback."""


class Unbuildable(InputError):
    """These settings make no network that can train, though others may."""


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    close = get_close_matches(name.lower(), names, n=1)
    return f"did you mean {close[0]}?" if close else f"expected one of {', '.join(names)}"


def one_line(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 240, placeholder=" ...")

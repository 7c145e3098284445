"""The error that ends a study, and the hiding of passwords in what is shown or stored."""

import re

from paceline.models.errors import InputError


class Conflict(InputError):
    """The request is sound, but the stored study does not allow it."""


class StudyFailed(Exception):
    """The study cannot go on. The message is its reason."""


def redact(text: str) -> str:
    """Hides the passwords of any addresses in a text."""
    text = re.sub(r"(://[^/\s:@]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)\b(password|token|secret)=[^\s&'\"]+", r"\1=***", text)

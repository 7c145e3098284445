"""Safetensors files that hold their own SHA-256, so that damage is noticed. Any reader of that format can open them."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.models.engine import State

BLANK = b"-" * 64  # stands in the checksum's place while it is computed


def dumps(state: State, metadata: dict[str, str] | None = None) -> bytes:
    from safetensors.torch import save

    content = save(state, {**(metadata or {}), "sha256": BLANK.decode()})
    return content.replace(BLANK, hashlib.sha256(content).hexdigest().encode(), 1)


def loads(content: bytes | None) -> State | None:
    """None for a file that is missing or damaged."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(content) if content and intact(content) else None
    except SafetensorError:
        return None


def metadata(content: bytes) -> dict[str, str]:
    """Of a file that is intact."""
    return _header(content).get("__metadata__", {})


def intact(content: bytes | None) -> bool:
    """A file of release 0.1.0 has no checksum, and passes if its header can be read."""
    try:
        header = _header(content or b"")
        about = header.pop("__metadata__", {})
        if about.keys() <= {"member"}:
            return all("data_offsets" in entry for entry in header.values())
        stored = about["sha256"]
    except ValueError, KeyError, TypeError, AttributeError:
        return False
    return content is not None and hashlib.sha256(content.replace(stored.encode(), BLANK, 1)).hexdigest() == stored


def _header(content: bytes) -> dict[str, Any]:
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])

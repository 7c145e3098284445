"""Nested lists and mappings, as JSON has them."""

from collections.abc import Callable
from typing import Any


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy in which each leaf of that kind has been through `change`."""
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value

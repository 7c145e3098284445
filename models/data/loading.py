"""The way in to all data."""

from collections.abc import Callable

from paceline.models.data import builtin
from paceline.models.data.dataset import Dataset, Split
from paceline.models.data.source import Source


def load(source: Source) -> tuple[Dataset, Callable[[], Split]]:
    """The rows that a search may see, and a function that gives the test split."""
    assert isinstance(source, str)
    return {"digits": builtin.digits, "usps": builtin.usps, "mnist": builtin.mnist}[source]()

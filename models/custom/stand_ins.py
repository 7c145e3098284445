"""Tensors that have the shape of images, and carry their real values as maps (see `engines.simd`).

Most time between convolutions goes to passes over memory. So batch norm, and what follows it, wait until their result
is needed, and then take one pass together.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.models import torch_internals
from paceline.models.engines.simd import functions
from paceline.models.engines.simd.norm import NOTHING, SILU
from paceline.models.engines.simd.windows import Window

_VALUES = "paceline_values"  # the attribute that makes a tensor a stand-in
_BLANK = torch.tensor(torch.nan)  # so that the check against the plain module notices any use of a stand-in itself


@dataclass(frozen=True)
class Pending:
    """Maps, and what is still to be done to them in this order. Without `norm`, that is a rectifier alone."""

    maps: Tensor
    norm: tuple[Tensor, Tensor, functions.Statistics] | None = None  # after gamma and beta
    addend: Tensor | None = None
    activation: int = NOTHING

    @property
    def can_pool_first(self) -> bool:
        """Whether the work keeps or reverses the order of each map's values, which then tells the winners."""
        return self.addend is None and self.activation != SILU

    def compute(self, pooling: Window | None = None) -> Tensor:
        if self.norm is None:
            return (functions.MaxPool.apply(self.maps, pooling) if pooling else self.maps).relu()
        gamma, beta, found = self.norm
        return functions.Normalise.apply(self.maps, gamma, beta, self.addend, found, self.activation, pooling)


class Values:
    """Those of a stand-in: as maps, and once a call has needed that, as an ordinary tensor too."""

    def __init__(self, maps: Tensor | Pending, samples: int) -> None:
        self._maps, self._samples, self._learning = maps, samples, torch.is_grad_enabled()
        self.images: Tensor | None = None
        self._version = 0

    @property
    def pending(self) -> Pending | None:
        """If more can be added to it here."""
        return self._maps if isinstance(self._maps, Pending) and self._learning == torch.is_grad_enabled() else None

    def as_maps(self) -> Tensor:
        if isinstance(self._maps, Pending):
            with torch.set_grad_enabled(self._learning):
                self._maps = self._maps.compute()
        if self.images is not None and self._version != torch_internals.version(self.images):  # changed in place
            self._maps, self._version = functions.FromImages.apply(self.images), torch_internals.version(self.images)
        return self._maps

    def as_images(self, channels_last: bool) -> Tensor:
        """In the layout that was asked for first."""
        if self.images is None:
            with torch.set_grad_enabled(self._learning):
                self.images = functions.ToImages.apply(self.as_maps(), self._samples, channels_last)
            self._version = torch_internals.version(self.images)
        return self.images


def values_of(value: Any) -> Values | None:
    return vars(value).get(_VALUES) if type(value) is Tensor else None


def pending_of(value: Any) -> Pending | None:
    return own.pending if (own := values_of(value)) else None


def maps_of(x: Tensor) -> Tensor:
    return own.as_maps() if (own := values_of(x)) else functions.FromImages.apply(x)


def ordinary(value: Any, channels_last: bool) -> Any:
    if type(value) in (list, tuple):
        return type(value)(ordinary(item, channels_last) for item in value)
    return own.as_images(channels_last) if (own := values_of(value)) else value


def stand_in(maps: Tensor | Pending, like: Tensor, in_place: bool = False) -> Tensor:
    _, height, width, channels, _ = (maps.maps if isinstance(maps, Pending) else maps).shape
    blank = like if in_place else _BLANK.expand(len(like), channels, height, width)
    setattr(blank, _VALUES, Values(maps, len(like)))
    return blank

"""A network's convolutional layers as a list of blocks, and the way through them that the engines' kernels take.

Each block takes the maps that the one before it gives. Weights are named as in the plain module.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

NORM_EPSILON, NORM_MOMENTUM = 1e-5, 0.1  # the defaults of torch's batch norm


@dataclass(frozen=True)
class Unit:
    """A same-size convolution, batch norm, and a rectifier or maxout. Dropout or shortcuts may follow."""

    conv: str
    norm: str
    channels: int  # that it takes
    width: int  # and gives
    size: int  # of its filters
    area: int  # pixels of one map
    pieces: int = 1  # 2 for maxout
    bias: bool = False
    dropout: int | None = None  # the number of its mask
    skip: int | None = None  # the unit whose input it adds
    gate: int | None = None  # the number of the gates by which it also adds the images


@dataclass(frozen=True)
class Pool:
    """The maximum of 2x2 pixels."""


@dataclass(frozen=True)
class Drop:
    """Dropout that does not follow a unit."""

    dropout: int
    width: int


type Block = Unit | Pool | Drop


def units(blocks: tuple[Block, ...]) -> list[Unit]:
    return [block for block in blocks if isinstance(block, Unit)]


class Walk[Maps](ABC):
    """Both passes. An engine says how a block is computed, and keeps what that block's backward pass needs."""

    def __init__(self, blocks: tuple[Block, ...]) -> None:
        self.blocks = blocks
        self._skipped = {unit.skip for unit in units(blocks)}

    def through(self, h: Maps) -> Maps:
        kept: dict[int | None, Maps] = {}
        for index, block in enumerate(self.blocks):
            if index in self._skipped:
                kept[index] = h
            h = self.block(index, h, kept.pop(block.skip, None) if isinstance(block, Unit) else None)
        return h

    def back(self, grad: Maps) -> None:
        """From the gradient of the last training pass's result."""
        waiting: dict[int, Maps] = {}
        for index, block in reversed([*enumerate(self.blocks)]):
            if isinstance(block, Unit) and block.skip is not None:
                waiting[block.skip] = grad
            grad = self.block_backward(index, grad, waiting.pop(index, None))

    @abstractmethod
    def block(self, index: int, h: Maps, skipped: Maps | None) -> Maps: ...

    @abstractmethod
    def block_backward(self, index: int, grad: Maps, addend: Maps | None) -> Maps:
        """The gradient of the block's input, plus `addend`. Nobody reads that of block 0."""

"""Finds the blocks that a user's module begins with, from the calls of one pass, and runs the module without them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.custom import dropout
from paceline.models.custom.trace import METADATA, call_name, leaves
from paceline.models.engines.blocks import NORM_EPSILON, NORM_MOMENTUM, Block, Drop, Pool, Unit


@dataclass(frozen=True)
class Leading:
    blocks: tuple[Block, ...]
    shapes: tuple[tuple[int, ...], ...]  # of one row, after each of the calls that the blocks stand for


@dataclass(frozen=True)
class _Call:
    """One that depends on the input. It gives the value after its own place; value 0 is the input."""

    name: str
    values: tuple[int, ...]  # that it takes
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    shape: tuple[int, ...]

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.arguments[place] if place < len(self.arguments) else self.options.get(name, default)

    def has(self, place: int, name: str, default: Any, *allowed: Any) -> bool:
        value = self.argument(place, name, default)
        return (set(value) if isinstance(value, tuple | list) else {value}) in [{one} for one in allowed]


class _Recorder(dropout.Masked):
    def __init__(self, x: Tensor) -> None:
        super().__init__(lambda *_: None)
        self.calls: list[_Call] = []
        self._values, self._alive = {id(x): 0}, [x]

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if (name := call_name(func)) not in METADATA:
            self._note(name.removesuffix("_"), args, kwargs, result)
        return result

    def _drop(self, x: Tensor, shape: tuple[int, ...], rate: float, inplace: bool = False) -> Tensor:
        result = x if inplace else x.clone()
        self._note("dropout" if shape == x.shape else "", (x, next(self._numbers)), {}, result)
        return result

    def _note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if values := tuple(self._values[id(leaf)] for leaf in leaves((args, kwargs)) if id(leaf) in self._values):
            self.calls.append(_Call(name, values, args, kwargs, tuple(getattr(result, "shape", ())[1:])))
            self._alive += (made := [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)])
            self._values |= dict.fromkeys(map(id, made), len(self.calls))


def find(module: nn.Module, x: Tensor) -> Leading | None:
    """None unless the blocks take in every convolution, and the rest needs only their result. `module` is spent."""
    with torch.no_grad(), _Recorder(x) as recorder:
        module.train()(x)
    calls, owners = (
        recorder.calls,
        {id(weight): name for name, weight in module.named_parameters() if weight.requires_grad},
    )
    blocks: list[Block] = []
    inputs: dict[int, int] = {}  # the unit that takes each value
    done = 0
    while done < len(calls):
        # These calls, each of which takes the value of the one before it and no other.
        chain = [call.name if call.values == (done + n,) else "" for n, call in enumerate(calls[done : done + 4])]
        call, last = calls[done], blocks[-1] if blocks else None
        open_unit = last if isinstance(last, Unit) and last.dropout is None and last.skip is None else None
        pooled = chain == ["conv2d", "batch_norm", "max_pool2d", "relu"] and _halves(calls[done + 2])
        if (pooled or chain[:3] == ["conv2d", "batch_norm", "relu"]) and (unit := _unit(call, calls[done + 1], owners)):
            inputs[done] = len(blocks)
            blocks += [unit, Pool()] if pooled else [unit]  # the two commute
            done += 2 + pooled
        elif last and chain[0] == "max_pool2d" and _halves(call):
            blocks.append(Pool())
        elif open_unit and chain[0] == "dropout":
            blocks[-1] = replace(open_unit, dropout=call.arguments[1])
        elif last and chain[0] == "dropout":
            blocks.append(Drop(call.arguments[1], call.shape[0]))
        elif open_unit and (earlier := _added(calls, done)) in inputs:
            blocks[-1] = replace(open_unit, skip=inputs.pop(earlier))
        else:
            break
        done += 1
    rest = calls[done:]
    if not blocks or any(call.name.startswith("conv") or min(call.values) < done for call in rest):
        return None
    return Leading(tuple(blocks), tuple(call.shape for call in calls[:done]))


def _added(calls: list[_Call], latest: int) -> int:
    """The value that the next call adds to the latest one, if both have one shape. Otherwise -1."""
    call = calls[latest]
    plain = call.name == "add" and len(call.arguments) == len(call.values) == 2 and not call.options
    return (
        min(call.values)
        if plain and max(call.values) == latest and call.arguments[0].shape == call.arguments[1].shape
        else -1
    )


def _halves(pool: _Call) -> bool:
    fixed = pool.has(3, "padding", 0, 0) and pool.has(4, "dilation", 1, 1) and pool.has(5, "ceil_mode", False, False)
    return fixed and pool.has(1, "kernel_size", None, 2) and pool.has(2, "stride", None, 2, None)


def _unit(conv: _Call, norm: _Call, owners: dict[int, str]) -> Unit | None:
    """Takes its weights out of `owners`, since the kernels cannot share one between units."""
    weight, bias = conv.argument(1, "weight"), conv.argument(2, "bias")
    (width, channels, size, other), affine = weight.shape, (norm.argument(3, "weight"), norm.argument(4, "bias"))
    names = [owners.pop(id(own), "") for own in (weight, *affine, *[bias] * (bias is not None))]
    first, second = (name.rpartition(".")[0] for name in names[:2])
    expected = [f"{first}.weight", f"{second}.weight", f"{second}.bias", f"{first}.bias"]
    covered = (
        names == expected[: len(names)]
        and size == other
        and size % 2
        and conv.has(4, "padding", 0, size // 2, "same")
        and all(conv.has(place, name, 1, 1) for place, name in ((3, "stride"), (5, "dilation"), (6, "groups")))
        and norm.argument(1, "running_mean") is not None
        and norm.has(5, "training", False, True)
        and norm.has(6, "momentum", NORM_MOMENTUM, NORM_MOMENTUM)
        and norm.has(7, "eps", NORM_EPSILON, NORM_EPSILON)
    )
    area = conv.shape[-2] * conv.shape[-1]
    return Unit(first, second, channels, width, size, area, bias=bias is not None) if covered else None


class Skipping(dropout.Masked):
    """Serves one forward pass on `x`, in which the leading calls give blanks, and later ones get `maps` for those."""

    def __init__(self, source: dropout.Masks, leading: Leading, x: Tensor, maps: Tensor) -> None:
        super().__init__(source)
        self._shapes, self._maps, self._blanks = [*leading.shapes], maps, {id(x): x}

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if call_name(func) in METADATA or not any(id(leaf) in self._blanks for leaf in leaves((args, kwargs))):
            return func(*args, **kwargs)
        if self._shapes:
            return self._blank()
        return func(*self._filled(args), **{key: self._filled(value) for key, value in kwargs.items()})

    def _drop(self, x: Tensor, shape: tuple[int, ...], rate: float, inplace: bool = False) -> Tensor:
        if not (self._shapes and id(x) in self._blanks):
            return super()._drop(x, shape, rate, inplace)
        next(self._numbers)
        return self._blank()

    def _blank(self) -> Tensor:
        blank = torch.empty((), device=self._maps.device).expand(len(self._maps), *self._shapes.pop(0))
        return self._blanks.setdefault(id(blank), blank)

    def _filled(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._filled, value))
        return self._maps if id(value) in self._blanks else value

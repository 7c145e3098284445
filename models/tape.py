"""A CUDA graph's counterpart on a CPU: a step's operators are recorded once, and from then on called directly.

That leaves out Python, autograd, `vmap` and most views, which in a small network take longer than the arithmetic.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from paceline.models.torch_internals import OperatorMode, changes_values

aten = torch.ops.aten
_RESIZING = {aten.resize_, aten.resize_as_, aten.set_}
_recording: ContextVar[_Recorder | None] = ContextVar("recording", default=None)


class Tape:
    """Takes the same step again and again: once to fill its caches, once while recording it, and then by replaying.

    The step must keep its state in tensors that it changes in place. One that is seen to do anything else, or whose
    course depends on its values, is taken for real every time.
    """

    REAL_STEPS = 2

    def __init__(self) -> None:
        self._steps = 0
        self.replay: Callable[[], object] | None = None

    def run(self, step: Callable[[], object]) -> None:
        self._steps += 1
        if self._steps != self.REAL_STEPS:
            (self.replay or step)()
            return
        with _Recorder() as recorder, _recording.set(recorder):
            step()
        self.replay = recorder.program()


def one_operator[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For a function that reaches tensors' memory past PyTorch, as through NumPy. A tape replays its call whole."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (recorder := _recording.get()):
            return function(*args, **kwargs)
        with _recording.set(None):
            return recorder.call(function, args, kwargs, needed=True)

    return call


class _Variable(NamedTuple):
    """Holds the tensor with which the step made a piece of memory. Any other tensor on that memory is a view of it."""

    name: str
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class _Recorder(OperatorMode):
    """Writes a line of Python for each operator. Memory that the step did not make itself is a constant there."""

    def __init__(self) -> None:
        super().__init__()
        self._variables: WeakKeyDictionary[UntypedStorage, _Variable] = WeakKeyDictionary()
        self._constants: dict[str, Any] = {"view": torch.as_strided}
        self._lines: list[str] = []
        self._last_uses: dict[str, int] = {}  # the line, by variable
        self._faithful = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _recording.get() is not self:
            return func(*args, **kwargs or {})
        if func is aten.lift_fresh.default:  # data from Python, which the step may go on to change
            func, args = aten.clone.default, (args[0],)
        result = self.call(func, args, kwargs or {}, changes_values(func))
        self._faithful &= not _depends_on_values(func, args, result) and func.overloadpacket not in _RESIZING
        return result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], needed: bool) -> Any:
        """A call that is not `needed`, and returns only views, is left out."""
        given = [*_tensors((args, [*kwargs.values()]))]
        self._faithful &= all(map(_is_ordinary, given))
        if not self._faithful:
            return function(*args, **kwargs)
        texts = [*map(self._text, args), *(f"{name}={self._text(value)}" for name, value in kwargs.items())]
        result = function(*args, **kwargs)
        known, count = [tensor.untyped_storage() for tensor in given], len(self._last_uses)
        targets = self._targets(result, known)
        if needed or result is None or len(self._last_uses) > count:
            self._lines.append(f"{targets} = {self._constant(function)}({', '.join(texts)})")
        return result

    def program(self) -> Callable[[], object] | None:
        """None if a replay would not do what the step does, as when a tensor that it made has outlived it."""
        if not self._faithful or self._variables:
            return None
        lines = [[line] for line in [*self._lines, "pass"]]
        for name, number in self._last_uses.items():  # freed memory serves again while it is still in the cache
            lines[number].append(f"del {name}")
        exec("\n    ".join(["def replay():", *map("; ".join, lines)]), self._constants)
        return self._constants.pop("replay")

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _text(self, value: Any) -> str:
        if type(value) in (list, tuple) and next(_tensors(value), None) is not None:
            return f"[{', '.join(map(self._text, value))}]"
        if not isinstance(value, Tensor):
            return self._constant(value)
        if not (variable := self._variables.get(value.untyped_storage())):
            return self._constant(value.detach())
        self._faithful &= value.dtype == variable.dtype
        self._last_uses[variable.name], geometry = len(self._lines), _geometry(value)
        return variable.name if geometry == variable.geometry else f"view({variable.name}, {str(geometry)[1:]}"

    def _targets(self, result: Any, known: list[UntypedStorage]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._targets(part, known) for part in result)}]"
        if not isinstance(result, Tensor):
            return "_"
        self._faithful &= _is_ordinary(result)
        if not self._faithful or (memory := result.untyped_storage()) in known or memory in self._variables:
            return "_"
        self._variables[memory] = _Variable(name := f"t{len(self._last_uses)}", result.dtype, _geometry(result))
        self._last_uses[name] = len(self._lines)
        return name


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from _tensors(item)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its geometry says all about how it reads its memory."""
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and dense and not (tensor.is_conj() or tensor.is_neg())


def _depends_on_values(operator: Any, args: Any, result: Any) -> bool:
    """Whether they reach the caller as a number, or as a shape."""
    if operator is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    number = isinstance(result, int | float | complex) and operator is not aten.is_same_size.default
    return number or torch.Tag.dynamic_output_shape in operator.tags

"""Watches a module on a few made-up rows, to learn what it computes and whether that can be replayed."""

import hashlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from logging import Logger
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models import torch_internals
from paceline.models.custom import effects
from paceline.models.custom.dropout import Masked
from paceline.models.custom.generators import positions, seeded
from paceline.models.data.dataset import AS_IS, Schema
from paceline.models.device import MODULE_ATTRIBUTES

ROWS = 8
PLAIN = (bool, int, float, str, slice, torch.dtype, type(None))
HOST_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
METADATA = {"size", "dim", "numel", "__len__", "is_floating_point", "shape", "ndim", "dtype", "device", "is_cuda"}


@dataclass(frozen=True)
class Trace:
    digest: str  # of all that the module does, except its dropout rates
    outcome: str  # of the first weights, and of the loss and the gradients that they give
    rates: tuple[float, ...]  # of each dropout in a training pass, in order
    calls: frozenset[str]
    parameters: int
    activations: int  # values computed per row
    recomputes: bool  # the backward pass runs layers again, as gradient checkpointing does
    obstacle: str | None  # why every member needs its own module, run by Python at every step
    replayable: bool  # it has no obstacle, and its Python does nothing that a tape would miss


def sample(schema: Schema, rows: int = ROWS) -> tuple[Tensor, Tensor]:
    """Inputs and targets. Every class appears, if there are enough rows."""
    generator = torch.Generator().manual_seed(0)
    x = (torch.rand if schema.normalise == AS_IS else torch.randn)(rows, *schema.input_shape, generator=generator)
    if schema.normalise == AS_IS and schema.highest:  # the first row shows whether an embedding is large enough
        x[0] = 1
        x = (x * torch.tensor(schema.highest)).round()
    if schema.regression:
        return x, torch.rand(rows, schema.targets, generator=generator) + 0.5
    if schema.multilabel:
        return x, (torch.arange(rows)[:, None] + torch.arange(schema.outputs)) % 2
    return x, torch.arange(rows) % schema.outputs


def call_name(func: Any) -> str:
    """Of a function that reaches a mode, or of the attribute that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


class _Recorder(Masked):
    def __init__(self) -> None:
        super().__init__(self._note_rate)
        self.checkpointed = False
        self.rates: list[float] = []
        self.log: list[tuple[str, list[Any]]] = []
        self.made: dict[int, Tensor] = {}

    def _note_rate(self, number: int, shape: tuple[int, int], rate: float) -> None:
        self.rates.append(rate)
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        self.checkpointed |= "torch.utils.checkpoint" in callers

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.log.append((getattr(func, "__name__", ""), [self._describe(leaf) for leaf in leaves((args, kwargs))]))
        result = func(*args, **kwargs)
        self.made |= {id(leaf): leaf for leaf in leaves(result) if isinstance(leaf, Tensor)}
        return result

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if isinstance(value, PLAIN) else type(value).__name__
        if isinstance(value, nn.Parameter) or id(value) in self.made:
            return value.shape, value.requires_grad
        return value.shape, f"{value.detach().abs().double().nan_to_num(0, 0, 0).sum():.9g}"  # a constant


def _held(value: Any, seen: set[int]) -> Iterator[Any]:
    """Its leaves, and those of the helper objects among them, such as a schedule."""
    for leaf in leaves(value):
        yield leaf
        if not isinstance(leaf, (*PLAIN, Tensor, nn.Module, type, ModuleType, Logger)) and id(leaf) not in seen:
            seen.add(id(leaf))
            yield from _held(dict(getattr(leaf, "__dict__", {})), seen)


def _memory(module: nn.Module) -> dict[str, Any]:
    """What the module keeps outside its `state_dict`, or could keep by replacing a buffer."""
    memory = {}
    for path, part in module.named_modules():
        own = {name: value for name, value in vars(part).items() if name not in MODULE_ATTRIBUTES}
        for name, value in (own | dict(part.named_buffers(recurse=False))).items():
            saved = name not in own and name not in torch_internals.unsaved_buffers(part)
            memory[f"{path}.{name}".lstrip(".")] = [
                (id(leaf), saved or torch_internals.version(leaf), leaf) if isinstance(leaf, Tensor) else leaf
                for leaf in _held(value, set())
                if isinstance(leaf, (*PLAIN, Tensor))
            ]
    return memory


def trace(module: nn.Module, schema: Schema, loss: Callable[[Tensor, Tensor], Tensor]) -> Trace:
    """`module` is spent afterwards."""
    x, y = sample(schema)
    training, evaluation, reruns = _Recorder(), _Recorder(), []
    with seeded(0), torch.enable_grad():
        memory, start = _memory(module), positions()
        with effects.watched() as forward, training:
            value = loss(module.train()(x), y)
        changed = [name for name, kept in _memory(module).items() if kept != memory.get(name)]
        with (
            nn.modules.module.register_module_forward_pre_hook(lambda part, _: reruns.append(part)),
            effects.watched() as backward,
        ):
            value.backward()
        module.eval()
        with torch.no_grad(), evaluation:
            module(x)
        drew = positions() != start
    calls = frozenset(name for name, _ in training.log + evaluation.log)
    recomputes = bool(reruns) or training.checkpointed
    obstacles = {
        "it reads a tensor's value in Python, by .item() or an `if`": calls & HOST_READS,
        "it draws random numbers other than dropout masks": drew,
        "it applies dropout in evaluation too": any(evaluation.rates),
        f"its forward pass changes {', '.join(changed[:3])}": changed,
        "its backward pass runs layers again": recomputes,
    }
    obstacle = next((reason for reason, found in obstacles.items() if found), None)
    replayable = not (obstacle or forward or backward)
    weights = [weight.detach() for weight in module.parameters()]
    gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
    layout = [(name, weight.shape, weight.requires_grad) for name, weight in module.named_parameters()]
    return Trace(
        hashlib.sha256(
            repr((layout, training.log, evaluation.log, len(training.rates), obstacle, replayable)).encode()
        ).hexdigest(),
        repr([value.item(), *(float(part.double().abs().sum()) for part in (*weights, *gradients))]),
        tuple(training.rates),
        calls,
        sum(weight.numel() for weight in module.parameters()),
        sum(tensor.numel() for tensor in training.made.values()) // ROWS,
        recomputes,
        obstacle,
        replayable,
    )

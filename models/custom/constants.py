"""Brings tensors that a user's code keeps outside its module, such as a loss's class weights, to the batch's device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from paceline.models import torch_internals

# By original: its version and its copy. A CUDA graph can read a copy for as long as the original lives.
_COPIES = WeakTensorKeyDictionary()


def brought_to(device: torch.device) -> AbstractContextManager[Any]:
    return _Bringing(device) if torch.cuda.is_initialized() else nullcontext()


class _Bringing(TorchFunctionMode):
    """Moves tensors only for a call that has failed, since some functions want an argument on the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            copies: list[tuple[Tensor, int]] = []
            args, kwargs = self._bring((args, kwargs or {}), copies)
            if not copies:
                raise
            result = func(*args, **kwargs)
            if any(torch_internals.version(copy) != version for copy, version in copies):
                raise  # the call changes that tensor, and the original would never know
            return result

    def _bring(self, value: Any, copies: list[tuple[Tensor, int]]) -> Any:
        if isinstance(value, dict):
            return {key: self._bring(item, copies) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._bring(item, copies) for item in value)
        if not isinstance(value, Tensor) or value.device.type == self._device.type:
            return value
        version, copy = _COPIES.get(value, (None, None))
        if version != torch_internals.version(value) or value.requires_grad:
            copy = value.to(self._device)
            if not value.requires_grad:
                _COPIES[value] = torch_internals.version(value), copy
        copies.append((copy, torch_internals.version(copy)))
        return copy

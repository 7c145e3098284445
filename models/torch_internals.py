"""Every use of PyTorch's private names. `tests/test_private_names.py` fails plainly when one of them moves."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Sees each operator that reaches a kernel, beneath autograd and `vmap`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or its first call would import the compiler, which takes seconds."""
        return False


def changes_values(operator: Any) -> bool:
    """Whether it writes to its arguments' memory, by its own account."""
    return operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags


def version(tensor: Tensor) -> int:
    """Rises whenever the tensor is changed in place."""
    return tensor._version


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of its own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def load_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Of the module's own version. A plain dictionary would pass for an older one, which some modules refuse."""
    own: Any = module.state_dict()
    own.clear()  # which leaves its `_metadata`
    own.update(state)
    module.load_state_dict(own)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()

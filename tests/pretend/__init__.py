"""A pretend CUDA device, on which the GPU's branches run on any machine.

Its tensors live on the CPU but report `cuda`. It refuses what a real card refuses: mixed devices, a read by the host
during a capture, a stream that is not joined, a replay on freed memory. Triton's kernels run in its interpreter.
It shows nothing of speed, of races between threads, or of what cuBLAS and cuDNN compute.
"""

import dataclasses
import os
import warnings
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch

from paceline.models import device, masks
from paceline.models.engines import graphs, stack
from tests.pretend.card import Card, Graph, Stream
from tests.pretend.modes import Functions, Operators


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator()


@contextmanager
def pretend_gpu(large_tiles=True, **properties):
    """Yields the `Card`. Triton must not have been imported before TRITON_INTERPRET was set."""
    card = Card(**properties)
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: card.capture is not None,
        "get_device_name": lambda *_: "a pretend GPU",
        "get_device_capability": lambda *_: card.capability,
        "get_device_properties": lambda *_: SimpleNamespace(
            multi_processor_count=card.multiprocessors, total_memory=card.memory
        ),
        "mem_get_info": lambda *_: (card.memory, card.memory),
        "max_memory_reserved": lambda *_: 0,
        "default_generators": [torch.Generator()],
        "empty_cache": lambda: None,
        "synchronize": lambda *_: card.wait("synchronize"),
        "get_sync_debug_mode": lambda: card.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", mode),
        "Stream": lambda: Stream(card),
        "current_stream": lambda *_: card.stream,
        "stream": card.on_stream,
        "CUDAGraph": lambda: Graph(card),
        "graph": lambda graph, stream, **_: graph.capturing(stream),
    }
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **cuda))
        patches.enter_context(patch.object(torch.backends.cuda, "is_built", lambda: True))
        patches.enter_context(patch.object(torch._C, "_cuda_clearCublasWorkspaces", card.workspaces.clear, create=True))
        patches.enter_context(patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: None))
        patches.enter_context(patch.object(torch, "Generator", _Generator))
        patches.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", torch.backends.cuda.matmul.allow_tf32)
        if find_spec("triton"):
            _interpret(card, patches, large_tiles)
        for remembered in (device.triton_obstacle, stack._update_kernel, graphs._streams, masks.multipliers):
            remembered.cache_clear()
            patches.callback(remembered.cache_clear)
        patches.enter_context(Functions(card))
        patches.enter_context(Operators(card))
        yield card


def _interpret(card, patches, large_tiles):
    assert os.environ.get("TRITON_INTERPRET") == "1"
    from triton.runtime import driver, interpreter

    from paceline.models.engines.fused import activation, convolution, pooling
    from paceline.models.engines.fused import update as update_kernel

    run, builder = interpreter.InterpretedFunction.run, interpreter.interpreter_builder

    def quietly(*arguments, **options):
        with warnings.catch_warnings(action="ignore"):  # NumPy's, about members that are NaN
            run(*arguments, **options)

    def launch(kernel, *arguments, **options):
        card.launch(lambda *values: quietly(kernel, *values, **options), arguments)

    patches.enter_context(patch.object(interpreter.InterpretedFunction, "run", launch))
    # These checks take half of the interpreter's time and report only in debug mode. The masks overflow on purpose.
    patches.enter_context(
        patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    )
    patches.enter_context(patch.object(driver, "_active", SimpleNamespace(get_current_target=lambda: None)))
    if large_tiles:  # the interpreter runs one program at a time, so it is quick only with few
        patches.enter_context(patch.multiple(convolution, PIXELS=2048, CHUNK=8192))
        patches.enter_context(patch.multiple(activation, ELEMENTS=2**15))
        patches.enter_context(patch.multiple(pooling, ELEMENTS=2**15))
        patches.enter_context(patch.multiple(update_kernel, ELEMENTS=2**15))
    else:
        patches.enter_context(patch.multiple(convolution, CHUNK=128))  # so that small batches span several programs too


_FOR_GOOD = ExitStack()


def install():
    """For a Ray worker, as its `worker_process_setup_hook`."""
    _FOR_GOOD.enter_context(pretend_gpu())

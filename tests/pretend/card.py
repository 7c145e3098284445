"""The pretend device's state: which memory is its own, its streams, and its graphs."""

import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

POOLED_STREAMS = 32  # torch hands out this many in turn


def memory(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_card(tensor):
    return not torch.nn.parameter.is_lazy(tensor) and hasattr(memory(tensor), "on_card")


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@contextmanager
def unwatched():
    with torch._C.DisableTorchFunction(), no_dispatch(), torch.no_grad():
        yield


class _Workspace:
    """cuBLAS's scratch memory for one stream, as torch keeps it with TORCH_CUBLAS_WORKSPACE_CACHE."""


class Card:
    def __init__(self, capability=(9, 0), multiprocessors=1, memory=2**34):
        self.capability, self.multiprocessors, self.memory = capability, multiprocessors, memory
        self.streams_made = -1
        self.stream = Stream(self)
        self.capture = None  # the graph that is recording
        self.sync_debug_mode = 0
        self.workspaces = {}  # by stream number
        self.broken = False  # as after an illegal memory access, from which CUDA never recovers
        self.launches = self.replays = 0

    def wait(self, cause):
        if self.broken:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        if self.capture:
            raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        if self.sync_debug_mode == "error" and cause != "synchronize":
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def use_workspace(self):
        workspace = self.workspaces.setdefault(self.stream.number, _Workspace())
        if self.capture:
            self.capture.borrow(workspace)

    def launch(self, kernel, arguments):
        with unwatched():
            if not all(map(on_card, tensors(arguments))):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            self.launches += 1
            if self.capture:
                self.capture.note(arguments)
                self.capture.record(kernel, arguments, {}, None)
            else:
                kernel(*arguments)


class Stream:
    def __init__(self, card):
        self._card, self.number = card, card.streams_made % POOLED_STREAMS if card.streams_made >= 0 else None
        card.streams_made += 1

    def wait_stream(self, other):
        if (graph := self._card.capture) and other.number in graph.streams:
            graph.streams.add(self.number)
            if other.number in graph.unjoined:
                graph.unjoined = graph.unjoined - {other.number} | {self.number}


class Graph:
    """Holds the memory that it allocates. Like a real graph, it knows all other memory only by its address."""

    def __init__(self, card):
        self._card, self._stream, self._steps = card, None, []
        self._owned, self._borrowed = {}, {}
        self.streams, self.unjoined = set(), set()

    def __del__(self):
        if self._stream:
            self._card.workspaces.pop(self._stream.number, None)

    @contextmanager
    def capturing(self, stream):
        self._stream, self.streams, self._card.capture = stream, {stream.number}, self
        self._earlier_workspaces = {id(workspace) for workspace in self._card.workspaces.values()}
        try:
            with self._card.on_stream(stream):
                yield
        finally:
            self._card.capture = None
        if self.unjoined - {stream.number}:
            raise torch.AcceleratorError("CUDA error: capturing stream has unjoined work")

    def borrow(self, workspace):
        if id(workspace) in self._earlier_workspaces:
            self._borrowed[id(workspace)] = weakref.ref(workspace)
        else:  # it lies in this graph's pool, and lasts as long as the graph does
            self._owned[id(workspace)] = workspace

    def note(self, inputs):
        if self._card.stream.number not in self.streams:
            raise torch.AcceleratorError("CUDA error: this stream's work is not part of the capture")
        self.unjoined.add(self._card.stream.number)
        for storage in map(memory, filter(on_card, tensors(inputs))):
            if id(storage) not in self._owned and id(storage) not in self._borrowed:
                self._borrowed[id(storage)] = weakref.ref(storage)

    def record(self, call, arguments, options, result):
        for storage in map(memory, tensors(result)):
            if id(storage) not in self._borrowed:
                self._owned[id(storage)] = storage
        self._steps.append((call, *tree_map_only(Tensor, _by_address, (arguments, options, tensors(result)))))

    def replay(self):
        if any(reference() is None for reference in self._borrowed.values()):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered (it had been freed)")
        self._card.replays += 1
        with unwatched():
            for call, arguments, options, outputs in self._steps:
                for output, value in zip(outputs, tensors(call(*arguments, **options)), strict=False):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)


def _by_address(tensor):
    """A view that does not keep the memory alive. A value on the host is fixed at the capture."""
    if not on_card(tensor):
        return tensor.clone()
    storage = memory(tensor)
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())

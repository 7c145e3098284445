"""CUDA graphs, and the streams that give one of them a parallel branch for each member."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from paceline.models import torch_internals

BRANCHES = 16


@cache
def _streams() -> list[torch.cuda.Stream]:
    """One to capture on, then the branches. They are made once, since torch hands out the same 32 again and again."""
    return [torch.cuda.Stream() for _ in range(1 + BRANCHES)]


class Graph:
    """Takes the same step again and again: at first for real, then by replaying a recording of it."""

    REAL_STEPS = 2

    def __init__(self) -> None:
        self._warm = False
        self._recording: torch.cuda.CUDAGraph | None = None

    def run(self, step: Callable[[], object]) -> None:
        if self._recording is not None:
            self._recording.replay()
        elif not self._warm:  # this compiles the kernels, and lets the libraries set themselves up
            gc.collect()
            torch.cuda.empty_cache()  # a stream cannot reuse what other streams, or a dropped graph, have freed
            _run_on(_streams()[:1], lambda _: step(), [0])
            self._warm = True
        else:
            with _no_waiting():
                _run_on(_streams()[:1], lambda _: step(), [0])
            self._recording = _record(step)


def fan_out(work: Callable[[int], object], slots: Iterable[int]) -> None:
    """Runs each slot's work on a branch. Autograd then runs each backward kernel on its forward kernel's branch.

    Tensors that cross streams must be made before this call and freed after it, or they would need `record_stream`.
    """
    _run_on(_streams()[1:], work, slots)


def _run_on(streams: list[torch.cuda.Stream], work: Callable[[int], object], slots: Iterable[int]) -> None:
    main = torch.cuda.current_stream()
    for stream in streams:
        stream.wait_stream(main)
    try:
        for slot in slots:
            with torch.cuda.stream(streams[slot % len(streams)]):
                work(slot)
    finally:
        for stream in streams:
            main.wait_stream(stream)


def _record(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Where torch keeps a cuBLAS workspace for each stream, destroying any graph frees one that others still replay on
    (pytorch#193402). With none kept before or after the capture, each graph has its own, in its own memory pool.
    """
    gc.collect()  # an old graph that was collected during the capture would void it
    graph, stream = torch.cuda.CUDAGraph(), _streams()[0]
    torch_internals.free_cublas_workspaces()
    try:
        # A capture that fails does not restore the current stream. Other threads may go on using CUDA.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    finally:
        torch_internals.free_cublas_workspaces()
    return graph


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raises where the host would wait for the GPU. A capture would too, but can leave CUDA unusable when it fails."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)

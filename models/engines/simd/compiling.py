"""Turns functions into kernels, which are compiled on first use and kept in Numba's cache on disk."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch

from paceline.models import masks

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(masks.__file__)]
_FOUNDATION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))

_INNER: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
allocating = numba.njit(**_INNER)
# These two can make no array, and so count no references, which takes two atomic operations for each array of a call.
helper = numba.njit(_nrt=False, **_INNER)
inlined = numba.njit(_nrt=False, forceinline=True, **_INNER)


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ += f"_{_FOUNDATION:x}_{parallel}"  # the cache knows a kernel by its name and its own file alone
    compiled = numba.njit(parallel=parallel, nogil=True, error_model="numpy", no_cfunc_wrapper=True)(twin)
    with suppress(RuntimeError):  # no cache folder is writable
        compiled.enable_caching()
    return compiled


@cache
def _threaded(serial: Any) -> Any:
    """The same kernel, with its `prange` shared among threads. Each sum is one thread's, so the result is the same."""
    return kernel(serial.py_func, parallel=True)


def launch(serial: Any, *arguments: Any) -> None:
    """Runs a kernel that has a `prange`, on as many threads as torch has."""
    (serial if torch.get_num_threads() == 1 else _threaded(serial))(*arguments)


def match_torch_threads() -> None:
    """Call before the first `launch`."""
    if (threads := torch.get_num_threads()) > 1:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # the two may share an OpenMP, which Numba's start sets to all cores

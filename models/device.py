"""Readies a process for training, and finds out what keeps its GPU from being used."""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.errors import one_line

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
REINSTALL = "`uv pip install --reinstall torch --torch-backend auto` installs the build that suits the driver"
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # those that torch itself gives every module


def prepare(gpu: bool, threads: int | None = None) -> torch.device:
    from threadpoolctl import threadpool_limits  # an exported model does without it

    if threads:
        torch.set_num_threads(threads)
    threadpool_limits(torch.get_num_threads(), "blas")  # NumPy's threads would spin on the other workers' cores
    if platform.libc_ver()[0] == "glibc":
        # By default each step's activations go back to the kernel, and fault in again page by page in the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
    if gpu:
        torch.backends.cuda.matmul.allow_tf32 = True  # float32 products on the tensor cores, like convolutions
    return torch.device("cuda" if gpu else "cpu")


@contextmanager
def without_denormals() -> Iterator[None]:
    """A confident network's gradients fall below float32's normal range, which some processors compute very slowly."""
    before = sys.float_info.min / 2 == 0  # torch has no getter
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


@contextmanager
def without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def gpu_obstacle() -> str | None:
    """Why PyTorch cannot compute on a GPU here, and what to do. `is_available` alone misses a card that is too old."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA; {REINSTALL}"
    try:
        ones = torch.ones(8, 8, device="cuda")
        (ones @ ones).sum().item()
    except Exception as error:
        return f"PyTorch cannot use the GPU ({one_line(error)}). Update NVIDIA's driver, or else {REINSTALL}"
    return None


@cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton's kernels cannot run on this GPU, and what to do."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs an NVIDIA GPU of compute capability 8.0 or more"
    if not find_spec("triton"):
        return "Triton is not installed; run `pip install triton`"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # compiles Triton's launcher, or finds it in the cache
    except Exception as error:
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            return "Triton needs a C compiler; install gcc or clang"
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            return f"Triton needs Python.h; install Python's headers (python{sysconfig.get_python_version()}-dev)"
        if "libcuda" in str(error):
            return "Triton cannot find libcuda.so.1; run ldconfig, or set TRITON_LIBCUDA_PATH to its folder"
        return f"Triton cannot build its launcher ({one_line(error)})"
    return None


def out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in text for sign in ("out of memory", "can't allocate memory", "alloc_failed")
    )


def move[M: nn.Module](module: M, device: torch.device) -> M:
    """`module.to(device)`, which alone would leave behind the tensors that are plain attributes."""

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device)
        if type(value) in (list, tuple):
            items = [moved(item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
        if type(value) is dict:
            value.update({key: moved(item) for key, item in value.items()})
        return value

    for part in module.to(device).modules():
        attributes = vars(part)
        attributes.update({name: moved(attributes[name]) for name in attributes.keys() - MODULE_ATTRIBUTES})
    return module

"""Compiles the kernels for a GPU that is not there. That changes Triton for good, so it needs a process of its own."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch

from paceline.models.engine import Batch
from tests.models.sresnet.lockstep import Alone, make_engine


@dataclass(frozen=True)
class Compiled:
    name: str
    key: str  # equal where Triton would compile once
    shared: int  # bytes of shared memory
    registers: int
    spilled: int  # bytes of stack
    ptx: str


def start():
    os.environ.pop("TRITON_INTERPRET", None)


def compile_launches(case, capability, evaluate=True):
    """Compiles the launches of a real step instead of running them.

    Of launches that differ only in the size of their maps, it takes the first.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from paceline.models.engines import stack
    from paceline.models.engines.fused import update as update_kernel

    # Triton keeps a kernel's target by the device's number.
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: capability, get_current_stream=id, get_current_target=lambda: target)
    )
    run, compiled = JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        variant = kernel, tuple(argument is None or argument is True for argument in arguments)
        if variant not in compiled:
            compiled[variant] = run(kernel, *arguments, grid=grid, warmup=True, **options)

    def update(*arguments):
        update_kernel.update(*arguments, stack.BETA2, stack.EPSILON)

    engine = make_engine(torch.float16, case, 2, "cpu")
    batch = Batch(*(torch.stack([column, column]) for column in Alone(case, 0).batch()))
    with patch.object(JITFunction, "run", compile_only), patch.object(stack, "_update", update):
        engine.step(batch)
        if evaluate:
            engine.predict(batch.x)
    return [_describe(kernel) for kernel in compiled.values()]


def _describe(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, kernel.hash, kernel.metadata.shared, registers, stack, kernel.asm["ptx"])

"""Two ways to exercise the kernels on a CPU. Each changes Triton for good, so each runs in a process of its own."""

import dataclasses
import os
import warnings
from types import SimpleNamespace

import torch

from paceline.models.engine import Batch
from tests.models.sresnet.lockstep import Alone, make_engine


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    from triton.runtime.interpreter import interpreter_builder

    from paceline.models.sresnet.kernels import convolution

    # These checks take half of the interpreter's time and report only in debug mode. The masks overflow on purpose.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    convolution.CHUNK = 128  # so that small batches also span several programs
    warnings.simplefilter("ignore")  # numpy's, about the member that is NaN


def start_compiler():
    os.environ.pop("TRITON_INTERPRET", None)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )


def compile_launches(case, evaluate):
    """Compiles the launches of a real step instead of running them. Returns (name, shared memory, PTX) for each.

    Of launches that differ only in the size of their maps, it takes the first.
    """
    from unittest.mock import patch

    from triton.runtime import JITFunction

    run, compiled = JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        variant = kernel, tuple(argument is None or argument is True for argument in arguments)
        if variant not in compiled:
            compiled[variant] = run(kernel, *arguments, grid=grid, warmup=True, **options)

    engine = make_engine(torch.float16, case, 2, "cpu")
    batch = Batch(*(torch.stack([column, column]) for column in Alone(case, 0).batch()))
    with patch.object(JITFunction, "run", compile_only):
        engine.step(batch)
        if evaluate:
            engine.predict(batch.x)
    return [(kernel.name, kernel.metadata.shared, kernel.asm["ptx"]) for kernel in compiled.values()]


def dropout_masks(keys, shape, keep):
    """The masks [K, B, H, W, width] that the activation kernel applies to a map of ones."""
    from paceline.models import masks
    from paceline.models.sresnet.kernels import activation

    slots, width = len(keys), shape[-1]
    moments, affine = torch.tensor([[0.0, 1.0], [0.0, 1.0]])[:, None, :, None].repeat(1, slots, 1, 16)
    dropout = activation.Dropout(keys, torch.stack([masks.threshold(keep), torch.ones(slots)], 1))
    z, live = torch.zeros(slots, *shape[:-1], 16), torch.ones(slots, dtype=torch.int32)
    return activation.forward(live, z, activation.Norm(moments, affine), width, 1, dropout, None)[..., :width]

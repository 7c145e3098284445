from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.models.sresnet import compiling
from tests.models.sresnet.lockstep import Case

pytestmark = pytest.mark.triton

# KiB of shared memory that a block may ask for, by compute capability (CUDA's programming guide).
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
SHAPES = {
    "usps": Case((1, 16, 16), {"batch_size": 128, "depth": 4}),
    "relu-32": Case(
        (3, 28, 28), {"batch_size": 64, "depth": 4, "width": 24, "activation": "relu", "optimizer": "adamw"}
    ),
    "maxout-32": Case((1, 16, 16), {"batch_size": 128, "depth": 4, "width": 32}),
    "colour-64": Case((3, 32, 32), {"batch_size": 128, "depth": 4, "width": 64}),
    "mnist": Case((1, 28, 28), {"batch_size": 128, "depth": 4, "filter_size": 5}),
}
# Every shape and every card once. The widest shape goes to a card with little shared memory.
TARGETS = [("usps", 90), ("colour-64", 86), ("maxout-32", 120), ("relu-32", 89), ("mnist", 80)]


@pytest.fixture(scope="module")
def compiled():
    with ProcessPoolExecutor(1, get_context("spawn"), compiling.start) as pool:
        yield lambda *arguments: pool.submit(compiling.compile_launches, *arguments).result()


@pytest.mark.parametrize(
    ("name", "capability"),
    [target if target == ("usps", 90) else pytest.param(*target, marks=pytest.mark.cluster) for target in TARGETS],
)
def test_kernels_compile_within_shared_memory_and_spill_no_register(compiled, name, capability):
    kernels, products = compiled(SHAPES[name], capability), {"_convolve", "_filter_gradient"}
    assert {kernel.name for kernel in kernels} == {*products, "_activate", "_activate_backward", "_pool", "_update"}
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.ptx and ".tf32" not in kernel.ptx
        assert kernel.shared <= 1024 * SHARED_MEMORY[capability], kernel.name
        assert kernel.spilled == 0, f"{kernel.name} uses {kernel.registers} registers and spills"
        assert ("mma" in kernel.ptx.replace("comma", "")) == (kernel.name in products), "products use the tensor cores"


def test_widths_that_pad_alike_share_their_compiled_kernels(compiled):
    def keys(width):
        return [kernel.key for kernel in compiled(Case((1, 16, 16), SHAPES["usps"].shape | {"width": width}), 90)]

    assert keys(12) == keys(16) == keys(1)

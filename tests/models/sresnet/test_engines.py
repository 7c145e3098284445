from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.models import masks
from paceline.models.cohort import Cohort, Member, diverged
from paceline.models.sresnet import SResNetModel, SResNetParams
from tests.models.sresnet import without_gpu
from tests.models.sresnet.lockstep import (
    CASES,
    FLOAT16,
    FLOAT32,
    STEEP,
    Case,
    check_lockstep,
    check_one_step,
    digits,
    plain_loss,
)

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

SHARED_MEMORY = 99 * 1024  # a block's limit on the smallest GPUs covered; an H100 allows 227 KiB
REAL_SHAPES = {
    "usps": Case((1, 16, 16), {"batch_size": 128}),
    "mnist": Case((1, 28, 28), {"batch_size": 128, "filter_size": 5}),
    "colour-64": Case((3, 32, 32), {"batch_size": 128, "width": 64}),
}


def in_own_process(start):
    with ProcessPoolExecutor(1, get_context("spawn"), start) as pool:
        yield lambda call, *arguments: pool.submit(call, *arguments).result()


@pytest.fixture(scope="module")
def interpreter():
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton's interpreter needs numpy < 2.4")
    yield from in_own_process(without_gpu.start_interpreter)


@pytest.fixture(scope="module")
def compiler():
    yield from in_own_process(without_gpu.start_compiler)


@pytest.mark.parametrize("name", CASES)
def test_reference_lockstep_equals_training_alone(name):
    check_lockstep("reference", CASES[name], "cpu", FLOAT32)


@needs_triton
@pytest.mark.parametrize("name", ["maxout", "adamw"])
def test_interpreted_lockstep_equals_training_alone(interpreter, name):
    interpreter(check_lockstep, torch.float32, CASES[name], "cpu", FLOAT32)


@needs_triton
@pytest.mark.parametrize("name", ["relu-colour-odd", "wide-regression"])
def test_interpreted_step_equals_the_plain_modules_on_other_shapes(interpreter, name):
    interpreter(check_one_step, torch.float32, CASES[name], "cpu", FLOAT32)


@needs_triton
def test_float16_survives_gradients_beyond_its_range(interpreter):
    interpreter(check_one_step, torch.float16, STEEP, "cpu", FLOAT16)


@needs_triton
def test_kernel_draws_the_same_bits_as_masks(interpreter):
    keys, keep = torch.tensor([0, -1, 2**31 - 1, -(2**31)], dtype=torch.int32), torch.tensor([0.7, 0.5, 1, 0.01])
    shape = (9, 5, 7, 12)
    assert torch.equal(interpreter(without_gpu.dropout_masks, keys, shape, keep), masks.keep_mask(keys, shape, keep))


@needs_triton
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_kernels_compile_for_sm_90_within_shared_memory(compiler, name):
    kernels = compiler(without_gpu.compile_launches, REAL_SHAPES[name], name == "usps")
    products = {"_convolve", "_filter_gradient"}
    assert {kernel for kernel, _, _ in kernels} == {*products, "_activate", "_activate_backward", "_pool"}
    for kernel, shared, ptx in kernels:
        assert ".target sm_90" in ptx and shared <= SHARED_MEMORY
        assert ("mma_async" in ptx) == (kernel in products), "products run on the tensor cores"
        assert ".tf32" not in ptx


@needs_triton
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_step_moves_nothing_between_host_and_device(optimizer, monkeypatch):
    """That is what a CUDA graph forbids. The meta device stands in: it has no values that the host could read."""
    from triton.runtime import JITFunction

    from paceline.models.sresnet.fused import FusedEngine

    class OnDevice(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert all(value.is_meta for value in arguments if isinstance(value, torch.Tensor)), operator
            return operator(*arguments, **options or {})

    def launch(kernel, *arguments, **options):
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        assert all(tensor.is_meta and tensor.is_contiguous() for tensor in tensors)
        launched.append(kernel)

    launched, model, meta = [], SResNetModel(), torch.device("meta")
    member, data = Member(SResNetParams(depth=8, optimizer=optimizer), 0), digits("cpu")
    data.subset(member.rows)
    data.x, data.y, data.device = data.x.to(meta), data.y.to(meta), meta
    monkeypatch.setattr(model, "engine", FusedEngine)
    monkeypatch.setattr(JITFunction, "run", launch)
    cohort = Cohort(model, member, data, 2)
    with OnDevice():
        cohort._step(augmenting=True)
    assert len(launched) == 7 * 6 - 1 + 4  # six a layer, but no input gradient for the stem, and two pools both ways


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_gpu_lockstep_equals_training_alone(name):
    check_lockstep(torch.float32, CASES[name], "cuda", FLOAT32)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*REAL_SHAPES.values(), STEEP], ids=[*REAL_SHAPES, "steep"])
def test_gpu_float16_step_follows_the_plain_module(case):
    check_one_step(torch.float16, case, "cuda", FLOAT16)


@pytest.mark.gpu
def test_gpu_graph_converges_across_a_refill_and_beside_a_diverged_member():
    params = SResNetParams(depth=20, epochs=20, batch_size=64, schedule="cosine")
    cohort = Cohort(SResNetModel(), Member(params, 0), digits("cuda"), 4)
    assert cohort.engine.name == "fused", cohort.engine.note
    first, doomed = cohort.add(Member(params, 0)), cohort.add(Member(params.model_copy(update={"eta": 1e30}), 1))
    assert diverged(cohort.train_epoch()[doomed])
    cohort.remove(doomed)
    second = cohort.add(Member(params.model_copy(update={"augment": True, "augment_strength": 0.5}), 2))
    for _ in range(params.epochs - 1):
        metrics = cohort.train_epoch()
    assert metrics[first]["val_error"] < 0.03 and metrics[second]["val_error"] < 0.03
    assert plain_loss(cohort, first) == pytest.approx(metrics[first]["val_loss"], rel=0.02, abs=1e-3)

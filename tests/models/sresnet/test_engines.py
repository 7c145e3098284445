import pytest
import torch

from paceline.models import masks
from paceline.models.device import without_tf32
from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.models.training.cohort import Cohort, Member, diverged
from tests.models.sresnet.lockstep import (
    CASES,
    FLOAT16,
    FLOAT32,
    REAL_SHAPES,
    STEEP,
    check_lockstep,
    check_one_step,
    digits,
    plain_loss,
)

kernels = pytest.mark.triton


def slow(name):
    return pytest.param(name, marks=pytest.mark.real_gpu)


@pytest.fixture(autouse=True)
def full_precision():
    with without_tf32():
        yield


@pytest.mark.parametrize("name", CASES)
def test_reference_lockstep_equals_training_alone(name):
    check_lockstep("reference", CASES[name], "cpu", FLOAT32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_streams_lockstep_equals_training_alone(name):
    check_lockstep("streams", CASES[name], "cuda", FLOAT32)


@kernels
@pytest.mark.gpu(large_tiles=False)
@pytest.mark.parametrize("name", [name if name in ("maxout", "adamw") else slow(name) for name in CASES])
def test_fused_lockstep_equals_training_alone(name):
    check_lockstep(torch.float32, CASES[name], "cuda", FLOAT32)


@kernels
@pytest.mark.gpu(large_tiles=False)
@pytest.mark.parametrize("name", ["relu-colour-odd", "wide-regression"])
def test_fused_step_equals_the_plain_modules_on_other_shapes(name):
    check_one_step(torch.float32, CASES[name], "cuda", FLOAT32)


@kernels
@pytest.mark.gpu
@pytest.mark.parametrize("name", [*map(slow, REAL_SHAPES), "steep"])
def test_float16_step_follows_the_plain_module(name):
    check_one_step(torch.float16, (REAL_SHAPES | {"steep": STEEP})[name], "cuda", FLOAT16)


@kernels
@pytest.mark.gpu
def test_kernel_draws_the_same_bits_as_masks():
    from paceline.models.engines.fused import activation

    keys, keep = torch.tensor([0, -1, 2**31 - 1, -(2**31)], dtype=torch.int32), torch.tensor([0.7, 0.5, 1, 0.01])
    shape, slots = (9, 5, 7, 12), len(keys)
    norm = activation.Norm(*torch.tensor([[0.0, 1.0], [0.0, 1.0]])[:, None, :, None].repeat(1, slots, 1, 16).cuda())
    dropout = activation.Dropout(keys.cuda(), torch.stack([masks.threshold(keep), torch.ones(slots)], 1).cuda())
    z, live = torch.zeros(slots, *shape[:-1], 16).cuda(), torch.ones(slots, dtype=torch.int32).cuda()
    applied = activation.forward(live, z, norm, 12, 1, dropout, None)[..., :12]  # to a map of ones
    assert torch.equal(applied.cpu(), masks.keep_mask(keys, shape, keep))


@kernels
@pytest.mark.pretend
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_step_is_captured_with_six_launches_a_layer(optimizer, card):
    member = Member(SResNetParams(depth=4, batch_size=4, optimizer=optimizer, augment=True), 0)
    cohort = Cohort(SResNetModel(), member, digits("cuda"), 1)
    cohort.add(member)
    cohort.train_steps(1)
    card.launches = 0
    assert cohort.train_steps(2).isfinite().all() and card.replays == 1
    # The stem has no input gradient. Two pools go both ways, and the optimizer takes one. One real step, one capture.
    assert card.launches == 2 * (3 * 6 - 1 + 4 + 1)


@kernels
@pytest.mark.real_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("depth", [20, 54])
def test_graph_converges_across_a_refill_and_beside_a_diverged_member(depth):
    params = SResNetParams(depth=depth, epochs=20, batch_size=64, schedule="cosine")
    cohort = Cohort(SResNetModel(), Member(params, 0), digits("cuda"), 4)
    assert cohort.engine.name == "fused"
    first, doomed = cohort.add(Member(params, 0)), cohort.add(Member(params.model_copy(update={"eta": 1e30}), 1))
    assert diverged(cohort.train_epoch()[doomed])
    cohort.remove(doomed)
    second = cohort.add(Member(params.model_copy(update={"augment": True, "augment_strength": 0.5}), 2))
    for _ in range(params.epochs - 1):
        metrics = cohort.train_epoch()
    assert metrics[first]["val_error"] < 0.03 and metrics[second]["val_error"] < 0.03
    assert plain_loss(cohort, first) == pytest.approx(metrics[first]["val_loss"], rel=0.02, abs=1e-3)

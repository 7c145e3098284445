"""Each step down, forced."""

import sysconfig

import pytest
import torch

from paceline.models import device, registry
from paceline.models.dbn.batched import BatchedEngine
from paceline.models.engines import stack
from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.models.sresnet.simd.engine import SimdEngine
from paceline.models.sresnet.streams import StreamsEngine
from paceline.models.training.cohort import Member
from paceline.models.training.selection import GpuUnfit, Selector
from paceline.models.training.subsets import DeviceData
from paceline.search.storage.file_store import Store
from tests.models import trained

SMALL = {"depth": 4, "width": 4, "dense": 8, "batch_size": 8}
kernels = pytest.mark.triton


def select(place, model=None, deaths=None, **settings):
    """The engine's label, and the notes."""
    model = model or SResNetModel()
    selector = Selector(model, DeviceData(trained.digits(), model.scaling, torch.device(place)), deaths)
    member = Member(model.params(**(SMALL if model.params is SResNetParams else {}) | settings), 0)
    return selector.cohort(member, 2).engine.label, " | ".join(selector.select(member).notes)


def after_step(monkeypatch, engine, fault):
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda self, batch: fault(self, step(self, batch)))


def test_cpu_takes_the_simd_engine():
    assert select("cpu") == select("cpu", optimizer="adamw", eta=1e30, augment=True) == ("simd", "")


@kernels
@pytest.mark.gpu
def test_gpu_takes_the_fused_engine():
    assert select("cuda") == ("fused", "")


@kernels
@pytest.mark.cluster
@pytest.mark.gpu(multiprocessors=0)  # so that the pretend device holds one member
def test_float16_maps_pass_the_check_at_54_layers(monkeypatch, card):
    # A graph takes three steps where one will do, and each costs the interpreter many seconds.
    monkeypatch.setattr("paceline.models.sresnet.fused.FusedEngine.capturable", card is None)
    assert select("cuda", depth=54, width=12, batch_size=16) == ("fused", "")


@pytest.mark.parametrize(
    ("method", "fault", "named"),
    [
        ("step", lambda losses: losses * 1.05, "the loss differs from the plain module's by 5%"),
        ("predict", lambda outputs: outputs.flip(1), "the output differs"),
        (
            "predict",
            lambda outputs: outputs * torch.nan,
            "the output differs from the plain module's and is not finite",
        ),
        (
            "state",
            lambda state: state | {"layers.1.norm.running_var": torch.ones(8)},
            "layers.1.norm.running_var differs",
        ),
        ("step", lambda losses: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_engine_with_wrong_arithmetic_is_passed_over(monkeypatch, method, fault, named):
    right = getattr(SimdEngine, method)
    monkeypatch.setattr(SimdEngine, method, lambda self, argument: fault(right(self, argument)))
    engine, notes = select("cpu")
    assert engine == "reference" and notes.startswith("the simd engine failed its check") and named in notes


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_one_wrong_gradient_among_54_layers_is_found(monkeypatch, optimizer):
    differentiate = SimdEngine._differentiate

    def slightly_wrong(self, module, *batch):
        loss = differentiate(self, module, *batch)
        module.plain.layers[31].linear.weight.grad.mul_(1.25)
        return loss

    monkeypatch.setattr(SimdEngine, "_differentiate", slightly_wrong)
    assert (
        "the gradient of layers.31.linear.weight differs"
        in select("cpu", depth=54, batch_size=32, optimizer=optimizer)[1]
    )


@kernels
@pytest.mark.gpu
def test_wrong_kernel_leads_to_streams(monkeypatch):
    monkeypatch.setattr("paceline.models.engines.fused.pooling.backward", lambda live, x, grad: torch.zeros_like(x))
    engine, notes = select("cuda")
    assert engine == "streams" and "the fused engine failed its check: after one step, the gradient of" in notes


@kernels
@pytest.mark.gpu
def test_kernel_that_does_not_compile_leads_to_streams(monkeypatch):
    monkeypatch.setattr("paceline.models.engines.fused.convolution.PIXELS", 100)  # no power of two
    engine, notes = select("cuda")
    assert engine == "streams" and "the fused engine failed its check" in notes


@pytest.mark.pretend(capability=(7, 5))
def test_card_below_8_0_gets_several_members_in_a_graph_on_streams(card):
    engine, notes = select("cuda")
    assert engine == "streams" and "compute capability 8.0" in notes
    assert (card.replays, card.launches) == (1, 0)
    (option,) = SResNetModel().fallbacks(SResNetParams(), trained.digits().schema, torch.device("cuda"))
    assert option.slots() == 8


@pytest.mark.pretend(capability=(7, 5))
def test_step_that_cannot_be_captured_leads_to_eager_pytorch(monkeypatch):
    after_step(monkeypatch, StreamsEngine, lambda engine, losses: losses + 0 * losses[0].item())
    engine, notes = select("cuda")
    assert (
        engine == "reference" and "the streams engine failed its check: RuntimeError: called a synchronizing" in notes
    )


@pytest.mark.pretend(capability=(7, 5))
def test_graph_that_replays_on_stale_memory_leads_to_eager_pytorch(monkeypatch):
    load, old = StreamsEngine.load, []

    def not_in_place(self, slot, params, state):
        load(self, slot, params, state)
        norm = self._modules[slot].dense.norm
        old.append(norm.running_mean)
        norm.running_mean = norm.running_mean.clone()

    monkeypatch.setattr(StreamsEngine, "load", not_in_place)
    engine, notes = select("cuda")
    assert engine == "reference" and "dense.norm.running_mean differs" in notes


@pytest.mark.gpu
@pytest.mark.parametrize("fine_tuning", ["dropout", "noprop"])
def test_dbn_keeps_its_batched_products_where_it_cannot_be_captured(monkeypatch, fine_tuning):
    settings = {"hidden1": 16, "hidden2": 16, "fine_tuning": fine_tuning}
    assert (
        select("cuda", registry.find("dbn"), **settings)
        == select("cpu", registry.find("dbn"), **settings)
        == ("batched", "")
    )
    after_step(monkeypatch, BatchedEngine, lambda engine, losses: losses.cpu().cuda())
    assert select("cuda", registry.find("dbn"), **settings)[0] == "batched (without a graph)"


class OwnLoss(SResNetModel):
    def loss(self, outputs, targets):
        return 2 * super().loss(outputs, targets)


@pytest.mark.gpu
def test_what_the_kernels_do_not_cover_says_so():
    assert select("cuda", width=65) == ("streams", "the fused engine is not used: its kernels cover up to 64 channels")
    assert select("cuda", OwnLoss()) == (
        "reference",
        "the fused engine is not used: OwnLoss has a network or a loss of its own",
    )


@kernels
@pytest.mark.pretend
@pytest.mark.parametrize(
    ("missing", "advice"), [("compiler", "install gcc"), ("Python.h", "-dev"), ("libcuda", "ldconfig")]
)
def test_machine_on_which_triton_cannot_build_its_launcher_gets_streams_and_advice(
    monkeypatch, tmp_path, missing, advice
):
    """Triton's own driver, on a machine that has no libcuda."""
    monkeypatch.setattr("triton.runtime.driver._active", None)
    monkeypatch.setattr("shutil.which", lambda name: None if missing == "compiler" else name)
    (tmp_path / ("other.h" if missing == "Python.h" else "Python.h")).touch()
    get_path = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name, *rest: tmp_path if name == "include" else get_path(name, *rest)
    )
    monkeypatch.delenv("CC", raising=False)
    engine, notes = select("cuda")
    assert engine == "streams" and missing in notes and advice in notes


@kernels
@pytest.mark.pretend
def test_optimizer_kernel_that_is_wrong_is_not_used(monkeypatch):
    from paceline.models.engines.fused import update as update_kernel

    update = update_kernel.update
    monkeypatch.setattr(
        update_kernel, "update", lambda buffers, settings, _, **rest: update(buffers, settings, 0, **rest)
    )
    assert stack._update_kernel(torch.device("cuda")) is stack._update


@pytest.mark.pretend(capability=(7, 5))
def test_engine_that_crashes_the_worker_twice_is_passed_over(monkeypatch, tmp_path, card):
    def illegal_access(engine, losses):
        card.broken = True
        return losses

    after_step(monkeypatch, StreamsEngine, illegal_access)
    for _ in range(2):
        with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
            select("cuda", deaths=Store(str(tmp_path)))
        card.broken = False  # a new process
    engine, notes = select("cuda", deaths=Store(str(tmp_path)))
    assert engine == "reference" and notes.endswith(
        "the streams engine failed its check: it crashed the worker 2 times"
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "statement",
    ["x = torch.from_numpy(x.numpy())", "TOTAL.add_(x.mean(0).flatten())"],
    ids=["numpy", "changes-a-global"],
)
def test_module_that_trains_only_on_the_cpu_is_told_apart(tmp_path, statement):
    (tmp_path / "net.py").write_text(
        "import torch\nTOTAL = torch.zeros(64)\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, input_shape, num_classes): super().__init__(64, num_classes)\n"
        f"    def forward(self, x): {statement}; return super().forward(x.flatten(1))\n"
    )
    with pytest.raises(GpuUnfit, match="trains on the CPU, but fails on the GPU"):
        select("cuda", registry.find("net.py:Net", tmp_path))


@pytest.mark.gpu
def test_products_use_tf32_on_a_gpu_and_still_do_after_a_check():
    torch.backends.cuda.matmul.allow_tf32 = False
    device.prepare(gpu=True)
    select("cuda", registry.find("dbn"), hidden1=4, hidden2=4)
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_driver_or_cpu_build_is_named_with_its_remedy():
    assert "--torch-backend auto" in device.gpu_obstacle()

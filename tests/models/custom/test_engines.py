import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from paceline.models import masks, registry
from paceline.models.custom.engines import ChannelsLastOneByOne, OneByOne, Simd, Stacked, Streams
from paceline.models.data.dataset import Dataset, Schema
from paceline.models.device import without_tf32
from paceline.models.engine import OPTIMIZER
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.schedule import learning_rates
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData, Rows

EXAMPLES = Path(__file__).parents[3] / "examples"
IMAGES = Schema((2, 4, 6), (0, 1, 2))
CPU = torch.device("cpu")
SMALL = {"mlp": {"hidden": 16}, "cnn": {"width": 4}, "transformer": {"width": 8, "layers": 1}}
HEAD = "import random, numpy, torch, torch.utils.checkpoint\nfrom torch import nn\nimport torch.nn.functional as F\n"


def make_data(schema=IMAGES, device=CPU):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(64, *schema.input_shape)).astype(np.float32)
    flat = x.reshape(64, -1)
    y = flat[:, : schema.targets] * 5 + 20 if schema.regression else flat[:, :3].argmax(1)
    return DeviceData(Dataset(schema, x, y, 48), "standard", device)


def member(model, seed, **values):
    return Member(model.params(**{"batch_size": 16, "epochs": 3, "eta": 0.05} | values), seed)


def alone(model, one, data, epochs):
    """The plain module under torch's own optimizer, given the member's rows, learning rates and masks."""
    params, subset = one.params, data.subset(one.rows)
    module = model.build(params, data.schema)
    module.load_state_dict(model.initial(params, one.seed, subset))
    module.to(data.device)
    weights = [weight for weight in module.parameters() if weight.dim() > 1 and weight.requires_grad]
    others = [weight for weight in module.parameters() if weight.dim() < 2]
    decay = params.lambda2 * (1 if params.optimizer == "adamw" else 2)
    groups = [{"params": weights, "weight_decay": decay}, {"params": others, "weight_decay": 0}]
    if params.optimizer == "adamw":
        optimizer = torch.optim.AdamW(groups, betas=(params.momentum, 0.999))
    else:
        optimizer = torch.optim.SGD(groups, momentum=params.momentum)
    for epoch in range(epochs):
        batches = np.random.default_rng([one.seed, epoch]).permutation(48).reshape(3, 16)
        for step, (rows, eta) in enumerate(zip(batches, learning_rates(params, epoch, 3), strict=True)):
            key = masks.derive(torch.tensor(one.seed, dtype=torch.int32, device=data.device), 3 * epoch + step)
            outputs = model.forward(module, subset.inputs.apply(data.x[rows]), key)
            loss = model.loss(outputs, subset.targets.apply(data.y[rows]) if subset.targets else data.y[rows])
            for group in optimizer.param_groups:
                group["lr"] = float(eta)
            optimizer.zero_grad()
            (loss + params.lambda1 * sum(weight.abs().sum() for weight in weights)).backward()
            optimizer.step()
    return module.eval()


def assert_as_alone(cohort, slot, unsteady=()):
    model, data = cohort.model, cohort.data
    module = alone(model, cohort.members[slot], data, cohort.epochs[slot])
    state = {name: t for name, t in load(save(cohort.engine.state(slot))).items() if not name.startswith(OPTIMIZER)}
    expected = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
    for name in expected:
        if name.endswith(unsteady):
            del state[name]
    torch.testing.assert_close(state, {name: expected[name] for name in state}, atol=2e-5, rtol=1e-3)
    assert len(state) >= len(expected) - len(unsteady)
    return module


def force(monkeypatch, model, kind):
    monkeypatch.setattr(model, "engine", lambda *args: kind(model, *args))


def selected(model, one, data, slots=2):
    selector = Selector(model, data)
    return selector.cohort(one, slots), " ".join(selector.select(one).notes)


def own(tmp_path, source):
    (tmp_path / "net.py").write_text(HEAD + textwrap.dedent(source))
    return registry.find("net.py:build", tmp_path)


def with_forward(tmp_path, body, setup="pass"):
    """A model whose hidden units `h` pass through these statements."""
    return own(
        tmp_path,
        f"""
        class build(nn.Module):
            def __init__(self, input_shape, num_classes, p=0.25):
                super().__init__()
                self.p, self.first, self.last = p, nn.Linear(48, 8), nn.Linear(8, num_classes)
                {setup}

            def forward(self, x):
                h = self.first(x.flatten(1))
                {body}
                return self.last(h)
        """,
    )


@pytest.fixture(autouse=True)
def full_precision():
    with without_tf32():
        yield


def gpu(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    ("kind", "device"), [(Stacked, "cpu"), (ChannelsLastOneByOne, "cpu"), gpu(Stacked), gpu(Streams)]
)
def test_lock_step_equals_alone_through_a_refill_and_beside_nan(monkeypatch, name, optimizer, kind, device):
    model, data = registry.find(f"benchmark_nets.py:{name}", EXAMPLES), make_data(device=torch.device(device))
    force(monkeypatch, model, kind)
    shared = SMALL[name] | {"optimizer": optimizer, "eta": 0.05 if optimizer == "sgd" else 0.003}
    first = member(model, 1, **shared, dropout=0.0, lambda1=1e-3)
    second = member(model, 2, **shared, dropout=0.4, lambda2=0.01, momentum=0.5)
    third = member(model, 3, **shared, dropout=0.15, schedule="constant")
    assert len({model.shape(one.params, IMAGES) for one in (first, second, third)}) == 1
    cohort = Cohort(model, first, data, 4)
    poisoned = model.initial(first.params, 9, data.subset(first.rows))
    cohort.add(first)
    cohort.add(first, {key: t * torch.nan if t.is_floating_point() else t for key, t in poisoned.items()})
    cohort.add(second)
    assert np.isnan(cohort.train_epoch()[1]["train_loss"])
    cohort.remove(1)
    cohort.add(third)
    metrics = cohort.train_epoch()
    for slot in range(3):
        # The keys' bias has no gradient but rounding error, which AdamW scales up to full steps.
        module = assert_as_alone(cohort, slot, ("in_proj_bias",) if optimizer == "adamw" else ())
        loss = torch.nn.functional.cross_entropy(module(cohort.subset(slot).inputs.apply(data.x[48:])), data.y[48:])
        assert metrics[slot]["val_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "engine", "device"),
    [
        ("mlp", "stacked", "cpu"),
        ("cnn", "simd", "cpu"),
        ("transformer", "stacked", "cpu"),
        gpu("mlp", "stacked"),
        gpu("cnn", "fused"),
        gpu("transformer", "stacked"),
    ],
)
def test_ordinary_models_get_their_fast_engine(name, engine, device):
    model = registry.find(f"benchmark_nets.py:{name}", EXAMPLES)
    cohort, notes = selected(model, Member(model.params(), 0), make_data(device=torch.device(device)))
    assert (cohort.engine.name, notes, cohort.graphed) == (engine, "", device == "cuda")


ORDINARY = {
    "functional dropout": ("h = F.dropout(h, self.p / 2, self.training)", "pass"),
    "in-place dropout": ("F.dropout(h, self.p, self.training, inplace=True)", "pass"),
    "channel dropout": ("h = self.d(h.view(-1, 4, 2)).flatten(1)", "self.d = nn.Dropout1d(p)"),
    "attention weights": (
        "t = h.view(-1, 2, 4); h = self.a(t, t, t)[0].flatten(1)",
        "self.a = nn.MultiheadAttention(4, 2, p, batch_first=True)",
    ),
    "causal attention": (
        "t = h.view(-1, 1, 4, 2); h = F.scaled_dot_product_attention("
        "t, t, t, dropout_p=self.p if self.training else 0, is_causal=True).flatten(1)",
        "pass",
    ),
    "frozen": ("pass", "self.first.requires_grad_(False)"),
    "tied": (
        "h = self.b(self.a(h))",
        "self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8); self.b.weight = self.a.weight",
    ),
    "lazy": ("h = self.b(self.a(h))", "self.a, self.b = nn.LazyLinear(8, bias=False), nn.LazyBatchNorm1d()"),
    "random buffer": ("h = h @ self.a", "self.register_buffer('a', torch.randn(8, 8) / 3)"),
    "unsaved constant": ("h = h @ self.a", "self.a = torch.randn(8, 8) / 3"),
    "constants in a list": (
        "h = h * self.a[0] * (2 * self.a[1]['b'])",
        "self.a = [torch.rand(8), {'b': torch.rand(8)}]",
    ),
    "global constant": ("h = h * SCALE", "global SCALE; SCALE = torch.linspace(0.5, 1, 8)"),
    "unused": ("pass", "self.a = nn.Linear(2, 2)"),
}


@pytest.mark.parametrize("device", ["cpu", gpu()])
@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_constructs_train_stacked(tmp_path, case, device):
    model = with_forward(tmp_path, *ORDINARY[case])
    members = [member(model, 1, p=0.5), member(model, 2, p=0.1)]
    model.check(members[0].params, IMAGES)
    cohort, notes = selected(model, members[0], make_data(device=torch.device(device)))
    assert (cohort.engine.name, notes) == ("stacked", "")
    for one in members:
        cohort.add(one)
    cohort.train_epoch()
    for slot in range(2):
        assert_as_alone(cohort, slot)


AWKWARD = {
    "item": ("h = h / h.abs().max().item()", "pass", "reads a tensor's value"),
    "branch": ("h = h if h.mean() > 0 else F.dropout(-h, 0.5, self.training)", "pass", "reads a tensor's value"),
    "torch noise": ("h = h + torch.randn_like(h)", "pass", "draws random numbers"),
    "python noise": ("h = h * random.random()", "pass", "draws random numbers"),
    "numpy noise": ("h = h * numpy.random.rand()", "pass", "draws random numbers"),
    "recurrent": ("h = self.a(h[:, None])[0][:, 0]", "self.a = nn.LSTM(8, 8, 2, True, True, p)", "random numbers"),
    "always dropping": ("h = F.dropout(h, self.p)", "pass", "in evaluation too"),
    "replaced buffer": (
        "self.a = self.a + 0.1 * self.training; h = h * self.a",
        "self.register_buffer('a', torch.ones(8))",
        "changes a",
    ),
    "hidden weight": ("h = h * self.a[0]", "self.a = [self.first.bias]", "is not finite"),
    "ragged": ("h = h + h[h > 0].mean()", "pass", "stacked engine failed its check: RuntimeError: vmap"),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.pretend)])
@pytest.mark.parametrize("case", AWKWARD)
def test_module_that_cannot_be_stacked_trains_says_why_and_resumes_exactly(tmp_path, case, device):
    model, data = with_forward(tmp_path, *AWKWARD[case][:2]), make_data(device=torch.device(device))
    one = member(model, 1)
    model.check(one.params, IMAGES)
    (cohort, notes), (resumed, _) = selected(model, one, data), selected(model, one, data, 1)
    assert cohort.engine.name == "members" and AWKWARD[case][2] in notes
    cohort.add(member(model, 2))
    cohort.add(one)
    cohort.train_epoch()
    resumed.add(one, load(save(cohort.engine.state(1))), 1)
    assert cohort.train_epoch()[1] == resumed.train_epoch()[0]
    assert_as_alone(cohort, 1)


@pytest.mark.parametrize("kind", [Stacked, OneByOne])
def test_resume_in_another_slot_is_exact(monkeypatch, kind):
    model, data = registry.find("benchmark_nets.py:cnn", EXAMPLES), make_data()
    force(monkeypatch, model, kind)
    one = member(model, 1, width=4, optimizer="adamw", eta=0.01)
    cohort, resumed = Cohort(model, one, data, 2), Cohort(model, one, data, 2)
    cohort.add(one)
    cohort.train_epoch()
    resumed.add(member(model, 2, width=4, optimizer="adamw"))
    resumed.add(one, load(save(cohort.engine.state(0))), 1)
    resumed.remove(0)
    assert cohort.train_epoch()[0] == resumed.train_epoch()[1]
    torch.testing.assert_close(cohort.engine.state(0), resumed.engine.state(1), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_meets_the_same_mask_twice(tmp_path, reentrant):
    states = []
    for call in (f"torch.utils.checkpoint.checkpoint(self.d, h, use_reentrant={reentrant})", "self.d(h)"):
        # `torch.dropout_` is not intercepted, so it draws the masks that the checkpointed layer must meet.
        plain = "nn.Dropout(0.5)" if "checkpoint" in call else "lambda h: torch.dropout_(h.clone(), 0.5, self.training)"
        model = with_forward(tmp_path, f"h = {call}", f"self.d = {plain}")
        cohort, _ = selected(model, member(model, 1), make_data(), 1)
        cohort.add(member(model, 1))
        cohort.train_epoch()
        states.append(cohort.engine.state(0))
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("kind", [Simd, ChannelsLastOneByOne])
def test_maps_flattened_by_view_train_as_written(tmp_path, monkeypatch, kind):
    setup = "self.a, self.d = nn.Conv2d(2, 2, 3, padding=1), nn.Dropout2d(p)"
    model = with_forward(tmp_path, "h = self.d(self.a(x)); h = self.first(h.view(len(h), -1))", setup)
    force(monkeypatch, model, kind)
    cohort, notes = selected(model, member(model, 1), make_data(), 1)
    assert (type(cohort.engine), notes) == (kind, "")
    cohort.add(member(model, 1))
    cohort.train_epoch()
    assert_as_alone(cohort, 0)


@pytest.mark.parametrize("kind", [Stacked, OneByOne])
def test_global_layer_is_copied_for_each_member(tmp_path, monkeypatch, kind):
    model = own(
        tmp_path,
        f"""
        pretrained = nn.Sequential(nn.Flatten(), nn.Linear(48, 8, bias=False), nn.BatchNorm1d(8))  # {kind}
        def build(input_shape, num_classes):
            return nn.Sequential(pretrained, nn.Linear(8, num_classes))
        """,
    )
    force(monkeypatch, model, kind)
    data, params = make_data(), model.params()
    before = model.initial(params, 1, data.subset(Rows()))
    cohort = Cohort(model, member(model, 1), data, 2)
    cohort.add(member(model, 1))
    cohort.add(member(model, 2))
    cohort.train_epoch()
    torch.testing.assert_close(model.initial(params, 1, data.subset(Rows())), before)
    assert_as_alone(cohort, 0)


def test_regression_with_flat_outputs_and_its_own_loss_and_metric(tmp_path):
    model = own(
        tmp_path,
        """
        def build(input_shape, num_classes):
            return nn.Sequential(nn.Linear(input_shape[0], num_classes), nn.Flatten(0))
        loss = nn.L1Loss()
        metrics = {"mae": F.l1_loss}
        """,
    )
    data, one = make_data(Schema((3,), targets=1)), member(model, 1, eta=0.1, epochs=12)
    model.check(one.params, data.schema)
    cohort = Cohort(model, one, data, 2)
    cohort.add(one)
    cohort.add(member(model, 2))
    metrics = [cohort.train_epoch()[0] for _ in range(12)][-1]
    assert metrics["mae"] == pytest.approx(metrics["val_loss"] * cohort.subset(0).targets.scale.item(), rel=1e-3)
    assert metrics["mae"] < 0.5  # the targets' sd is 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "loss",
    [
        "loss = nn.CrossEntropyLoss(WEIGHTS)",
        "def loss(outputs, targets): return F.cross_entropy(outputs, targets, weight=WEIGHTS)",
        "def loss(outputs, y): return (F.cross_entropy(outputs, y, reduction='none') * WEIGHTS[y]).mean()",
    ],
)
def test_class_weights_follow_the_batch_to_the_gpu(tmp_path, loss):
    network = "def build(input_shape, num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(48, num_classes))"
    model = own(tmp_path, f"WEIGHTS = torch.tensor([1.0, 2, 5])\n{loss}\n{network}")
    scores = []
    for device in ("cpu", "cuda"):
        cohort, notes = selected(model, member(model, 1), make_data(device=torch.device(device)))
        cohort.add(member(model, 1))
        scores.append(cohort.train_epoch()[0])
    assert (cohort.graphed, notes) == (True, "")
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)


def test_loss_that_refuses_nan_does_not_end_the_cohort(tmp_path):
    model = own(
        tmp_path,
        """
        def build(input_shape, num_classes):
            return nn.Sequential(nn.Flatten(), nn.Linear(48, num_classes), nn.Sigmoid())
        def loss(outputs, targets):
            return F.binary_cross_entropy(outputs, torch.eye(3)[targets])
        """,
    )
    one, data = member(model, 1), make_data()
    cohort = Cohort(model, one, data, 2)
    cohort.add(one)
    cohort.add(one, {name: tensor * torch.nan for name, tensor in cohort.engine.state(0).items()})
    assert np.isnan(cohort.train_epoch()[1]["val_loss"])
    assert_as_alone(cohort, 0)


@pytest.mark.parametrize(
    ("body", "setup", "shared"),
    [
        ("h = self.d(h)", "self.d = nn.Dropout(p)", True),
        *[(*ORDINARY[case], True) for case in ORDINARY if "dropout" in case or "attention" in case],
        ("h = F.leaky_relu(h, self.p)", "pass", False),
        ("h = F.dropout(h, self.p, self.training) * self.p", "pass", False),
        ("h = F.dropout(h, self.p, self.training) * self.a", "self.a = torch.tensor(p)", False),
        ("h = self.d(h)", "self.d = nn.Dropout(p) if p > 0.1 else nn.Identity()", False),
        ("h.requires_grad and h.register_hook(lambda grad: grad.clamp(-self.p, self.p))", "pass", False),
    ],
)
def test_only_a_dropout_rate_may_differ_within_a_cohort(tmp_path, body, setup, shared):
    model = with_forward(tmp_path, body, setup)
    low, high = (model.shape(model.params(p=p, eta=p + 0.1), IMAGES) for p in (0, 0.3))
    assert (low == high) == shared
    assert model.shape(model.params(p=0.3, batch_size=8), IMAGES) != high

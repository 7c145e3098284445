"""The central check, for any engine: members in lock-step against each one alone under torch.optim."""

from dataclasses import dataclass, field

import numpy as np
import torch
from sklearn.datasets import load_digits

from paceline.models import masks
from paceline.models.data.dataset import Dataset, Schema
from paceline.models.engine import OPTIMIZER, Batch
from paceline.models.engines.reference import ReferenceEngine
from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.models.sresnet.network import SResNet, initial_state
from paceline.models.sresnet.simd.engine import SimdEngine
from paceline.models.sresnet.streams import StreamsEngine
from paceline.models.training.subsets import DeviceData

MODEL = SResNetModel()
# Errors are relative to how far a tensor moved. In float16 a few maxout winners change, each rerouting a gradient.
FLOAT32, FLOAT16 = 5e-4, 0.2
SETTINGS = [
    {"p_s": 0.8, "p_h": 0.7, "lambda1": 1e-3, "lambda2": 1e-2, "eta": 0.02, "momentum": 0.9},
    {"p_s": 0.3, "p_h": 0.5, "lambda1": 0.0, "lambda2": 1e-1, "eta": 0.005, "momentum": 0.5},
    {"p_s": 0.5, "p_h": 0.9, "lambda1": 1e-2, "lambda2": 0.0, "eta": 0.01, "momentum": 0.0},
]


@dataclass(frozen=True)
class Case:
    input_shape: tuple = (1, 8, 8)
    shape: dict = field(default_factory=dict)
    targets: int = 0
    target_size: float = 1.0

    @property
    def schema(self):
        return Schema(self.input_shape, () if self.targets else tuple(range(7)), self.targets)

    def params(self, number):
        return SResNetParams(**{"depth": 8, "dense": 10, "batch_size": 6} | SETTINGS[number] | self.shape)


CASES = {
    "maxout": Case((1, 4, 8), {"depth": 6, "batch_size": 4}),
    "relu-colour-odd": Case((3, 7, 9), {"activation": "relu", "width": 8, "filter_size": 5, "batch_size": 3}),
    "wide-regression": Case((2, 5, 4), {"width": 40, "depth": 4, "batch_size": 3}, targets=2),
    # With fewer rows the last beta's gradient is often pure noise, and Adam's steps on it change maxout's winners.
    "adamw": Case(
        (3, 4, 8), {"optimizer": "adamw", "width": 17, "depth": 4, "filter_size": 1, "eta": 1e-3, "batch_size": 12}
    ),
}
REAL_SHAPES = {
    "usps": Case((1, 16, 16), {"batch_size": 128}),
    "mnist": Case((1, 28, 28), {"batch_size": 128, "filter_size": 5}),
    "colour-64": Case((3, 32, 32), {"batch_size": 128, "width": 64}),
}
# Its gradients are far beyond float16's range unless they are scaled.
STEEP = Case((1, 8, 8), {"depth": 4, "batch_size": 8, "eta": 1e-10}, targets=2, target_size=1e8)


def make_engine(kind, case, slots, device):
    """`kind` is an engine's name, or the dtype of a fused engine."""
    if named := {"reference": ReferenceEngine, "simd": SimdEngine, "streams": StreamsEngine}.get(kind):
        return named(MODEL, case.params(0), case.schema, slots, torch.device(device))
    from paceline.models.sresnet.fused import FusedEngine

    return FusedEngine(case.params(0), case.schema, slots, torch.device(device), kind)


class Alone:
    """One member as the plain module, with the elastic net of equation 4 written into its loss."""

    def __init__(self, case, number):
        self.case, self.params, self.seed, self.steps = case, case.params(number), 100 + number, 0
        self.start = initial_state(self.params, case.schema, self.seed)
        self.module = SResNet(self.params, case.schema)
        self.module.load_state_dict(self.start)
        self.weights = [weight for weight in self.module.parameters() if weight.dim() > 1]
        # Adam blows rounding noise up to a full step, so elements whose gradient is really zero cannot be compared.
        self.noise = {name: torch.zeros(tensor.shape, dtype=torch.bool) for name, tensor in self.start.items()}
        others = [weight for weight in self.module.parameters() if weight.dim() == 1]
        if self.params.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(self.module.parameters(), self.params.eta, self.params.momentum)
        else:
            groups = [{"params": self.weights, "weight_decay": self.params.lambda2}, {"params": others}]
            self.optimizer = torch.optim.AdamW(groups, self.params.eta, (self.params.momentum, 0.999), weight_decay=0)

    def batch(self):
        generator, size = torch.Generator().manual_seed(1000 * self.seed + self.steps), self.params.batch_size
        x = torch.randn(size, *self.case.input_shape, generator=generator)
        if self.case.targets:
            y = torch.randn(size, self.case.targets, generator=generator) * self.case.target_size
        else:
            y = torch.randint(7, (size,), generator=generator)
        step = torch.tensor(self.steps, dtype=torch.int32)
        return x, y, torch.tensor(self.params.eta), step, masks.derive(torch.tensor(self.seed, dtype=torch.int32), step)

    def step(self):
        x, y, _, _, key = self.batch()
        loss = MODEL.loss(self.module.train()(x, key), y)
        lambda2 = self.params.lambda2 if self.params.optimizer == "sgd" else 0
        penalty = sum(self.params.lambda1 * w.abs().sum() + lambda2 * w.square().sum() for w in self.weights)
        self.optimizer.zero_grad()
        (loss + penalty).backward()
        if self.params.optimizer == "adamw":
            for name, weight in self.module.named_parameters():
                self.noise[name] |= weight.grad.abs() < 1e-5
        self.optimizer.step()
        self.steps += 1
        return loss.detach()


def distance(actual, expected):
    return ((actual.cpu() - expected).norm() / expected.norm()).item()


def step_together(engine, members, slots, device, tolerance):
    """Slots without a member of their own get NaN inputs."""
    x, *rest = next(iter(members.values())).batch()
    batches = [members[slot].batch() if slot in members else (x * torch.nan, *rest) for slot in range(slots)]
    losses = engine.step(Batch(*(torch.stack(column).to(device) for column in zip(*batches, strict=True))))
    for slot, member in members.items():
        assert distance(losses[slot], member.step()) < tolerance
    return losses


def assert_same(engine, members, slots, device, tolerance):
    """Compares how far each tensor has moved, since a tensor that hardly moves would match whatever the gradient."""
    x = torch.randn(
        slots, 5, *next(iter(members.values())).case.input_shape, generator=torch.Generator().manual_seed(0)
    )
    outputs, features = engine.predict(x.to(device)), engine.features(x.to(device))
    for slot, member in members.items():
        state, expected = engine.state(slot), member.module.eval().state_dict()
        assert {name for name in state if not name.startswith(OPTIMIZER)} == set(expected)
        for name, tensor in expected.items():
            assert (state[name].shape, state[name].dtype) == (tensor.shape, tensor.dtype)
            moved, should_move = (state[name] - member.start[name]).float(), (tensor - member.start[name]).float()
            error = distance(moved[~member.noise[name]], should_move[~member.noise[name]])
            assert error < tolerance, f"slot {slot}, {name}: {error}"
        with torch.no_grad():
            assert distance(outputs[slot], member.module(x[slot])) < tolerance
            assert distance(features[slot], member.module.features(x[slot])) < tolerance


def check_lockstep(kind, case, device, tolerance):
    """Slot 0 runs throughout. Slot 1 goes NaN and is refilled. Slot 2's member leaves, and returns in slot 3."""
    engine = make_engine(kind, case, 4, device)
    stays, moves, joins = (Alone(case, number) for number in range(3))
    for slot, member in enumerate([stays, joins, moves]):
        engine.load(slot, member.params, member.start)
    losses = step_together(engine, {0: stays, 2: moves}, 4, device, tolerance)
    assert losses[1].isnan() and (losses[3] == 0 or kind == "streams")
    assert engine.state(1)["layers.0.linear.weight"].isnan().any()

    other = make_engine("reference", case, 1, "cpu")  # the moving member's state passes through another engine
    other.load(0, moves.params, engine.state(2))
    step_together(other, {0: moves}, 1, "cpu", tolerance)
    engine.clear(1)
    engine.clear(2)
    engine.load(1, joins.params, joins.start)
    engine.load(3, moves.params, other.state(0))
    members = {0: stays, 1: joins, 3: moves}
    for _ in range(2):
        step_together(engine, members, 4, device, tolerance)
    assert_same(engine, members, 4, device, tolerance)


def check_one_step(kind, case, device, tolerance):
    engine, member = make_engine(kind, case, 2, device), Alone(case, 0)
    engine.load(1, member.params, member.start)
    step_together(engine, {1: member}, 2, device, tolerance)
    assert_same(engine, {1: member}, 2, device, tolerance)


def digits(device):
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    dataset = Dataset(Schema((1, 8, 8), tuple(range(10))), x[order].reshape(-1, 1, 8, 8).astype("f"), y[order], 1400)
    return DeviceData(dataset, "standard", torch.device(device))


def plain_loss(cohort, slot):
    """The validation loss of a member's weights in the plain module."""
    plain = MODEL.build(cohort.members[slot].params, cohort.data.schema).eval()
    plain.load_state_dict(cohort.engine.state(slot), strict=False)
    subset = cohort.subset(slot)
    x, y = subset.inputs.apply(cohort.data.x[subset.validation]).cpu(), cohort.data.y[subset.validation].cpu()
    return MODEL.loss(plain(x), y).item()

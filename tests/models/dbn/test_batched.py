import pytest
import torch
from torch.nn import functional

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.dbn import DBNModel, DBNParams
from paceline.models.dbn.network import LMS_PRECISION
from paceline.models.engine import OPTIMIZER, Batch
from tests.models import trained

MODEL = DBNModel()
IMAGES, TABLE = Schema((1, 4, 5), tuple(range(3))), Schema((7,), targets=2)
SETTINGS = [
    {"p_h": 0.5, "p_input": 0.8, "lambda1": 1e-3, "lambda2": 1e-2, "eta": 0.1, "momentum": 0.9},
    {"p_h": 0.9, "p_input": 0.6, "lambda1": 0, "lambda2": 1e-3, "eta": 0.05, "momentum": 0.5},
    {"p_h": 0.7, "p_input": 1, "lambda1": 1e-4, "lambda2": 0, "eta": 0.2, "momentum": 0},
]


class Alone:
    """One member as the plain module under torch.optim.SGD, with the elastic net written into its loss."""

    def __init__(self, schema, fine_tuning, seed):
        self.schema, self.seed, self.steps = schema, seed, 0
        self.params = DBNParams(fine_tuning=fine_tuning, hidden1=9, hidden2=25, **SETTINGS[seed])
        torch.manual_seed(seed)
        self.module = MODEL.build(self.params, schema)
        self.start = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}
        self.optimizer = torch.optim.SGD(self.module.parameters(), self.params.eta, self.params.momentum)

    def batch(self):
        torch.manual_seed(100 * self.seed + self.steps)
        x = torch.rand(6, *self.schema.input_shape)
        y = torch.randn(6, 2) if self.schema.regression else torch.randint(3, (6,))
        seed, step = torch.tensor([self.seed, self.steps], dtype=torch.int32)
        return x, y, torch.tensor(self.params.eta), step, masks.derive(seed, step)

    def step(self):
        x, y, _, _, key = self.batch()
        outputs = self.module(x, key)
        if self.params.fine_tuning == "noprop" and not self.schema.regression:
            loss = (outputs / LMS_PRECISION - functional.one_hot(y, 3)).square().sum(1).mean() / 2
        else:
            loss = MODEL.loss(outputs, y)
        weights = [weight for weight in self.module.parameters() if weight.dim() > 1]
        penalty = sum(self.params.lambda1 * w.abs().sum() + self.params.lambda2 * w.square().sum() for w in weights)
        self.optimizer.zero_grad()
        (loss + penalty).backward()
        self.optimizer.step()
        self.steps += 1
        return loss.detach()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("schema", [IMAGES, TABLE], ids=["images", "regression"])
@pytest.mark.parametrize("fine_tuning", ["backprop", "dropout", "noprop"])
def test_lock_step_equals_alone_through_refills_and_beside_nan(fine_tuning, schema, device):
    stays, moves, joins = (Alone(schema, fine_tuning, seed) for seed in range(3))
    engine = MODEL.engine(stays.params, schema, 4, torch.device(device))

    def step_together(members):
        x, *rest = stays.batch()
        batches = [members[slot].batch() if slot in members else (x * torch.nan, *rest) for slot in range(4)]
        losses = engine.step(Batch(*(torch.stack(column).to(device) for column in zip(*batches, strict=True)))).cpu()
        for slot, member in members.items():
            torch.testing.assert_close(losses[slot], member.step())

    for slot, member in enumerate([stays, joins, moves]):
        engine.load(slot, member.params, member.start)
    for _ in range(3):
        step_together({0: stays, 2: moves})
    assert engine.state(1)["layers.2.weight"].isnan().all()
    saved = engine.state(2)
    engine.clear(1)
    engine.clear(2)
    engine.load(1, joins.params, joins.start)
    engine.load(3, moves.params, saved)
    members = {0: stays, 1: joins, 3: moves}
    for _ in range(3):
        step_together(members)

    x = torch.rand(4, 5, *schema.input_shape)
    outputs = engine.predict(x.to(device)).cpu()
    for slot, member in members.items():
        state = {name: tensor for name, tensor in engine.state(slot).items() if not name.startswith(OPTIMIZER)}
        torch.testing.assert_close(state, dict(member.module.state_dict()), atol=1e-6, rtol=1e-5)
        torch.testing.assert_close(outputs[slot], member.module.eval()(x[slot]))
        moved = {name[:8] for name in state if (state[name] - member.start[name]).abs().max() > 1e-4}
        assert moved == ({"layers.2"} if fine_tuning == "noprop" else {"layers.0", "layers.1", "layers.2"})


def test_step_never_reads_a_value_on_the_host():
    """As a CUDA graph requires. Meta tensors have no values, so reading one raises."""
    member = Alone(IMAGES, "dropout", 0)
    engine = MODEL.engine(member.params, IMAGES, 1, torch.device("meta"))
    assert engine.step(Batch(*(tensor[None].to("meta") for tensor in member.batch()))).shape == (1,)


@pytest.mark.gpu
def test_replayed_graph_trains_as_the_cpu_does():
    settings = {"hidden1": 16, "hidden2": 16, "epochs": 2, "pretrain_epochs": 0, "batch_size": 32}
    on_cpu, on_gpu = (
        trained.train("dbn", trained.digits(), device=device, **settings)[1] for device in ("cpu", "cuda")
    )
    assert on_gpu[1]["val_loss"] == pytest.approx(on_cpu[1]["val_loss"], rel=1e-3)

from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline.models import masks
from paceline.models.data.dataset import Column, Dataset, Schema
from paceline.models.engine import Batch
from paceline.models.mlp import MLPModel, MLPParams, numbers
from paceline.models.training.cohort import Member
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData, Rows
from tests.models import trained

MODEL, CPU = MLPModel(), torch.device("cpu")
MODEL.ranged = frozenset({"width"})
COLUMNS = Column("category", ("a", "b")), Column(blanks=True), Column("date"), Column()
SCHEMAS = {
    "mixed": Schema((12,), (0, 1, 2), encoding=COLUMNS),
    "regression": Schema((5,), targets=2),
    "multilabel": Schema((5,), (0, 1, 2), multilabel=True),
    "images": Schema((1, 3, 4), (0, 1, 2)),
}


def batch_of(schema, seed, step):
    torch.manual_seed(100 * seed + step)
    y = torch.randint(2, (6, 3)) if schema.multilabel else torch.randint(3, (6,))
    seed, step = torch.tensor([seed, step], dtype=torch.int32)
    return (
        2 * torch.randn(6, *schema.input_shape),
        torch.randn(6, 2) if schema.regression else y,
        step,
        masks.derive(seed, step),
    )


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_members_of_different_widths_train_together_as_each_does_alone(schema, plain):
    shared = {"optimizer": "sgd", "momentum": 0, "lambda2": 0, "eta": 0.05, "frequency": 0.3, "waves": 3}
    members = [
        MLPParams(width=width, p_h=p_h, sharpness=1 + width / 20, **shared)
        for width, p_h in ((7, 0.6), (64, 1), (33, 0.9))
    ]
    assert len({MODEL.shape(params, schema) for params in members}) == 1
    x, y = (torch.cat([batch_of(schema, 0, step)[part] for step in range(2)]).numpy() for part in (0, 1))
    options = Selector(MODEL, DeviceData(Dataset(schema, x, y, 8), "standard", CPU)).options(Member(members[0], 0))
    engine = options[-1 if plain else 0].build(3)
    modules = [MODEL.build(params, schema) for params in members]
    for slot, (params, module) in enumerate(zip(members, modules, strict=True)):
        assert MODEL.size(params, schema) == sum(weight.numel() for weight in module.parameters())
        for tensor in (module.amplitude, module.centre):
            tensor.data.normal_(0, 0.3)
        engine.load(slot, params, module.state_dict())
    for step in range(3):
        x, y, steps, keys = map(torch.stack, zip(*(batch_of(schema, slot, step) for slot in range(3)), strict=True))
        losses = engine.step(Batch(x.clone(), y, torch.full((3,), 0.05), steps, keys))
        for slot, module in enumerate(modules):
            module.zero_grad()
            (loss := MODEL.loss(module(x[slot], keys[slot]), y[slot])).backward()
            torch.optim.SGD(module.parameters(), 0.05).step()
            torch.testing.assert_close(losses[slot], loss, rtol=1e-4, atol=1e-5)
    for slot, module in enumerate(modules):
        state = engine.state(slot)
        torch.testing.assert_close(
            {name: state[name] for name in module.state_dict()}, module.state_dict(), rtol=1e-3, atol=2e-5
        )
        torch.testing.assert_close(engine.predict(x)[slot], module.eval()(x[slot]), rtol=1e-3, atol=1e-4)


def test_padding_changes_nothing_under_adamw_and_a_member_resumes_from_its_own_size(monkeypatch):
    monkeypatch.setattr(MLPModel, "ranged", MODEL.ranged)
    cohort, metrics = trained.train(
        "mlp", trained.table(), width=20, epochs=6, batch_size=32, frequency=0.5, lambda1=1e-5
    )
    assert cohort.engine.name == "batched" and metrics[0]["val_loss"] < 0.05
    state = cohort.engine.state(0)
    assert state["optimizer/square/layers.1.weight"].shape == state["layers.1.weight"].shape == (20, 20)
    slot = cohort.add(cohort.members[0], state, 6)
    after = cohort.train_epoch()
    assert after[slot] == pytest.approx(after[0], rel=1e-5)


def test_only_numbers_and_dates_get_waves():
    assert numbers(SCHEMAS["mixed"]) == [2, 4, 11]


def test_scaling_ignores_an_outlier_and_the_validation_rows():
    x = np.random.default_rng(0).standard_normal((600, 2)).astype(np.float32)
    x[0, 0], x[400:, 1] = 1e6, 50
    subset = DeviceData(replace(trained.table(), schema=Schema((2,), targets=2), x=x), "standard", CPU).subset(Rows())
    state = MODEL.initial(MLPParams(), 0, subset)
    assert (state["spread"] * subset.inputs.scale).tolist() == pytest.approx([1.35, 1.35], rel=0.15)


@pytest.mark.gpu
def test_batched_engine_passes_its_check_on_a_gpu():
    table = trained.table()
    data = DeviceData(Dataset(table.schema, table.x, table.y, 400), "standard", torch.device("cuda"))
    selector, member = Selector(MODEL, data), Member(MLPParams(width=20, batch_size=16), 0)
    assert selector.select(member).notes == ()
    assert selector.cohort(member, 2).graphed

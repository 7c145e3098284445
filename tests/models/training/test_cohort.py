import numpy as np
import pytest
import torch

from paceline.models import registry
from paceline.models.data.dataset import Dataset, Schema
from paceline.models.errors import InputError
from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.models.training import augment
from paceline.models.training.cohort import Cohort, Member, diverged
from paceline.models.training.subsets import DeviceData, Rows
from tests.models import trained

MODEL = SResNetModel()


def make_data(regression=False):
    """Bright and dark 6x6 images: 48 for training, 12 for validation."""
    y = np.arange(60) % 2
    x = (np.random.default_rng(0).normal(size=(60, 1, 6, 6)) + 2 * y[:, None, None, None]).astype(np.float32) * 50
    schema = Schema((1, 6, 6), targets=1) if regression else Schema((1, 6, 6), (0, 1))
    targets = (1000 + 100 * y[:, None]).astype(np.float32) if regression else y
    return DeviceData(Dataset(schema, x, targets, 48), "standard", torch.device("cpu"))


def member(seed=0, rows=None, **settings):
    defaults = {"depth": 4, "width": 4, "dense": 8, "batch_size": 16, "epochs": 4, "eta": 0.05, "schedule": "cosine"}
    return Member(SResNetParams(**defaults | settings), seed, rows or Rows())


def cohort_of(*members, slots=None, data=None):
    cohort = Cohort(MODEL, members[0], data or make_data(), slots or len(members))
    for each in members:
        cohort.add(each)
    return cohort


def train(cohort, slot, epochs):
    return [cohort.train_epoch()[slot] for _ in range(epochs)]


def record_batches(cohort):
    batches, step = [], cohort.engine.step
    cohort.engine.step = lambda batch: (batches.append(batch), step(batch))[1]
    return batches


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_resuming_from_state_is_exact(optimizer):
    trial = member(optimizer=optimizer, augment=True)
    whole, resumed = cohort_of(trial), cohort_of(member(9, optimizer=optimizer), slots=2)
    train(whole, 0, 2)
    slot = resumed.add(trial, whole.engine.state(0), epoch=2)
    assert train(resumed, slot, 2) == train(whole, 0, 2)
    torch.testing.assert_close(resumed.engine.state(slot), whole.engine.state(0), rtol=0, atol=0)


def test_a_result_depends_on_the_seed_but_not_on_slot_neighbours_or_start():
    crowded = cohort_of(member(1, augment=True), member(2, eta=1e30), member(3, p_h=0.4), slots=4)
    assert [diverged(metrics) for metrics in crowded.train_epoch().values()] == [False, True, False]
    crowded.remove(1)
    assert crowded.add(member()) == 1
    assert train(crowded, 1, 3) == train(cohort_of(member()), 0, 3) != train(cohort_of(member(1)), 0, 3)


def test_every_epoch_takes_each_training_row_once_in_a_new_order_with_new_keys():
    cohort = cohort_of(member(0), member(1))
    batches = record_batches(cohort)
    train(cohort, 0, 2)
    corners = torch.cat([batch.x[:, :, 0, 0, 0] for batch in batches], 1).view(4, 48)  # two members by two epochs
    expected = cohort.subset(0).inputs.apply(cohort.data.x[:48])[:, 0, 0, 0]
    assert torch.equal(corners.sort().values, expected.sort().values.expand(4, -1))
    assert len(corners.unique(dim=0)) == 4
    assert len(torch.cat([batch.key for batch in batches]).unique()) == 12
    assert [batch.step.tolist() for batch in batches] == [[step, step] for step in range(6)]


def test_folds_share_a_cohort_and_each_is_scored_on_its_own_rows():
    folds = [member(rows=Rows(3, fold)) for fold in range(3)]
    cohort = cohort_of(*folds)
    together = cohort.train_epoch()
    assert together == {slot: cohort_of(fold).train_epoch()[0] for slot, fold in enumerate(folds)}
    for slot in range(3):
        subset, plain = cohort.subset(slot), MODEL.build(folds[0].params, cohort.data.schema).eval()
        plain.load_state_dict(cohort.engine.state(slot), strict=False)
        outputs = plain(subset.inputs.apply(cohort.data.x[subset.validation]))
        assert together[slot]["val_loss"] == pytest.approx(MODEL.loss(outputs, cohort.data.y[subset.validation]).item())


def test_a_refit_has_no_validation_metrics():
    assert list(cohort_of(member(rows=Rows(refit=True))).train_epoch()[0]) == ["train_loss"]


def test_regression_learns_and_reports_its_error_in_the_users_units():
    metrics = train(cohort_of(member(epochs=12, p_h=1), data=make_data(regression=True)), 0, 12)[-1]
    assert metrics["val_error"] == pytest.approx(50 * metrics["val_loss"] ** 0.5, rel=1e-3)  # the targets' sd is 50
    assert metrics["val_error"] < 25


def test_only_members_that_ask_for_augmentation_get_it():
    cohort = cohort_of(member(), member(augment=True), member(augment=True, augment_strength=0))
    batches = record_batches(cohort)
    cohort.train_epoch()
    plain, warped, still = batches[0].x
    assert torch.equal(plain, still) and not torch.allclose(plain, warped, atol=0.1)


def test_a_warp_shifts_each_image_by_up_to_seven_percent():
    images = torch.zeros(1, 200, 1, 41, 41)
    images[..., 19:22, 19:22] = 1
    rows = augment.warp(images, torch.ones(1), torch.zeros(1, dtype=torch.int32))[0, :, 0].sum(2)
    shifts = (rows @ torch.arange(-20.0, 21) / rows.sum(1)) / 41
    assert 0.06 < shifts.abs().max() < 0.1 and shifts.mean().abs() < 0.01


def test_a_full_cohort_refuses_a_member_and_an_empty_one_trains_nothing():
    cohort = cohort_of(member())
    with pytest.raises(RuntimeError, match="all 1 slots"):
        cohort.add(member(1))
    cohort.remove(0)
    assert cohort.train_epoch() == {}


def test_photo_augmentation_mirrors_and_shifts_by_whole_pixels_for_those_who_ask():
    images = torch.arange(3 * 16 * 24.0).view(3, 16, 24).expand(2, 600, -1, -1, -1)
    changed = augment.flip_and_crop(images, torch.tensor([1.0, 0]), torch.tensor([5, 5], dtype=torch.int32))
    padded = torch.nn.functional.pad(images[0, 0], (3, 3, 2, 2), "reflect")
    crops = [padded[:, top : top + 16, left : left + 24] for top in range(5) for left in range(7)]
    expected = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    assert torch.equal(changed[0].unique(dim=0), expected.unique(dim=0)) and torch.equal(changed[1], images[1])

    kinds = member(), member(augment=True), member(augment="photo")
    together = cohort_of(*kinds).train_epoch()
    assert together == {slot: cohort_of(own).train_epoch()[0] for slot, own in enumerate(kinds)}
    assert len({own["train_loss"] for own in together.values()}) == 3


def test_balanced_member_meets_each_class_equally_often_and_is_scored_as_the_others():
    y = np.r_[[0] * 40, [1] * 5, [2] * 3, [0] * 11, 1]
    x = np.random.default_rng(0).normal(size=(60, 1, 6, 6)).astype(np.float32)
    data = DeviceData(Dataset(Schema((1, 6, 6), (0, 1, 2)), x, y, 48), "standard", torch.device("cpu"))
    cohort = cohort_of(member(), member(class_weight="balanced"), data=data)
    batches = record_batches(cohort)
    metrics = cohort.train_epoch()
    plain, balanced = torch.cat([batch.y for batch in batches], 1)
    assert (plain.bincount().tolist(), balanced.bincount().tolist()) == ([40, 5, 3], [16, 16, 16])
    assert data.y[cohort.fitting_rows(1)].bincount().tolist() == [16, 16, 16]
    assert len(torch.cat([batch.x[1] for batch in batches]).unique(dim=0)) == 16 + 5 + 3
    outputs = cohort.evaluate(cohort.engine.predict, torch.arange(48, 60).expand(2, -1))[1]
    assert metrics[1]["val_loss"] == pytest.approx(torch.nn.functional.cross_entropy(outputs, data.y[48:]).item())
    with pytest.raises(InputError, match="class_weight: it needs one class a row"):
        MODEL.check_meaning(member(class_weight="balanced").params, make_data(regression=True).schema)


@pytest.mark.gpu
def test_graph_serves_a_member_that_joins_with_another_augmentation():
    model = registry.find("dbn")
    members = [
        Member(model.params(hidden1=8, hidden2=8, pretrain_epochs=0, batch_size=8, **own), 0)
        for own in ({}, {"augment": "photo", "class_weight": "balanced"})
    ]
    losses = []
    for data in make_data(), make_data().on(torch.device("cuda")):
        cohort = Cohort(model, members[0], data, 2)
        for joining in members:
            cohort.add(joining)
            metrics = cohort.train_epoch()
        losses.append([own["train_loss"] for own in metrics.values()])
    assert cohort.graphed and losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_a_step_takes_denormal_numbers_for_zero_and_nothing_else_does(monkeypatch):
    def halved():
        return (torch.tensor(torch.finfo().tiny) / 2).item()

    cohort, seen = trained.regressor()[0], []
    step, cohort.taped = cohort.engine.step, False
    monkeypatch.setattr(cohort.engine, "step", lambda batch: seen.append(halved()) or step(batch))
    cohort.train_steps(1)
    assert seen == [0] and halved() > 0

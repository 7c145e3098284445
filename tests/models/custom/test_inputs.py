"""What reaches a user's module: integers, values as they are, or values normalised as the user says."""

import numpy as np
import pytest
import torch

from paceline.models import registry
from paceline.models.data.loading import from_memory
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from paceline.models.params import balances
from paceline.models.predictor import Predictor
from paceline.models.training.cohort import Member
from paceline.models.training.heads import export_members
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData

NETS = """
from collections import namedtuple
import torch
from torch import nn

def tokens(shape, classes, words=1000):
    return nn.Sequential(nn.Embedding(words, 8), nn.Flatten(), nn.LazyLinear(classes))

class Casting(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.inner = tokens(shape, classes)
    def forward(self, x):
        return self.inner(x.long())

class Record(Casting):
    def forward(self, x):
        return {"hidden": x, "logits": self.inner(x)}

class Fields(Casting):
    def forward(self, x):
        return namedtuple("Outputs", ["hidden", "logits"])(x, self.inner(x))

class Versioned(Casting):
    _version = 2
    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata.get("version") == 2, "as torchvision's MNASNet does"
        super()._load_from_state_dict(state, prefix, metadata, *rest)

def plain(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))

def weighted(shape, classes, class_weight="none"):
    return nn.Sequential(nn.LazyLinear({"none": 2, "balanced": 5}[class_weight]), nn.LazyLinear(classes))
"""
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.choice([3, 300, 301, 302, 999], (300, 4))
LABELS = TOKENS[:, 0] == 301
PHOTOS = RANDOM.integers(256, size=(300, 3, 5, 6), dtype=np.uint8)


@pytest.fixture
def find(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return lambda name: registry.find(f"nets.py:{name}", tmp_path)


def trained(model, x, folder, **options):
    """The cohort, and its winner as it comes back from the disk."""
    dataset, _ = from_memory((x, LABELS), Files(path="data", **options))
    member = Member(model.params(optimizer="adamw", eta=0.05, epochs=3, batch_size=16), 0)
    model.check(member.params, dataset.schema)
    model.check_meaning(member.params, dataset.schema)
    cohort = Selector(model, DeviceData(dataset, model.scaling, torch.device("cpu"))).cohort(member, 2)
    cohort.add(member), cohort.add(Member(member.params, 1))
    for _ in range(3):
        cohort.train_epoch()
    Predictor(model, member.params, dataset.schema, "softmax", export_members(cohort, [0], "softmax")).save(folder)
    return cohort, Predictor.load(folder)


@pytest.mark.parametrize(
    ("name", "normalise"), [("tokens", None), ("tokens", "none"), ("Casting", None), ("Versioned", None)]
)
def test_embedding_gets_its_tokens_in_checks_training_and_prediction(find, tmp_path, name, normalise):
    cohort, predictor = trained(find(name), TOKENS, tmp_path / "model", normalise=normalise)
    assert cohort.engine.name == "stacked" and np.array_equal(predictor.predict(TOKENS), LABELS)


@pytest.mark.parametrize("name", ["Record", "Fields"])
def test_logits_are_taken_from_a_record_of_outputs(find, tmp_path, name):
    assert np.array_equal(trained(find(name), TOKENS, tmp_path / "model")[1].predict(TOKENS), LABELS)


def test_embedding_that_is_too_small_is_refused_before_training(find):
    schema = from_memory((TOKENS, LABELS), Files(path="data"))[0].schema
    with pytest.raises(InputError, match="index out of range"):
        find("tokens").check(find("tokens").params(words=999), schema)


@pytest.mark.parametrize(
    ("x", "normalise", "expected"),
    [
        (TOKENS, "none", lambda x: x),
        (TOKENS, {"mean": [1, 2, 3, 4], "sd": 100}, lambda x: (x - torch.arange(1, 5)) / 100),
        (PHOTOS, {"mean": [0.5] * 3, "sd": [0.25] * 3}, lambda x: (x / 255 - 0.5) / 0.25),
        (PHOTOS, {"mean": 120, "sd": 60}, lambda x: x / 60 - 2),
    ],
)
def test_given_normalisation_holds_in_training_and_travels_in_the_model(find, tmp_path, x, normalise, expected):
    model = find("plain")
    cohort, predictor = trained(model, x, tmp_path / "model", normalise=normalise)
    rows = cohort.data.x[:9].float()
    torch.testing.assert_close(cohort.evaluate(lambda x: x, torch.arange(9).expand(2, -1))[0], expected(rows))
    outputs = cohort.engine.predict(expected(rows).expand(2, *rows.shape))[0]
    np.testing.assert_allclose(predictor.predict_proba(rows.numpy()), outputs.softmax(1), atol=1e-4)


def test_normalisation_for_other_channels_is_refused():
    with pytest.raises(InputError, match="2 values do not fit 3 channels"):
        from_memory((PHOTOS, LABELS), Files(path="data", normalise={"mean": [0, 0], "sd": 1}))


def test_modules_own_class_weight_takes_the_place_of_the_setting(find):
    model, schema = find("weighted"), from_memory((TOKENS, LABELS), Files(path="data"))[0].schema
    own = model.params(class_weight="balanced")
    assert model.build(own, schema)[0].out_features == 5 and not balances(own)
    assert model.shape(own, schema) != model.shape(model.params(), schema)
    assert balances(find("plain").params(class_weight="balanced"))

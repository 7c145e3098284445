"""Users' networks on the Triton kernels."""

import pytest
import torch

from paceline.models.custom.fused import Fused
from paceline.models.device import without_tf32
from paceline.models.engines.blocks import Drop, Pool, Unit
from paceline.models.training.cohort import Cohort
from tests.models.custom.test_engines import IMAGES, assert_as_alone, make_data, member, own

NET = """
class build(nn.Module):
    def __init__(self, num_classes, p=0.25):
        super().__init__()
        self.p, self.last = p, nn.LazyLinear(num_classes)
        self.a, self.b = nn.Conv2d(2, 5, 3, padding=1), nn.Conv2d(5, 20, 1)
        self.c = nn.Conv2d(20, 5, 3, padding="same", bias=False)
        self.m, self.n, self.o = nn.BatchNorm2d(5), nn.BatchNorm2d(20), nn.BatchNorm2d(5)

    def forward(self, x):
        {body}
        return self.last(F.dropout(h.view(h.size(0), -1), self.p / 2, self.training))
"""
FIRST = "h = self.m(self.a(x)).relu()"
EVERYTHING = (
    "h = F.dropout(F.relu(F.max_pool2d(self.m(self.a(x)), 2)), self.p, self.training); "
    "inner = F.dropout(F.relu(self.n(self.b(h)), inplace=True), self.p, self.training); "
    "h = self.o(self.c(inner)).relu_() + h"
)


def blocks(tmp_path, body):
    model = own(tmp_path, NET.format(body=body))
    leading = model.leading(model.params(), IMAGES)
    return leading and leading.blocks


def test_blocks_are_found_in_a_modules_calls(tmp_path):
    assert blocks(tmp_path, EVERYTHING) == (
        Unit("a", "m", 2, 5, 3, 24, bias=True),
        Pool(),
        Drop(0, 5),
        Unit("b", "n", 5, 20, 1, 6, bias=True, dropout=1),
        Unit("c", "o", 20, 5, 3, 6, skip=3),
    )
    assert len(blocks(tmp_path, f"{FIRST}; h = F.avg_pool2d(h, 2).tanh()")) == 1


@pytest.mark.parametrize(
    "body",
    [
        "h = self.a(x).relu()",
        "h = self.m(self.a(x)).tanh()",
        "h = self.m(self.a(2 * x)).relu()",
        f"self.m.eps = 0.1; {FIRST}",
        f"self.a.stride = (2, 2); {FIRST}",
        f"{FIRST}; h = torch.cat([h, x], 1)",
        f"{FIRST}; h = (self.o(self.c(self.n(self.b(h)).relu())) + h).relu()",
        f"{FIRST}; h = h + self.m(self.a(x)).relu()",
    ],
)
def test_network_that_the_kernels_do_not_cover_has_no_blocks(tmp_path, body):
    assert blocks(tmp_path, body) is None


@pytest.mark.triton
@pytest.mark.gpu
def test_members_train_on_the_kernels_as_each_does_alone(tmp_path):
    model, data = own(tmp_path, NET.format(body=EVERYTHING)), make_data(device=torch.device("cuda"))
    members = [member(model, 1, p=0.1, lambda2=1e-2), member(model, 2, p=0.4, eta=0.02)]
    with without_tf32():
        cohort = Cohort(
            model, members[0], data, 3, Fused(model, members[0].params, IMAGES, 3, data.device, torch.float32)
        )
        slots = [*map(cohort.add, members)]
        metrics = cohort.train_epoch()
        for slot in slots:
            module, subset = assert_as_alone(cohort, slot), cohort.subset(slot)
            loss = model.loss(module(subset.inputs.apply(data.x[subset.validation])), data.y[subset.validation])
            assert metrics[slot]["val_loss"] == pytest.approx(loss.item(), rel=1e-4)

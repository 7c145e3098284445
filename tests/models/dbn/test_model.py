import subprocess
import sys

import pytest
import torch

from paceline.models.data.dataset import Schema
from paceline.models.dbn import DBNModel, DBNParams
from paceline.models.errors import InputError
from tests.models import trained

MODEL, MNIST = DBNModel(), Schema((1, 28, 28), tuple(range(10)))


def test_default_network_is_the_papers():
    module = MODEL.build(DBNParams(), MNIST)
    assert [tuple(layer.weight.shape) for layer in module.layers] == [(1200, 784), (1200, 1200), (10, 1200)]
    assert module.keep == (0.8, 0.5, 0.5)
    assert MODEL.size(DBNParams(), MNIST) == sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("fine_tuning", ["backprop", "dropout", "noprop"])
def test_each_fine_tuning_learns_digits(fine_tuning):
    _, metrics = trained.train("dbn", trained.digits(), fine_tuning=fine_tuning, hidden1=64, hidden2=64, batch_size=32)
    assert metrics[0]["val_error"] < 0.25
    assert metrics[0]["val_loss"] < 1


@pytest.mark.parametrize("fine_tuning", ["backprop", "noprop"])
def test_squared_error_is_stable_at_the_default_eta_and_width(fine_tuning):
    _, metrics = trained.train("dbn", trained.table(), fine_tuning=fine_tuning, hidden1=32, epochs=8, batch_size=32)
    assert metrics[0]["val_loss"] < 0.05  # predicting the mean scores 1


def test_network_past_the_limit_is_refused_and_a_large_one_gets_fewer_slots():
    with pytest.raises(InputError, match=r"params\.hidden1.*limit"):
        MODEL.check(DBNParams(), Schema((3, 1024, 1024), (0, 1)))
    wide, gpu = DBNParams(hidden1=16_384, hidden2=16_384), torch.device("cuda")
    assert MODEL.slots(wide, MNIST, gpu) == 1 < MODEL.slots(DBNParams(), MNIST, gpu)


def test_settings_are_checked_without_torch():
    code = "import sys, paceline.models.dbn; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

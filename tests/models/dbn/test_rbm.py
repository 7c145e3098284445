from itertools import product
from types import SimpleNamespace

import torch

from paceline.models.dbn import DBNModel, DBNParams
from paceline.models.dbn.rbm import RBM, WEIGHT_DECAY
from paceline.models.training.subsets import DeviceData, Rows
from tests.models import trained

PATTERNS = torch.tensor([[1.0, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 0], [1, 0, 0, 0, 1, 1]])


def configurations(units):
    return torch.tensor(list(product([0.0, 1.0], repeat=units)))


def log_likelihood(data, weight, hidden_bias, visible_bias):
    """The mean of log p(v) by equations 1 and 2, summing over every state of every unit."""
    hidden = configurations(len(hidden_bias))

    def unnormalised(v):
        return ((v @ visible_bias)[:, None] + hidden @ hidden_bias + v @ weight.T @ hidden.T).logsumexp(1)

    return unnormalised(data).mean() - unnormalised(configurations(len(visible_bias))).logsumexp(0)


def parameters(rbm):
    return rbm.weight, rbm.hidden_bias, rbm.visible_bias


def test_cd1_brings_the_exact_likelihood_near_the_best_possible():
    data = PATTERNS.repeat(20, 1)
    rbm = RBM(data, 4, 0.3, torch.Generator().manual_seed(0))
    assert log_likelihood(data, *parameters(rbm)) < -3.5
    for _ in range(600):
        rbm.step(data, 0.05)
    # The best is log(1/3) = -1.10, and independent pixels reach -3.82.
    assert -1.3 < log_likelihood(data, *parameters(rbm)) < -1.09


def test_cd1_step_points_along_the_exact_gradient():
    data = PATTERNS.repeat(5000, 1)
    rbm = RBM(data, 4, 0.3, torch.Generator().manual_seed(0))
    rbm.hidden_bias += torch.tensor([1.0, -1, 0.5, 0])
    rbm.visible_bias += torch.linspace(-1, 1, 6)
    before = [value.clone().requires_grad_() for value in parameters(rbm)]
    objective = log_likelihood(PATTERNS, *before) - WEIGHT_DECAY / 2 * before[0].square().sum()
    rbm.step(data, 0.1)
    for old, new, exact in zip(before, parameters(rbm), torch.autograd.grad(objective, before), strict=True):
        assert torch.cosine_similarity((new - old).flatten(), exact.flatten(), 0) > 0.95


def test_trials_share_each_rbm_whose_settings_they_agree_on():
    stored, dataset = {}, trained.digits()
    shelf = SimpleNamespace(get=stored.get, put=stored.__setitem__)

    def start(seed=0, refit=False, **settings):
        subset = DeviceData(dataset, "unit", torch.device("cpu"), shelf).subset(Rows(refit=refit))
        return DBNModel().initial(
            DBNParams(**{"hidden1": 8, "hidden2": 8, "pretrain_epochs": 1} | settings), seed, subset
        )

    first, second = start(), start(seed=1, eta=0.3, p_h=0.9, fine_tuning="noprop")
    assert len(stored) == 2
    assert [name for name in first if not first[name].equal(second[name])] == ["layers.2.weight"]
    assert start(hidden2=12)["layers.0.weight"].equal(first["layers.0.weight"])
    assert len(stored) == 3
    for change in ({"pretrain_eta": 0.01}, {"pretrain_epochs": 2}, {"refit": True}):
        assert not start(**change)["layers.0.weight"].equal(first["layers.0.weight"])

    stored.clear()
    start(hidden2=12)
    assert start()["layers.1.weight"].equal(first["layers.1.weight"])  # whichever trial came first

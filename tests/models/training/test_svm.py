import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from paceline.models.training import svm

COSTS = (1.0, 1e-3, 0.05)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def problem(members=3, rows=150, width=12, classes=4, seed=0):
    """Overlapping classes, with features of unequal scale and far from zero, as a residual network's are."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=(members, rows))
    features = rng.normal(size=(classes, width))[labels] + rng.normal(size=(members, rows, width))
    return torch.tensor(features * rng.uniform(0.1, 5, width) + 6, dtype=torch.float32), torch.tensor(labels)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("standardise", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(150, 12), (30, 50)])
def test_scores_agree_with_scikit_learn(device, standardise, rows, width):
    features, labels = problem(rows=rows + 20, width=width)
    features[..., 0] = 0.3  # a constant feature has no spread to divide by
    weights = svm.fit(features[:, :rows].to(device), labels[:, :rows].to(device), 4, COSTS, standardise).cpu()
    for member, (x, y) in enumerate(zip(features.double().numpy(), labels.numpy(), strict=True)):
        x = StandardScaler().fit(x[:rows]).transform(x) if standardise else x
        for place, cost in enumerate(COSTS):
            reference = LinearSVC(C=cost, dual=False, tol=1e-12, max_iter=10_000).fit(x[:rows], y[:rows])
            ours = svm.decide(features[member], weights[member, place])
            np.testing.assert_allclose(ours, reference.decision_function(x), atol=1e-4)


@pytest.mark.parametrize("elements", [1, 400, 5000])
def test_weights_do_not_depend_on_how_the_work_is_divided(monkeypatch, elements):
    features, labels = problem()
    expected = svm.fit(features, labels, 4, COSTS)
    monkeypatch.setitem(svm.ELEMENTS, "cpu", elements)
    torch.testing.assert_close(svm.fit(features, labels, 4, COSTS), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_member_with_wild_features_leaves_its_neighbours_unchanged(bad):
    features, labels = problem()
    expected = svm.fit(features, labels, 4, COSTS)
    features[1, 7] = bad
    weights = svm.fit(features, labels, 4, COSTS)
    torch.testing.assert_close(weights[::2], expected[::2])
    assert weights[1].isnan().all() or np.isfinite(bad)


def test_large_c_on_separable_features_takes_few_steps(monkeypatch):
    features, labels = problem(1, 1000, 100)
    steps, line_search = [], svm._line_search
    monkeypatch.setattr(svm, "_line_search", lambda *args: steps.append(1) or line_search(*args))
    svm.fit(features, labels, 4, [100.0])
    assert len(steps) < 40


@given(st.integers(1, 60), st.integers(1, 25), st.integers(2, 5), st.floats(-4, 2), st.integers(0, 99))
def test_gradient_vanishes_at_the_solution(rows, width, classes, exponent, seed):
    features, labels = problem(1, rows, width, classes, seed)  # with few rows, some classes have none
    cost = 10**exponent
    weights = svm.fit(features, labels, classes, [cost])[0, 0].requires_grad_()
    signs = 2 * torch.nn.functional.one_hot(labels[0], classes) - 1
    objective = weights.square().sum() / 2 + cost * (1 - signs * svm.decide(features[0], weights)).relu().square().sum()
    assert torch.autograd.grad(objective, weights)[0].norm() < 1e-4 * weights.norm()

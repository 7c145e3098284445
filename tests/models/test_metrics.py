import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from paceline.models import figures
from paceline.models.metrics import BUILT_IN


def ours(name, outputs, targets):
    return BUILT_IN[name].compute(torch.tensor(outputs), torch.tensor(targets))


@given(st.integers(0, 10**6), st.integers(2, 5), st.booleans())
def test_class_metrics_equal_scikit_learns_even_with_ties(seed, classes, multilabel):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(12, classes))[random.integers(12, size=40)]
    if multilabel:
        truth = hot = np.r_[
            np.ones((1, classes), int), np.zeros((1, classes), int), random.integers(2, size=(38, classes))
        ]
        scores, said = logits, logits > 0
        balanced = np.mean([*map(metrics.balanced_accuracy_score, truth.T, said.T, strict=True)])
    else:
        truth = np.r_[:classes, random.integers(classes, size=40 - classes)]
        scores, said, hot = torch.tensor(logits).softmax(1).numpy(), logits.argmax(1), np.eye(classes)[truth]
        balanced = metrics.balanced_accuracy_score(truth, said)
    binary = classes == 2 and not multilabel
    columns = (hot[:, 1], scores[:, 1]) if binary else (hot, scores)
    assert ours("val_auc", logits, truth) == pytest.approx(metrics.roc_auc_score(*columns))
    assert ours("val_average_precision", logits, truth) == pytest.approx(metrics.average_precision_score(*columns))
    assert ours("val_f1", logits, truth) == pytest.approx(
        metrics.f1_score(truth, said, average="binary" if binary else "macro")
    )
    assert ours("val_balanced_error", logits, truth) == pytest.approx(1 - balanced)


def test_confident_rows_keep_their_order():
    assert ours("val_auc", np.array([[0.0, 90], [0, 80], [0, -5]]), np.array([1, 0, 0])) == 1


def test_regression_metrics_equal_scikit_learns():
    truth, said = np.random.default_rng(0).normal(size=(2, 30, 3))
    assert ours("val_mae", said, truth) == pytest.approx(metrics.mean_absolute_error(truth, said))
    assert ours("val_r2", said, truth) == pytest.approx(metrics.r2_score(truth, said))


@pytest.mark.parametrize("rows", [1000, 80_000])
def test_interval_is_the_binomial_one_at_any_size(rows):
    wrong = (torch.arange(rows) % 5 == 0).double()
    found = figures.describe(lambda outputs, _: outputs.mean().item(), wrong[None], wrong, wrong, torch.ones(()))
    half = 1.96 * (0.2 * 0.8 / rows) ** 0.5
    assert found["interval"] == pytest.approx([0.2 - half, 0.2 + half], abs=0.25 * half) and found["trivial"] == 1


def test_copies_within_a_group_do_not_narrow_the_interval():
    groups = np.random.default_rng(0).permutation(np.arange(1000) % 100)
    wrong = torch.tensor(groups % 5 == 0).double()
    found = figures.describe(lambda outputs, _: outputs.mean().item(), wrong[None], wrong, wrong, None, groups)
    assert found["interval"] == pytest.approx([0.2 - 0.078, 0.2 + 0.078], abs=0.02)

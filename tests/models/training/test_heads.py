import math

import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from paceline.models.engine import OPTIMIZER
from paceline.models.training import svm
from paceline.models.training.heads import export_members, score_heads
from paceline.models.training.subsets import Rows
from tests.models import trained

HEADS = ("softmax", "svm@0.01", "svm@0.0001", "standardised_svm@0.1")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_member_is_fitted_and_scored_on_its_own_fold(device, card):
    if card:
        card.capability = 7, 5  # Triton's interpreter would take a minute
    cohort, metrics = trained.classifier(rows=[Rows(3, fold) for fold in range(3)], device=device)
    for slot, scores in zip([2, 0], score_heads(cohort, [2, 0], HEADS), strict=True):
        (x, y), held = (
            (
                cohort.evaluate(cohort.engine.features, rows.expand(cohort.slots, -1))[slot].double().cpu().numpy(),
                cohort.data.y[rows].cpu().numpy(),
            )
            for rows in (cohort.subset(slot).train, cohort.subset(slot).validation)
        )
        references = {
            "svm@0.01": LinearSVC(C=0.01, tol=1e-8),
            "svm@0.0001": LinearSVC(C=0.0001, tol=1e-8),
            "standardised_svm@0.1": make_pipeline(StandardScaler(), LinearSVC(C=0.1, tol=1e-8)),
        }
        expected = {name: 1 - reference.fit(x, y).score(*held) for name, reference in references.items()}
        assert scores == pytest.approx(expected | {"softmax": metrics[slot]["val_error"]})


@pytest.mark.pretend(capability=(7, 5))
def test_svm_that_the_gpu_has_no_room_for_is_fitted_on_the_cpu(monkeypatch):
    cohort, _ = trained.classifier(device="cuda")
    expected, fit, places = score_heads(cohort, [0, 1], HEADS[:2]), svm.fit, []

    def cramped(features, *arguments):
        places.append(features.device.type)
        if features.is_cuda:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return fit(features, *arguments)

    monkeypatch.setattr(svm, "fit", cramped)
    assert score_heads(cohort, [0, 1], HEADS[:2]) == expected and places == ["cuda", "cpu"]


def test_diverged_member_scores_infinity_and_leaves_its_neighbour_unchanged():
    cohort, _ = trained.classifier()
    before = score_heads(cohort, [0, 1], HEADS)
    member, state = cohort.members[0], cohort.engine.state(0)
    cohort.remove(0)
    cohort.add(member, {name: t * torch.nan if t.is_floating_point() else t for name, t in state.items()})
    assert score_heads(cohort, [0, 1], HEADS) == [dict.fromkeys(HEADS, math.inf), before[1]]


def test_regression_is_scored_in_the_users_units():
    cohort, metrics = trained.regressor()
    assert score_heads(cohort, [1], ("softmax",)) == [{"softmax": pytest.approx(metrics[1]["val_error"])}]


def test_export_has_no_optimizer_state_and_needs_no_validation_rows():
    cohort, _ = trained.classifier(rows=[Rows(refit=True)])
    (state,) = export_members(cohort, [0], "svm@0.01")
    assert state["head/svm"].shape == (10, 17)
    assert not any(name.startswith(OPTIMIZER) for name in state)

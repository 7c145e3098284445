"""The worker's side, with real networks and no Ray."""

from dataclasses import replace

import pytest
import torch

from paceline.models.data.loading import load
from paceline.models.engines.reference import ReferenceEngine
from paceline.models.sresnet import SResNetModel
from paceline.models.sresnet.simd.engine import SimdEngine
from paceline.models.training import svm
from paceline.search.storage.file_store import Store
from paceline.search.worker import training as module
from paceline.search.worker.messages import Assignment, Reply
from paceline.search.worker.training import Training
from tests.search.simulation import spec_of

TINY = {"depth": 4, "width": 2, "dense": 8, "epochs": 3, "batch_size": 512}
DATASET = load("digits")[0]


def trial(number, **values):
    return Assignment(f"trial-{number}", "trial", TINY | values, seed=number)


def start(assignments, model=None, store=None, cohort=4, **spec):
    spec = spec_of(resources={"cohort": cohort}, **spec)
    training = Training(spec, model or Limited(), DATASET, torch.device("cpu"), store)
    training.apply(Reply(assignments=assignments))
    return training


def finish(training):
    while training.busy:
        training.train_epoch()
    return {report.key: report for report in training.request("w").reports}


def alone(assignment):
    return finish(start([assignment], cohort=1))[assignment.key]


class Cramped(ReferenceEngine):
    def step(self, batch):
        if self._slots * next(iter(self._modules.values())).width > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().step(batch)


class Limited(SResNetModel):
    """On a device with room for a total width of 4, and with a bug at p_s = 0."""

    def __init__(self):
        self.sizes = []

    def engine(self, params, schema, slots, device):
        self.sizes.append(slots)
        return Cramped(self, params, schema, slots, device)

    def plain_engine(self):
        return Cramped

    def forward(self, module, x, key):
        if module.p_s == 0:
            raise ZeroDivisionError("p_s")
        return super().forward(module, x, key)


def test_trials_of_different_shapes_advance_together_and_as_they_would_alone():
    assignments = [trial(0), trial(1, width=3), trial(2, eta=0.01), trial(3, depth=6)]
    training = start(assignments)
    training.train_epoch()
    assert [len(report.curve) for report in training._reports.values()] == [1] * 4
    assert finish(training) == {assignment.key: alone(assignment) for assignment in assignments}


def test_cohort_grows_and_shrinks_with_demand_without_changing_a_result():
    model = Limited()
    training = start([trial(0, width=1, epochs=7)], model)
    training.train_epoch()
    training.apply(Reply(assignments=[trial(n, width=1, epochs=1) for n in (1, 2, 3)]))
    assert finish(training)["trial-0"] == alone(trial(0, width=1, epochs=7))
    assert model.sizes == [1, 1, 4, 1]  # the first is the check's


def test_out_of_memory_shrinks_the_cohort_and_only_a_trial_too_large_alone_fails():
    assignments = [trial(0), trial(1), trial(2), trial(3, width=5), trial(4)]
    training = start(assignments, Limited())
    reports = finish(training)
    assert "too large to run alone" in reports.pop("trial-3").reason
    assert reports == {key: alone(trial(int(key[-1]))) for key in reports} and len(reports) == 4
    assert training.request("w").notes == {"the device ran out of memory, so the cohort was made smaller"}


def test_trial_that_raises_or_diverges_ends_alone():
    reports = finish(start([trial(0, width=1), trial(1, width=1, p_s=0), trial(2, width=1, eta=1e30)], Limited()))
    assert reports["trial-0"] == alone(trial(0, width=1))
    assert (reports["trial-1"].end, reports["trial-1"].reason) == ("failed", "ZeroDivisionError: p_s")
    assert (reports["trial-2"].end, len(reports["trial-2"].curve)) == ("diverged", 1)


def test_trial_that_its_engine_fails_goes_on_as_the_plain_module(monkeypatch):
    step = SimdEngine.step
    monkeypatch.setattr(SimdEngine, "replayable", False)
    monkeypatch.setattr(SimdEngine, "step", lambda self, batch: 1 / 0 if batch.step.max() > 2 else step(self, batch))
    training = start([trial(0)], SResNetModel())
    report = finish(training)["trial-0"]
    (note,) = training.request("w").notes
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    assert report == finish(start([trial(0)], SResNetModel()))["trial-0"] and report.end == "complete"
    assert note.startswith("a trial went on as the plain module") and "ZeroDivisionError" in note


def test_heads_that_run_out_of_memory_are_fitted_again_in_a_smaller_cohort(monkeypatch):
    assignments = [replace(trial(number, epochs=1, svm_c=0.01), kind="confirm") for number in range(2)]
    expected, fit = {assignment.key: alone(assignment) for assignment in assignments}, svm.fit

    def cramped(features, *arguments):
        if len(features) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return fit(features, *arguments)

    monkeypatch.setattr(svm, "fit", cramped)
    training = start(assignments)
    assert finish(training) == expected and len(expected["trial-0"].heads) == 3
    assert training.request("w").notes == {"the device ran out of memory, so the cohort was made smaller"}


def test_trial_that_runs_past_its_time_is_pruned_but_a_confirmation_is_not():
    assignments = [trial(0), replace(trial(1, head="softmax"), kind="confirm")]
    late, confirmed = finish(start(assignments, budget={"trials": 2, "trial_time": 1e-9})).values()
    assert (late.end, len(late.curve), confirmed.end) == ("pruned", 1, "complete") and "trial_time" in late.reason


def test_folds_are_members_of_one_cohort_and_their_scores_are_averaged():
    model = Limited()
    report = finish(start([trial(0, width=1)], model, cohort=1, folds=3))["trial-0"]
    assert (model.sizes, report.end) == ([1, 3], "complete")
    errors = report.curve[-1]["val_error"] * len(DATASET.y)  # three folds of 479 rows: each row is scored once
    assert errors == pytest.approx(round(errors), abs=1e-3)


@pytest.mark.parametrize(
    ("damage", "epochs_again"),
    [
        (None, 1),
        (lambda content: content[:100], 3),
        (lambda content: content[:-60] + bytes(60), 3),
        (lambda content: content[:-2000] + bytes(1000) + content[-1000:], 3),
    ],
)
def test_trial_goes_on_from_its_checkpoint_to_the_very_same_result(tmp_path, monkeypatch, damage, epochs_again):
    monkeypatch.setattr(module, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(module, "CHECKPOINT_SHARE", float("inf"))
    store = Store(str(tmp_path))
    first = start([trial(0)], store=store)
    first.train_epoch()
    first.train_epoch()
    assert store.names() == ["checkpoints/trial-0"]
    if damage:
        store.put("checkpoints/trial-0", damage(store.get("checkpoints/trial-0")))
    second = start([trial(0)], store=store)
    for _ in range(epochs_again):
        second.train_epoch()
    assert second.request("w").reports == [alone(trial(0))]
    second.apply(Reply(stop=["trial-0"]))
    assert store.names() == []


def test_worker_asks_for_a_quarter_more_than_its_cohort_holds():
    assert start([trial(0)], cohort=32).request("w").capacity == 40

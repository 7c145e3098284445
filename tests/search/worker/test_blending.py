"""The ensemble of trials, through the real coordinator and a real worker's training, without Ray."""

import numpy as np
import pytest
import torch

from paceline.models import checksums
from paceline.models.predictor import Predictor
from paceline.search.checks.problem import Problem
from paceline.search.spec.study_spec import parse_spec
from paceline.search.stages import verdict
from paceline.search.stages.coordinator import Coordinator
from paceline.search.studies import Studies
from paceline.search.worker import training as worker
from paceline.search.worker.messages import OUTPUTS, Assignment, Reply

CPU = torch.device("cpu")


@pytest.fixture
def problem(tmp_path):
    random = np.random.default_rng(0)
    x = random.standard_normal((500, 3)).astype(np.float32)
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, 0] * x[:, 1] + 0.5 * random.standard_normal(500))
    params = {"width": [8, 12, 16], "epochs": 4, "batch_size": 64, "eta": 0.1}
    spec = {"name": "a", "model": "mlp", "data": {"path": "rows.npz"}, "params": params, "pruner": "none", "folds": 2}
    return Problem.of(parse_spec(spec | {"confirm": {"top": 1, "seeds": 2}}), tmp_path)


def drive(study, problem, before_blend=lambda: None):
    coordinator = Coordinator(study, problem.space)
    coordinator.advance()
    training = worker.Training(study.spec, problem.space.model, problem.dataset, CPU, study.store)
    while not coordinator.done:
        reply = coordinator.exchange(training.request("worker"))
        if any(assignment.kind == "ensemble" for assignment in reply.assignments):
            before_blend()
        training.apply(reply)
        training.train_epoch()
    return coordinator


@pytest.mark.parametrize("trials_win", [True, False])
def test_trials_are_the_model_only_if_they_beat_the_winners_seeds(problem, tmp_path, trials_win):
    study = Studies().admit(problem.space.spec)
    store, data = study.store / OUTPUTS, worker.DeviceData(problem.dataset, "standard", CPU)
    truth = data.y[torch.cat([data.subset(worker.Rows(2, fold)).validation for fold in range(2)])]

    def plant():
        """Trials 0 and 2 err in opposite ways, so together they are exact, unless a common error is added."""
        for number, error in enumerate([0.1, 5, -0.11]):
            store.put(
                f"trial-{number}", checksums.dumps({OUTPUTS: truth + error + 9 * (not trials_win) * (number != 1)})
            )

    coordinator = drive(study, problem, plant)
    (winner, selection), refit = coordinator.choice, coordinator.stage
    verdict.test_and_export(study, problem, winner, selection.head, refit.members(), refit.model)
    (study.store / refit.model).download(tmp_path / "model")
    widths = [params.width for params in Predictor.load(tmp_path / "model").settings]
    if trials_win:
        assert selection.ensemble.trials == [0, 2] and selection.ensemble.value < selection.ensemble.seeds_value
        assert widths == [study.trials()[number].params["width"] for number in (0, 2)]
    else:
        assert selection.ensemble is None and widths == [winner.params["width"]] * 2
    again = Coordinator(study, problem.space)
    again.advance()
    assert again.done and again.choice[1].ensemble == selection.ensemble


def test_kept_outputs_are_the_best_epochs_across_a_resume(problem, monkeypatch):
    monkeypatch.setattr(worker, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(worker, "CHECKPOINT_SHARE", 1e9)
    spec = problem.space.spec.model_copy(update={"folds": 1, "maximize": ["val_loss"]})  # so the first epoch is best
    study, work = Studies().admit(spec), [Assignment("trial-0", "trial", {"epochs": 4, "width": 8}, 0)]
    first = worker.Training(spec, problem.space.model, problem.dataset, CPU, study.store)
    first.apply(Reply(assignments=work))
    first.train_epoch()
    first.train_epoch()
    second = worker.Training(spec, problem.space.model, problem.dataset, CPU, study.store)
    errors = [row["val_error"] for report in second.finish(work) for row in report.curve]
    outputs = checksums.loads((study.store / OUTPUTS).get("trial-0"))[OUTPUTS].numpy()
    assert max(errors[:2]) > max(errors[2:])
    assert np.sqrt(np.mean((outputs - problem.dataset.y[problem.dataset.train_size :]) ** 2)) == pytest.approx(
        max(errors), rel=1e-5
    )

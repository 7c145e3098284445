"""Each folder here is a home that a release wrote. It is never regenerated: every later release must open it whole."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.models.data.loading import load as load_data
from paceline.search import load, load_model
from paceline.search.checks.problem import Problem
from paceline.search.driver.running import check_origin
from paceline.search.errors import Conflict
from paceline.search.spec.study_spec import parse_spec
from paceline.search.stages.coordinator import Coordinator
from paceline.search.storage.record import FORMAT
from paceline.search.studies import Studies
from paceline.search.worker.training import Training


@pytest.fixture(params=range(1, FORMAT + 1))
def expected(request, home):
    Path(__file__).with_name(f"format-{request.param}").copy(home)
    return json.loads((home / "expected.json").read_text())


def test_finished_study_shows_its_result_and_its_model_predicts_as_it_did(expected):
    result = load("finished")
    assert {key: result.summary[key] for key in expected["summary"]} == expected["summary"]
    assert [trial.curve for trial in Studies().get("finished").trials()] == expected["curves"]
    assert result.model.predict(load_data("digits")[1]().x).tolist() == expected["predictions"]


def test_stopped_study_goes_on_from_its_checkpoint(expected):
    study = Studies().get("stopped")
    problem = Problem.of(study.spec, Path())
    check_origin(study, problem.origin())
    coordinator = Coordinator(study, problem.space)
    training = Training(study.spec, problem.space.model, problem.dataset, torch.device("cpu"), study.store)
    training.apply(coordinator.exchange(training.request("worker")))
    training.train_epoch()
    [report] = training.request("worker").reports
    assert len(report.curve) == expected["checkpoint_epochs"] + 1
    assert report.curve[-1]["val_loss"] == pytest.approx(expected["next_val_loss"], rel=0.02)


@pytest.mark.parametrize("expected", [1], indirect=True)
def test_study_of_format_1_is_extended_under_its_own_rules_whatever_the_defaults_are_now(expected):
    content = dict(Studies().get("finished").record().spec, budget={"trials": 6})
    pruner = content.pop("pruner")
    spec = Studies().admit(parse_spec(content)).spec
    assert (spec.pruner, spec.scored_at, spec.confirm.racing, spec.budget.trials) == (pruner, "last", False, 6)
    with pytest.raises(Conflict, match="scored_at"):
        Studies().admit(parse_spec(content | {"scored_at": "best"}))


def test_exported_ensemble_of_trials_predicts_as_it_did():
    folder = Path(__file__).with_name("model-2")
    model, expected = load_model(folder), json.loads((folder / "expected.json").read_text())
    assert [params.width for params in model.settings] == [3, 5]
    np.testing.assert_allclose(model.predict_proba(expected["rows"]), expected["probabilities"], atol=1e-5)

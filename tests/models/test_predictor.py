import json

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix

from paceline.models.errors import InputError
from paceline.models.predictor import Predictor
from paceline.models.training.heads import export_members, score_heads
from tests.models import trained


@pytest.fixture(scope="module")
def cohort():
    return trained.classifier()[0]


@pytest.fixture(scope="module")
def split():
    return trained.validation(trained.digits())


def predictor_of(cohort, head="softmax", members=None):
    members = members or export_members(cohort, [0, 1], head)
    return Predictor(cohort.model, cohort.members[0].params, cohort.data.schema, head, members)


@pytest.mark.parametrize("head", ["softmax", "svm@0.01", "standardised_svm@0.1"])
def test_loaded_model_makes_the_errors_that_its_cohort_made(cohort, split, head, tmp_path):
    predictor_of(cohort, head).save(tmp_path / "model")
    loaded = Predictor.load(tmp_path / "model")
    report, errors = loaded.evaluate(split), [scores[head] for scores in score_heads(cohort, [0, 1], (head,))]
    assert report == json.loads(json.dumps(report)) == predictor_of(cohort, head).evaluate(split)
    assert (report["errors"], report["seeds"]) == (errors, 2)
    assert (report["mean"], report["sd"]) == pytest.approx((np.mean(errors), np.std(errors, ddof=1)))

    truth, predicted = np.array(trained.NAMES)[split.y], loaded.predict(split.x)
    assert report["ensemble"] == report["metrics"]["val_error"] == np.mean(truth != predicted) < 0.5
    assert report["confusion"] == confusion_matrix(truth, predicted, labels=report["classes"]).tolist()
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == [
        "model.json",
        "requirements.txt",
        "weights.safetensors",
    ]


def test_softmax_ensemble_averages_probabilities(cohort, split):
    rows = cohort.subset(0).validation.expand(cohort.slots, -1)
    expected = cohort.evaluate(cohort.engine.predict, rows)[:2].softmax(2).mean(0).argmax(1)
    assert predictor_of(cohort).predict(split.x).tolist() == [trained.NAMES[index] for index in expected]


@pytest.mark.parametrize("head", ["softmax", "svm@0.01"])
def test_probabilities_and_the_test_loss_are_the_softmaxs_whatever_the_head(cohort, split, head):
    rows = cohort.subset(0).validation.expand(cohort.slots, -1)
    expected = cohort.evaluate(cohort.engine.predict, rows)[:2].softmax(2).mean(0).numpy()
    predictor = predictor_of(cohort, head)
    assert predictor.predict_proba(split.x) == pytest.approx(expected, abs=1e-4)
    loss = predictor.evaluate(split, "val_loss", np.arange(10))["objective"]
    assert loss["ensemble"] == pytest.approx(-np.log(expected[np.arange(len(split.y)), split.y]).mean(), rel=1e-3)
    assert (loss["name"], loss["trivial"]) == ("loss", pytest.approx(np.log(10)))


def test_regression_predicts_in_the_users_units(tmp_path):
    (cohort, metrics), split = trained.regressor(), trained.validation(trained.table())
    predictor_of(cohort).save(tmp_path)
    loaded = Predictor.load(tmp_path)
    report, values = loaded.evaluate(split), loaded.predict(split.x)
    assert loaded.schema == cohort.data.schema
    assert report["errors"] == pytest.approx([metrics[slot]["val_error"] for slot in (0, 1)], rel=1e-4)
    assert report["ensemble"] == pytest.approx(np.sqrt(np.mean((values - split.y) ** 2)), rel=1e-4)
    assert report["ensemble"] < 0.3 * split.y.std(0).mean()
    assert "confusion" not in report


def test_diverged_seed_is_counted_and_left_out_of_the_ensemble(cohort, split):
    sound, broken = export_members(cohort, [0, 1], "softmax")
    broken["output.bias"][0] = torch.nan
    report = predictor_of(cohort, members=[broken, sound]).evaluate(split)
    assert report == predictor_of(cohort, members=[sound]).evaluate(split) | {"diverged": 1, "sd": None}
    with pytest.raises(InputError, match="diverged"):
        predictor_of(cohort, members=[broken])


def test_rows_that_have_no_prediction_are_refused(cohort):
    predictor, x = predictor_of(cohort), np.zeros((300, 1, 8, 8), np.float32)
    assert predictor.predict(x[:0]).shape == (0,)
    with pytest.raises(InputError, match=r"shape \[63\] do not fit the input shape \[1, 8, 8\]"):
        predictor.predict(x.reshape(300, 64)[:, 1:])
    x[289, 0, 3, 3] = np.nan
    with pytest.raises(InputError, match=r"row 289 \(counting from 0\): a value is missing"):
        predictor.predict(x)
    x[289] = 3e38
    with pytest.raises(InputError, match="row 290: no finite prediction"):
        predictor.predict(x)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.json", '{"format": 99}', "format 99"),
        ("model.json", "[", "JSON"),
        ("weights.safetensors", "cut", "weights.safetensors is damaged"),
        ("weights.safetensors", None, "No such file"),
    ],
)
def test_damaged_folder_is_refused_with_the_cause(cohort, tmp_path, name, content, cause):
    predictor_of(cohort).save(tmp_path)
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"(?s)cannot load the model.*{cause}"):
        Predictor.load(tmp_path)

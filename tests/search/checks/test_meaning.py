"""What would train, but not as its user means it, gives the right result or is refused with the cause."""

import textwrap

import numpy as np
import pandas as pd
import pytest
import torch

from paceline.api.cli.report import describe
from paceline.models.data.loading import load, read_inputs
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from paceline.models.predictor import Predictor
from paceline.models.training import heads
from paceline.models.training.cohort import Member
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData
from paceline.search.checks.problem import Problem
from paceline.search.driver.running import check
from paceline.search.results.summary import summarise
from paceline.search.spec.parsing import parse_text
from paceline.search.spec.study_spec import parse_spec
from tests.search.simulation import Simulation

X = np.random.default_rng(0).normal(size=(400, 4)).round(3)
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(label=np.where(X[:, 0] + X[:, 1] > 0, "yes", "no"))
NET = """
import torch
from torch import nn
import torch.nn.functional as F
def build(input_shape, num_classes, hidden=8, unused=0.5):
    return nn.Sequential(nn.Linear(input_shape[0], hidden), nn.Tanh(), nn.Linear(hidden, {outputs}), {ending})
"""


@pytest.fixture
def problem(tmp_path):
    def make(table=TABLE, outputs="num_classes", ending="", source="", data=(), **changes):
        table.to_csv(tmp_path / "table.csv", index=False)
        (tmp_path / "net.py").write_text(NET.format(outputs=outputs, ending=ending) + textwrap.dedent(source))
        spec = {"name": "s", "model": "net.py:build", "data": {"path": "table.csv"} | dict(data)} | changes
        return Problem.of(parse_spec(spec), tmp_path)

    return make


def trained(problem, device="cpu"):
    """The predictor, and the last metrics."""
    model, params = problem.space.model, problem.space.params({"epochs": 8, "batch_size": 32, "eta": 0.2})
    selector, member = (
        Selector(model, DeviceData(problem.dataset, model.scaling, torch.device(device))),
        Member(params, 0),
    )
    cohort = selector.cohort(member, 2)
    assert selector.select(member).notes == ()
    cohort.add(member)
    metrics = [cohort.train_epoch()[0] for _ in range(params.epochs)][-1]
    return Predictor(
        model, params, problem.dataset.schema, "softmax", heads.export_members(cohort, [0], "softmax")
    ), metrics


def test_every_way_to_predict_takes_columns_by_name_and_ignores_what_training_did(problem, tmp_path):
    import pyarrow

    predictor, _ = trained(problem(TABLE.assign(store=1001, No=range(1, 401))))
    expected = predictor.predict(np.c_[X, np.full(400, 1001)])
    assert (expected == TABLE["label"]).mean() > 0.95
    new = TABLE.assign(store=1207, No=0).iloc[:, ::-1]
    new.to_csv(tmp_path / "new.csv", index=False)
    ways = new, pyarrow.table(new), new.to_dict("list"), new.to_dict("records"), new.to_records(index=False)
    for rows in (*ways, read_inputs(tmp_path / "new.csv", predictor.schema), np.c_[X, np.ones((400, 2))]):
        assert predictor.predict(rows).tolist() == expected.tolist()
    assert predictor.predict(new.iloc[7]).tolist() == [expected[7]]


@pytest.mark.parametrize(
    ("ending", "source", "cause"),
    [
        ("nn.Softmax(1)", "", "ends in a softmax"),
        ("nn.Sigmoid()", "loss = nn.CrossEntropyLoss(label_smoothing=0.1)", "ends in a sigmoid"),
        ("Own()", "class Own(nn.Module):\n  def forward(self, z): return z.exp() / z.exp().sum(1, True)", "a softmax"),
        (
            "Own()",
            "class Own(nn.Module):\n  def forward(self, z): return z if self.training else z.softmax(1)",
            "a softmax",
        ),
        ("", "loss = nn.NLLLoss()", "takes log-probabilities"),
        (
            "",
            "class Own(nn.Sequential): training_step = 0\ndef build(shape, count): return Own(nn.Linear(4, count))",
            "training_step",
        ),
    ],
)
def test_network_that_its_loss_would_misread_is_refused(problem, ending, source, cause):
    with pytest.raises(InputError, match=cause):
        problem(ending=ending, source=source)


@pytest.mark.parametrize(
    ("outputs", "ending", "source"),
    [
        ("num_classes", "nn.LogSoftmax(1)", ""),
        ("num_classes", "nn.LogSoftmax(1)", "loss = nn.NLLLoss()"),
        ("num_classes", "nn.Softmax(1)", "def loss(p, y): return F.nll_loss(p.log(), y)"),
        (1, "", ""),
        (1, "nn.Flatten(0)", "loss = nn.BCEWithLogitsLoss()"),
        (1, "nn.Sigmoid()", ""),
        (1, "nn.Sigmoid()", "loss = nn.BCELoss()\nmetrics = {'brier': lambda p, y: (p - y).square().mean()}"),
    ],
)
def test_other_endings_train_and_predict(problem, outputs, ending, source):
    predictor, metrics = trained(problem(outputs=outputs, ending=ending, source=source))
    assert (predictor.predict(TABLE) == TABLE["label"]).mean() > 0.95
    assert 0 < metrics["val_loss"] < 0.2 and metrics.get("brier", 0) < 0.05


SEVERAL = TABLE.drop(columns="label").assign(up=(X[:, 0] > 0) * 1, right=(X[:, 1] > 0) * 1, far=(X[:, 2] > 0) * 1)
MULTILABEL = {"task": "multilabel", "label": ["up", "right", "far"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"source": "loss = nn.BCEWithLogitsLoss()"},
        {"ending": "nn.Sigmoid()", "source": "loss = nn.BCELoss()"},
        {"model": "dbn", "params": {"hidden1": 32, "hidden2": 32, "fine_tuning": "backprop", "optimizer": "sgd"}},
    ],
)
def test_multilabel_gives_a_yes_or_no_for_each_label(problem, settings):
    found = problem(SEVERAL, data=MULTILABEL, **settings)
    predictor, metrics = trained(found)
    wrong = (predictor.predict(SEVERAL) != SEVERAL[["up", "right", "far"]].to_numpy()).mean()
    assert wrong < (0.5 if "model" in settings else 0.1) and metrics["val_loss"] > 0
    assert predictor.evaluate(found.read_test())["mean"] == pytest.approx(wrong, abs=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.triton])])
def test_sresnets_engines_agree_with_the_plain_module_on_multilabel_data(problem, tmp_path, device):
    np.savez(tmp_path / "images.npz", x=np.repeat(X[:60, None], 4, 1), y=X[:60, :3] > 0)
    found = problem(model="sresnet", data={"path": "images.npz", "task": "multilabel"})
    selector = Selector(found.space.model, DeviceData(found.dataset, "standard", torch.device(device)))
    assert selector.select(Member(found.space.params({"depth": 4, "batch_size": 8}), 0)).notes == ()


def test_rows_of_0_and_1_lead_to_multilabel_and_never_to_a_standardised_bce(problem, tmp_path):
    with pytest.raises(InputError, match="task: multilabel"):
        problem(SEVERAL, source="loss = nn.BCEWithLogitsLoss()", data=MULTILABEL | {"task": "regression"})
    np.savez(tmp_path / "hot.npz", x=X, y=X[:, :3] > 0)
    with pytest.raises(InputError, match="task: multilabel"):
        load(Files(path=str(tmp_path / "hot.npz")))


def test_searched_parameter_that_changes_nothing_is_named(problem):
    (note,) = problem(params={"unused": {"low": 0, "high": 1}, "hidden": [4, 8], "eta": [0.1, 0.2]}).notes
    assert note.startswith("params.unused is searched, but seems to change nothing")
    (note,) = problem(model="dbn", params={"pretrain_eta": [0.1, 0.2], "p_h": [0.5, 1]}).notes
    assert note.startswith("params.pretrain_eta")


@pytest.mark.parametrize(
    ("baseline", "cause"), [({"eta": 0.5}, "lies outside params.eta"), ({"momentum": 0}, "ignored")]
)
def test_baseline_that_would_be_dropped_is_refused(problem, baseline, cause):
    with pytest.raises(InputError, match=cause):
        problem(params={"eta": {"low": 0.01, "high": 0.1}}, baseline=baseline)


@pytest.mark.parametrize(
    "text", ["[0,001, 0,01]", "[0,5, 0,9]", "[0,001,0,01]", "{low: 0,5, high: 1}", "[1,000, 10,000]"]
)
def test_decimal_commas_in_a_spec_are_refused(text):
    with pytest.raises(InputError, match=r"line 2 has \d+,\d+; write"):
        parse_text(f"params:\n  lambda2: {text}")


def test_ordinary_lists_and_leading_zeros_are_read_as_meant():
    assert parse_text("{a: [16,32,64], b: [0, 1], c: 010, d: [0.5,0.9, 1]}") == {
        "a": [16, 32, 64],
        "b": [0, 1],
        "c": 10,
        "d": [0.5, 0.9, 1],
    }


def test_summary_shows_the_label_the_task_and_the_columns(problem):
    found = problem(TABLE.assign(store=7, idx=range(400)), model="dbn", confirm="none")
    simulation = Simulation(found.space.spec)
    simulation.study.set("origin", found.origin())
    lines = [" ".join(line.split()) for line in describe(summarise(simulation.study)).splitlines()]
    assert lines[1:5] == [
        "Data classification of label; rows: 280 train, 60 validation, 60 test",
        "Columns a, b, c, d",
        "Left out idx (it numbers the rows)",
        "Left out store (it never varies in training)",
    ]


def test_study_of_release_0_1_0_keeps_the_rows_that_it_began_with(problem, tmp_path):
    found = problem(pd.concat([TABLE, TABLE]).assign(No=range(800)), model="dbn", params={"epochs": 2}, confirm="none")
    old = Problem.of(found.space.spec, tmp_path, legacy=True)
    assert old.dataset.schema.columns[-1] == "No" and old.dataset.fingerprint != found.dataset.fingerprint
    study = Simulation(found.space.spec).run(4).study
    study.set("origin", old.origin().model_dump(exclude={"reading"}))
    assert check(found.space.spec, tmp_path).dataset.fingerprint == old.dataset.fingerprint

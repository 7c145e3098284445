import math
from dataclasses import replace

import pytest

from paceline.api.cli import report
from paceline.models import registry
from paceline.models.data import loading
from paceline.models.data.dataset import Schema, Split
from paceline.models.errors import InputError
from paceline.models.sresnet import SResNetModel
from paceline.models.training import heads
from paceline.models.training.cohort import Cohort
from paceline.search.tools.reproduce import PAPERS, Comparison, Row, reproduce
from paceline.search.worker import training
from tests.models import trained

SMALL = {
    "usps": {"depth": 4, "width": 3, "dense": 8, "epochs": 3, "batch_size": 50},
    "mnist-dbn": {"hidden1": 32, "hidden2": 32, "pretrain_epochs": 1, "batch_size": 16},
}


@pytest.fixture
def small(monkeypatch):
    """The papers' own rows, with small networks on a few digits. Returns the test split."""
    for name, sizes in SMALL.items():
        claims = tuple(replace(claim, settings=claim.settings | sizes) for claim in PAPERS[name].claims)
        monkeypatch.setitem(PAPERS, name, replace(PAPERS[name], claims=claims))
    dataset, original = trained.digits(), loading.load("digits")[1]()
    test = Split(original.x, original.y.copy())
    monkeypatch.setattr(loading, "load", lambda _: (dataset, lambda: test))
    return test


def test_maxout_networks_have_the_papers_sizes():
    for paper, side, size in (("usps", 16, 169_394), ("mnist", 28, 529_874)):
        model = registry.find(PAPERS[paper].model)
        params = model.params(**PAPERS[paper].claims[-1].settings)
        assert model.size(params, Schema((1, side, side), tuple(range(10)))) == size


def test_c_is_chosen_by_validation_error_whatever_the_test_labels(small, monkeypatch):
    scores, score_heads = [], heads.score_heads
    monkeypatch.setattr(heads, "score_heads", lambda *args: scores.append(score_heads(*args)) or scores[-1])
    table = reproduce("usps", seeds=1)
    assert [row.head.partition("@")[0] for row in table.rows] == ["softmax"] * 2 + [
        "softmax",
        "svm",
        "standardised_svm",
    ] * 2
    assert [row.head for row in table.rows[5:]] == [row.head for row in table.rows[2:5]]
    assert all(row.name.endswith("refit on all 600") for row in table.rows[5:])
    ((validation,),) = scores
    for row in table.rows[3:5]:
        rivals = [error for name, error in validation.items() if name.startswith(row.head.partition("@")[0])]
        assert validation[row.head] == min(rivals) < max(rivals)
    small.y[:] = (small.y + 1) % 10
    for row, relabelled in zip(table.rows[2:], reproduce("usps", seeds=1).rows[2:], strict=True):
        assert relabelled.head == row.head
        assert row.mean < 0.5 < relabelled.mean


def test_interrupted_run_goes_on_to_the_same_table(small, monkeypatch, home):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "CHECKPOINT_SHARE", math.inf)
    monkeypatch.setattr(SResNetModel, "slots", lambda *_: 1)  # the seeds take several cohorts
    expected, train_epoch, calls = reproduce("usps", 2, 2), Cohort.train_epoch, []

    def counted(cohort, averaged):
        calls.append(cohort)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return train_epoch(cohort, averaged)

    monkeypatch.setattr(Cohort, "train_epoch", counted)
    with pytest.raises(KeyboardInterrupt):
        reproduce("usps", 2, 2)
    assert reproduce("usps", 2, 2) == expected
    assert len(calls) == 4 * 2 * 2 + 1  # networks x seeds x epochs, and the epoch that was cut
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_dbn_table_has_a_row_for_each_fine_tuning_and_progress_stays_off_stdout(small, capsys):
    table = reproduce("mnist-dbn", seeds=2, epochs=3)
    assert [(row.paper, row.seeds, row.epochs) for row in table.rows] == [
        (paper, 2, 3) for paper in (0.0168, 0.0157, 0.0959, None, None, None)
    ]
    assert [row.name for row in table.rows[3:]] == [f"{row.name}, ensemble" for row in table.rows[:3]]
    assert all(row.mean < 0.5 for row in table.rows)
    assert report.comparison(table).count("shortened") == 6
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "epoch 3 of 3" in printed.err


def test_a_network_trained_alone_gives_the_rows_that_it_has_in_the_whole_table(small):
    whole = reproduce("usps", 1, 1).rows
    assert reproduce("usps", 1, 1, ["sresnet"]).rows == whole[1:2]
    assert reproduce("usps", 1, 1, ["refit"]).rows == whole[2:]  # it needs the C of the maxout network
    with pytest.raises(InputError, match="did you mean maxout"):
        reproduce("usps", only=["max-out"])


def test_table_shows_percentages_and_labels_only_shortened_rows():
    rows = (
        Row("ResNet", 0.0334, 0.031, None, 1, 0, 100, 100, "softmax"),
        Row("SVM", 0.0234, 0.025, 0.0012, 7, 1, 5, 100, "svm@0.01"),
    )
    assert report.comparison(Comparison("USPS", "CPU, 2 threads", rows)).splitlines() == [
        "USPS",
        "",
        "Test error, %  Paper  Ours         Seeds               Epochs                  SVM's C",
        "ResNet         3.34   3.10         1                   100",
        "SVM            2.34   2.50 ± 0.12  7 (and 1 diverged)  5 (shortened from 100)  0.01",
        "",
        "Hardware: CPU, 2 threads",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"), [(("usp",), "did you mean usps"), (("usps", 0), "seeds"), (("usps", 1, 10**6), "epochs")]
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        reproduce(*arguments)

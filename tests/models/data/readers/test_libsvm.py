import bz2

import pytest
from sklearn.datasets import dump_svmlight_file

from paceline.models.data.dataset import Schema
from paceline.models.data.loading import load, read_inputs
from paceline.models.data.readers import libsvm
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from tests.models.data import saving


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(libsvm, "CHUNK", 1000)


@pytest.mark.parametrize("blank_corner", [False, True])
def test_indices_from_zero_stay_so_in_prediction(tmp_path, blank_corner):
    x, y = saving.sample(shape=(6,))
    x[:, 0] *= not blank_corner
    path = tmp_path / "data.txt"
    dump_svmlight_file(x.astype(float), y, str(path))
    dataset, _ = load(Files(path=str(path), first_index=0 if blank_corner else None))
    assert dataset.fingerprint == load(Files(path=str(saving.npz(tmp_path / "plain", x, y))))[0].fingerprint
    path.write_text("1:5 5:0.5\n7 2:1 # labelled\n")
    assert read_inputs(path, dataset.schema).tolist() == [[0, 5, 0, 0, 0, 0.5], [0, 0, 1, 0, 0, 0]]


def test_dot_t_file_is_the_test_split(tmp_path):
    saving.written(
        tmp_path / "set",
        [("a.bz2", bz2.compress(b"".join(b"+1 1:%d\n-1 2:%d\n" % (n, n) for n in (1, 2, 3)))), ("a.t", b"1 3:4\r\n")],
    )
    dataset, test = load(Files(path=str(tmp_path / "set")))
    assert (dataset.schema.classes, len(dataset.x)) == ((-1, 1), 6)
    assert (test().x.tolist(), test().y.tolist()) == ([[0, 0, 4]], [1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 1:x", "expected index:value"),
        ("1 2:1 1:1", "rising indices"),
        ("1 2000000:1", "up to 1,000,000"),
        ("1 99999999999999999999:1", "up to 1,000,000"),
        ("1 1:nan", "missing"),
        ("1 1:1 5:1", "index 5 is outside 1 to 4"),
    ],
)
def test_bad_row_is_named(tmp_path, line, message):
    path = tmp_path / "data.svm"
    path.write_text("# note\n\n" + "1 1:1 2:2\n" * 20 + line + "\n2 1:1\n")
    with pytest.raises(InputError, match=f"data.svm, row 23: .*{message}"):
        read_inputs(path, Schema((4,), (1, 2)))


def test_wide_file_is_refused_before_it_is_made_dense(tmp_path, monkeypatch):
    monkeypatch.undo()
    path = tmp_path / "data.svm"
    path.write_text("1 1000000:1\n2 1:1\n" * 2000)
    with pytest.raises(InputError, match="4,000,000,000 values are over the limit"):
        load(Files(path=str(path)))

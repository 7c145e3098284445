import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from paceline.models.data.loading import conform, from_memory, load
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from tests.models.data import saving
from tests.models.data.test_encoding import TABLE

X, Y = saving.sample()
TENSORS = torch.tensor(X).float().requires_grad_(), torch.tensor(Y)


def held(data, **options):
    return from_memory(data, Files(path="data", **options))[0]


@pytest.mark.parametrize("data", [(X, Y), (X.tolist(), pd.Series(Y)), TENSORS, TensorDataset(*TENSORS)])
def test_arrays_tensors_and_data_sets_give_what_their_file_gives(tmp_path, data):
    expected = load(Files(path=str(saving.npz(tmp_path / "data", X, Y))))[0]
    assert (held(data).fingerprint, held(data).schema) == (expected.fingerprint, expected.schema)


@pytest.mark.parametrize("label", ["label", "size"])
def test_frame_gives_what_its_file_gives(tmp_path, label):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    expected, frame = load(Files(path=str(tmp_path / "table.csv"), label=label))[0], TABLE[::-1]
    assert held(frame, label=label).fingerprint == expected.fingerprint
    assert held((frame.drop(columns=label), frame[label])).fingerprint == expected.fingerprint
    x = frame.drop(columns=label).rename(columns={"label": "answer"})
    assert held((x, frame[label].to_numpy())).fingerprint == expected.fingerprint


def test_array_with_blanks_is_a_table():
    x = np.where(X[:, 0] < 20, np.nan, X[:, 0])
    schema = held((x, Y)).schema
    assert len(schema.encoding) == 7 and np.isnan(conform(x, schema)).sum() == np.isnan(x).sum() > 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "expected a data frame, a pair"),
        ((X, Y[:5]), r"x has shape \[60, 5, 7\] and y \[5\]"),
        ((TABLE, TABLE.label), "x has the label's column 'label' too"),
        (TensorDataset(TENSORS[0]), "row 0 .*must be a pair"),
        (DataLoader(TensorDataset(*TENSORS)), r"DataLoader's \.dataset"),
        ([(X[0], 0), (X[1], 1), (X[2, 1:], 0)], r"row 2 .*has shape \[4, 7\]"),
    ],
)
def test_unusable_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        held(data)


def test_what_was_trained_on_can_be_predicted_on(tmp_path):
    schema = held((X, Y)).schema
    for values in TENSORS[0], TensorDataset(*TENSORS), str(saving.npz(tmp_path / "data", X, Y)):
        assert np.array_equal(conform(values, schema)[:, 0], X)
    x = np.where(X[:, 0] < 20, np.nan, X[:, 0])
    schema = held((x, Y)).schema
    for values in torch.tensor(x), saving.npz(tmp_path / "blanks", x, Y):
        np.testing.assert_array_equal(conform(values, schema), conform(x, schema))

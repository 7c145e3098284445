"""What holds for every format."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.models.data.dataset import Schema
from paceline.models.data.loading import SUFFIXES, check_upload, conform, load, read_inputs
from paceline.models.data.source import Files
from paceline.models.data.splits import hold_out
from paceline.models.errors import InputError
from tests.models.data import saving
from tests.models.data.saving import FORMATS, sample


def loaded(path, **options):
    dataset, test = load(Files(path=str(path), **options))
    return dataset, test()


def pairs(x, labels):
    return sorted((row.tobytes(), label) for row, label in zip(x, labels, strict=True))


def channels_first(x):
    return x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
@pytest.mark.parametrize("save", FORMATS.values())
def test_every_format_gives_the_same_arrays(tmp_path, save, shape):
    x, y = sample(shape=shape)
    expected, expected_test = loaded(saving.npz(tmp_path / "plain", channels_first(x)[::-1] * 1.0, y[::-1] * 1.0))
    path = save(tmp_path / "data", x, y)
    dataset, test = loaded(path, shape=shape)
    assert dataset.fingerprint == expected.fingerprint
    assert (dataset.x.dtype, dataset.y.dtype, dataset.schema.classes) == (np.uint8, np.int64, (1, 2, 3))
    assert np.array_equal(test.x, expected_test.x) and np.array_equal(test.y, expected_test.y)
    everything = np.concatenate([dataset.x, test.x]), np.concatenate([dataset.y, test.y]) + 1
    assert pairs(*everything) == pairs(channels_first(x), y)

    order = sorted(range(60), key=lambda row: f"{y[row]}/{row}.png") if save in (saving.folder, saving.archive) else ...
    assert np.array_equal(read_inputs(path, dataset.schema), channels_first(x)[order])
    if path.is_file():
        check_upload(path)
        assert path.suffix in SUFFIXES


@pytest.mark.parametrize("save", [saving.libsvm, saving.csv, saving.xlsx, saving.parquet])
def test_fractions_and_regression_targets_agree_between_formats(tmp_path, save):
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) / 7
    x[0, 0] = -0.0
    dataset, test = loaded(save(tmp_path / "data", x, y), task="regression")
    assert dataset.fingerprint == loaded(saving.npz(tmp_path / "plain", x, y), task="regression")[0].fingerprint
    assert (dataset.x.dtype, dataset.y.dtype, dataset.schema.targets) == (np.float32, np.float32, 1)
    assert np.array_equal(np.sort(np.concatenate([dataset.y, test.y])[:, 0]), y.astype(np.float32))
    with pytest.raises(InputError, match="task: regression"):
        loaded(save(tmp_path / "data", x, y), task="classification")
    guessed = loaded(save(tmp_path / "data", x, y))[0]
    assert guessed.fingerprint == dataset.fingerprint and "this is a regression" in guessed.reading.notes[0]


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (np.arange(600) * 100 + 50_000, "regression"),
        (np.arange(600) % 60 / 4, "regression"),
        (np.random.default_rng(0).geometric(0.1, 600), "regression"),
        (np.arange(600) % 100, "classification"),
        (np.arange(600) % 40 * 7 + 1000, "classification"),
        (np.arange(600) % 11 / 2, "classification"),
    ],
    ids=["prices", "quarters", "counts", "numbered classes", "codes", "stars"],
)
def test_task_follows_from_the_label_unless_it_is_given(tmp_path, y, task):
    assert loaded(saving.csv(tmp_path / "data", sample(600, (2, 2))[0], y))[0].schema.task == task


def test_file_sorted_by_class_gives_stratified_splits(tmp_path):
    y = np.repeat(["cat", "dog", "eel"], [100, 60, 40])
    dataset, test = loaded(saving.npz(tmp_path / "data", sample(200)[0], y), validation=0.2, test=0.1)
    assert dataset.schema.classes == ("cat", "dog", "eel")
    assert np.bincount(dataset.y[dataset.train_size :]).tolist() == [20, 12, 8]
    assert np.bincount(test.y).tolist() == [10, 6, 4]


@given(st.lists(st.integers(3, 50), min_size=1, max_size=8), st.floats(0.01, 0.49), st.integers(1, 2))
def test_each_stratum_is_held_out_in_proportion(sizes, share, leave):
    strata = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    held = np.bincount(strata[hold_out(strata, share, leave)], minlength=len(sizes))
    assert (held >= 1).all() and (sizes - held >= leave).all()
    assert (abs(held - np.multiply(sizes, share)) <= 1).all()


@pytest.mark.parametrize("save", FORMATS.values())
def test_given_splits_are_kept_and_test_labels_have_no_influence(tmp_path, save):
    splits = {name: sample(rows, seed=rows) for name, rows in [("train", 12), ("val", 6), ("test", 9)]}
    fingerprints = set()
    for attempt, test_labels in enumerate([splits["test"][1], np.full(9, 3)]):
        root = tmp_path / str(attempt)
        root.mkdir()
        for name, (x, y) in splits.items():
            (saving.folder if save is saving.archive else save)(root / name, x, test_labels if name == "test" else y)
        if attempt:
            files = [(str(file.relative_to(tmp_path)), file.read_bytes()) for file in root.rglob("*") if file.is_file()]
            root = saving.zipped(tmp_path / "upload.zip", files)
            check_upload(root)
        dataset, test = loaded(root, shape=(5, 7))
        fingerprints.add(dataset.fingerprint)
        assert pairs(dataset.x[:12], dataset.y[:12] + 1) == pairs(*splits["train"])
        assert pairs(dataset.x[12:], dataset.y[12:] + 1) == pairs(*splits["val"])
        assert pairs(test.x, test.y + 1) == pairs(splits["test"][0], test_labels)
        assert len(read_inputs(root, dataset.schema)) == 9
    assert len(fingerprints) == 1


def test_test_class_without_training_rows_is_refused_at_load(tmp_path):
    x, y = sample()
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[:2], y_test=[1, 9])
    with pytest.raises(InputError, match=r"y_test.npy, row 1 .*class '9' of the test split"):
        load(Files(path=str(tmp_path / "data.npz")))


@pytest.mark.parametrize(
    ("spelled", "classes"),
    [
        (["10", "2", "-1"], (-1, 2, 10)),
        (["+1", "1.0", "2.000000000000000000e+00"], (1, 2)),
        (["007", "7", "08"], ("007", "08", "7")),
        (["1.1", "1.10", "2"], ("1.1", "1.10", "2")),
        (["0.5", "1", "1.5"], (0.5, 1, 1.5)),
        (["TRUE", "false", "True"], (False, True)),
        (["SA", "EU", "None"], ("EU", "None", "SA")),
        ([b"b", "é".encode(), b"a "], ("a", "b", "é")),
        (["e\u0301", "\xe9", "a"], ("a", "\xe9")),
        (np.eye(3), (0, 1, 2)),
    ],
)
def test_labels_come_back_as_the_user_meant_them(tmp_path, spelled, classes):
    y = np.array(spelled)[np.arange(60) % 3]
    assert repr(loaded(saving.npz(tmp_path / "data", sample()[0], y))[0].schema.classes) == repr(classes)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 4 + ["b"] * 2, r"row 4 .*class 'b' has 2 of the 3 rows"),
        (["a"] * 6, "every row has class 'a'"),
        ([1, 1, 1, 2, np.nan, 2], r"row 4 .*label is missing"),
        (["1", "1", "?", "2", "2", "2"], r"row 2 .*label is missing"),
        ([1, 2], r"6 rows, but .*y.npy has 2"),
        (np.ones((6, 2)), "one-hot"),
    ],
)
def test_bad_labels_are_named(tmp_path, y, message):
    with pytest.raises(InputError, match=message):
        loaded(saving.npz(tmp_path / "data", sample(6)[0], y))


def test_unclear_channel_axis_takes_a_shape(tmp_path):
    x, y = sample(shape=(6, 5, 8))
    path = saving.npz(tmp_path / "data", x, y)
    with pytest.raises(InputError, match=r"data\.shape"):
        loaded(path)
    schema = loaded(path, shape=(8, 6, 5))[0].schema
    assert np.array_equal(conform(x.reshape(60, -1), schema), channels_first(x))
    with pytest.raises(InputError, match=r"\[6, 5, 8\] do not fit"):
        loaded(path, shape=(5, 5))


def test_conform_takes_rows_in_any_layout_or_a_single_row():
    x = sample(4, (5, 7, 3))[0]
    schema, expected = Schema((3, 5, 7), (0, 1), channels_last=True), channels_first(x)
    for values in x, expected, x.reshape(4, -1), x.tolist(), pd.DataFrame(x.reshape(4, -1)), saving.frame(x, [0] * 4):
        assert np.array_equal(conform(values, schema), expected)
    assert np.array_equal(conform(x[2], schema), expected[2:3])
    for values in x[:, :4], np.full((1, 105), np.nan), np.full((1, 105), "a"), [[1], [2, 3]]:
        with pytest.raises(InputError):
            conform(values, schema)


def test_conform_matches_columns_by_name():
    schema = Schema((2,), (0, 1), columns=("a", "b"))
    frame = pd.DataFrame({"note": [{}, 1], "B": [1.5, 2], "a": [True, False]})
    assert conform(frame, schema).tolist() == [[1, 1.5], [0, 2]]
    with pytest.raises(InputError, match=r"lacks .* 'a'"):
        conform(frame.rename(columns={"a": "c"}), schema)
    np.testing.assert_array_equal(conform(frame.assign(B=[1, None]), schema), [[1, 1], [0, np.nan]])
    with pytest.raises(InputError, match=r"row 1 .*column 'B': the value is missing"):
        conform(frame.assign(B=[1, None]), replace(schema, input_shape=(1, 1, 2)))

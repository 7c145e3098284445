"""Nothing in a file may make a score better than the model is, or a label something other than it was meant."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.models.data.loading import load, read_inputs
from paceline.models.data.source import Files
from paceline.models.data.splits import fold, hold_out
from paceline.models.errors import InputError

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(120, 3)).round(3), columns=list("abc")).assign(
    label=["no"] * 60 + ["yes"] * 60
)


@pytest.fixture
def loaded(tmp_path):
    def read(table, header=True, **options):
        table.to_csv(tmp_path / "table.csv", index=False, header=header)
        return load(Files(path=str(tmp_path / "table.csv"), **options))

    return read


def distinct(x):
    return {row.tobytes() for row in x}


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_equal_rows_share_a_split_and_a_fold_even_where_their_labels_differ(loaded, task):
    random = np.random.default_rng(1)
    table = TABLE.iloc[np.r_[random.integers(120, size=600), [0] * 100]].assign(label=random.integers(2, size=700))
    dataset, test = loaded(table, task=task)
    parts = dataset.x[: dataset.train_size], dataset.x[dataset.train_size :], test().x
    assert sum(len(distinct(part)) for part in parts) == len(table.drop_duplicates(list("abc")))
    assert [len(part) for part in parts] == pytest.approx([490, 105, 105], abs=25) and not dataset.reading.notes
    for number in range(5):
        train, validation = fold(dataset.y, 5, number, dataset.groups)
        assert not distinct(dataset.x[train]) & distinct(dataset.x[validation]) and len(validation) > 80


def test_row_that_repeats_in_both_classes_leaves_the_rare_class_its_shares(loaded):
    table = pd.concat([TABLE.assign(label=["rare"] * 40 + ["usual"] * 80), TABLE.iloc[[0] * 60].assign(label="usual")])
    dataset, test = loaded(table)
    assert (test().y == 0).sum() == (dataset.y[dataset.train_size :] == 0).sum() == 6


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=8), st.integers(2, 5))
def test_any_groups_stay_whole_and_give_folds_of_one_size(rows, folds):
    groups, y = np.array(rows).T
    held = hold_out(y, 0.2, 1, groups)
    assert not {*groups[held]} & {*groups[~held]} and not held.all()
    splits = [fold(y, folds, number, groups) for number in range(folds)]
    assert len({(len(train), len(validation)) for train, validation in splits}) == 1
    assert not any({*groups[train]} & {*groups[validation]} for train, validation in splits)


def test_overlap_between_splits_that_the_user_brought_is_reported(tmp_path):
    TABLE.to_csv(tmp_path / "train.csv", index=False)
    pd.concat([TABLE[::10], TABLE[::5].assign(a=9)]).to_csv(tmp_path / "test.csv", index=False)
    (note,) = load(Files(path=str(tmp_path)))[0].reading.notes
    assert note.startswith("12 of the 36 test rows are also trained on")


COUNTERS = {
    "from one": range(1, 121),
    "falling": range(500, 380, -1),
    "in tens": range(0, 1200, 10),
    "with deleted rows": np.sort(RANDOM.choice(400, 120, replace=False)),
    "shuffled": RANDOM.permutation(120),
    "too large for float32": range(202_400_001, 202_400_121),
}


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("counter", COUNTERS)
def test_row_counter_is_left_out_whatever_its_name(loaded, tmp_path, counter, header):
    expected = loaded(TABLE)[0].fingerprint
    dataset, _ = loaded(TABLE.assign(**{"#": COUNTERS[counter]})[["a", "#", "b", "c", "label"]], header, label="last")
    assert dataset.fingerprint == expected and list(dataset.reading.left_out) == ["#" if header else "column 2"]
    assert np.array_equal(read_inputs(tmp_path / "table.csv", dataset.schema), TABLE[list("abc")].to_numpy("f"))


def test_whole_numbers_that_count_no_rows_stay_and_so_does_a_counter_that_is_asked_for(loaded):
    table = TABLE.assign(
        age=np.sort(RANDOM.integers(20, 90, 120)), price=RANDOM.permutation(10**5)[:120], year=range(1900, 2020)
    )
    assert loaded(table, keep=["year"])[0].schema.columns == ("a", "b", "c", "age", "price", "year")


@pytest.mark.parametrize("names", [["rooms", "class", "y"], ["rooms", "target", "y"], ["x", "class", "y"]])
def test_several_likely_labels_are_ambiguous(loaded, names):
    with pytest.raises(InputError, match="cannot tell which column is the label"):
        loaded(TABLE[list("abc")].set_axis(names, axis=1), task="regression")


@pytest.mark.parametrize(
    ("spelled", "classes", "expected"),
    [
        (["yes", "yes", "Yes", "no", "no", "NO"], [], ("no", "yes")),
        (["none", "soft"], [], ("none", "soft")),
        (["NA", "EU"], ["NA"], ("EU", "NA")),
        (["Aa", "aa"], ["Aa", "aa"], ("Aa", "aa")),
        (list("abcdefghijABCDEFGHIJ"), [], tuple("ABCDEFGHIJabcdefghij")),
        (["yes", "no", "NULL"], [], "row 4: the label is missing"),
        (["yes", "no", "?"], [], "row 4: the label is missing"),
        (["m", "M", "f"], [], "differ only in case"),
    ],
)
def test_labels_are_what_they_were_meant_to_be(loaded, spelled, classes, expected):
    table = TABLE.assign(label=spelled * (120 // len(spelled)))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            loaded(table, classes=classes)
    else:
        assert loaded(table, classes=classes)[0].schema.classes == expected


def test_cell_can_list_several_labels(loaded):
    dataset, test = loaded(TABLE.assign(label=["cat;dog", "Dog", "", "dog, bird"] * 30), task="multilabel")
    assert dataset.schema.classes == ("bird", "cat", "dog")
    assert (dataset.y.sum(0) + test().y.sum(0)).tolist() == [30, 30, 90]


@pytest.mark.parametrize(("text", "row"), [("a,b,c\n1,2,3\n,,\n4,5,6\n", 3), ('a,b,c\n"","",""\n4,5,6\n', 2)])
def test_row_of_empty_cells_is_never_skipped_in_a_file_to_predict_on(loaded, tmp_path, text, row):
    schema = loaded(TABLE)[0].schema
    (tmp_path / "new.csv").write_text(text)
    with pytest.raises(InputError, match=f"row {row}: every cell is empty"):
        read_inputs(tmp_path / "new.csv", schema)
    (tmp_path / "new.csv").write_text("Title,,\n,,\na,b,c\n1,2,3\n\n4,5,6\n,,\n")
    assert len(read_inputs(tmp_path / "new.csv", schema)) == 2


def test_array_that_would_be_ignored_is_refused(tmp_path):
    np.savez(tmp_path / "data.npz", x=TABLE[list("abc")], y=np.arange(120) % 2, sample_weight=np.ones(120))
    with pytest.raises(InputError, match=r"sample_weight\.npy is neither x nor y"):
        load(Files(path=str(tmp_path / "data.npz")))


def test_small_sparse_file_that_would_fill_the_memory_is_refused(tmp_path):
    (tmp_path / "wide.libsvm").write_text("".join(f"{row % 2} 1000000:{row}.5\n" for row in range(2000)))
    with pytest.raises(InputError, match=r"2,000 values would take 7\.5 GiB"):
        load(Files(path=str(tmp_path / "wide.libsvm")))


def machines(seed):
    """Column `a` tells the machine, and some readings of two machines are equal."""
    random = np.random.default_rng(seed)
    machine = random.integers(40, size=400)
    table = pd.DataFrame({"a": machine + random.random(400).round(3) / 2, "b": random.random(400).round(3)})
    table = table.assign(Machine=[f"M{number}" for number in machine], note="free text", label=machine % 2)
    return pd.concat([table, table.iloc[:2].assign(Machine=["M38", "M39"])], ignore_index=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_groups_rows_share_a_split_and_a_fold_in_any_order_of_the_file(loaded, seed):
    def of(x):
        return set(x[:, 0].astype(int).tolist())

    dataset, test = loaded(machines(seed), group="machine", ignore=["note"])
    assert dataset.schema.columns == ("a", "b") and set(dataset.reading.left_out) == {"Machine", "note"}
    parts = dataset.x[: dataset.train_size], dataset.x[dataset.train_size :], test().x
    assert sum(len(of(part)) for part in parts) == 40 and not dataset.reading.notes
    assert [len(part) for part in parts] == pytest.approx([281, 60, 60], abs=30)
    for number in range(4):
        train, validation = fold(dataset.y, 4, number, dataset.groups)
        assert not of(dataset.x[train]) & of(dataset.x[validation])
    again, _ = loaded(machines(seed).sample(frac=1, random_state=0), group="machine", ignore=["note"])
    assert again.fingerprint == dataset.fingerprint and np.array_equal(again.groups, dataset.groups)


def test_own_splits_that_share_a_group_are_noted(tmp_path):
    table = machines(0).iloc[:400]
    table.iloc[:300].to_csv(tmp_path / "train.csv", index=False)
    table.iloc[300:].drop(columns="note").to_csv(tmp_path / "test.csv", index=False)
    dataset, _ = load(Files(path=str(tmp_path), group="Machine", ignore=["note"]))
    assert dataset.reading.notes[-1].startswith("100 of the 100 test rows are of groups that are trained on")


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, {"group": "machin"}, "data.group.*did you mean Machine"),
        ({}, {"group": "label"}, "the label cannot also be"),
        ({"Machine": "M1"}, {"group": "Machine"}, "groups are too few"),
        ({"Machine": ["M1"] * 401 + [" "]}, {"group": "Machine"}, "row 403, column 'Machine': the group is missing"),
    ],
)
def test_groups_that_cannot_serve_are_refused(loaded, change, options, cause):
    with pytest.raises(InputError, match=cause):
        loaded(machines(0).assign(**change), ignore=["note"], **options)


def daily(seed):
    """Column `a` tells the day, on which there are up to seven rows."""
    random = np.random.default_rng(seed)
    day = random.integers(100, size=400)
    table = pd.DataFrame({"a": day, "b": random.random(400).round(3), "label": random.choice(["no", "yes"], 400)})
    return table.assign(when=(pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")).strftime("%d/%m/%Y"))


@pytest.mark.parametrize("seed", range(3))
def test_no_split_or_fold_trains_on_rows_as_late_as_those_it_is_scored_on(loaded, seed):
    dataset, test = loaded(daily(seed), time="when")
    assert dataset.reading.left_out == {"when": "it is data.time"} and not dataset.reading.notes
    train, validation = np.split(days := dataset.x[:, 0], [dataset.train_size])
    assert train.max() < validation.min() and validation.max() < test().x[:, 0].min()
    assert list(dataset.reading.rows.values()) == pytest.approx([280, 60, 60], abs=8)
    folds = [dataset.fold(4, number) for number in range(4)]
    assert len({(len(train), len(validation)) for train, validation in folds}) == 1 and len(folds[0][0]) > 200
    assert all(days[train].max() < days[validation].min() for train, validation in folds)
    assert not len(replace(dataset, times=days > 80).fold(4, 0)[1])
    seconds = daily(seed).assign(when=lambda table: 1_700_000_000 + table.a)[::-1]  # too close for float32
    assert loaded(seconds, time="when")[0].fingerprint == dataset.fingerprint
    assert loaded(daily(seed), time="when", keep=["when"])[0].schema.columns == ("a", "b", "when")


def test_class_that_only_the_latest_rows_have_and_own_splits_out_of_order_are_noted(loaded, tmp_path):
    table = daily(0)
    notes = loaded(table.assign(label=table.label.where(table.a < 95, "new")), time="when")[0].reading.notes
    assert notes[0] == "by data.time, the train split has no rows of class 'new'"
    (tmp_path / "table.csv").unlink()
    table[table.a >= 20].to_csv(tmp_path / "train.csv", index=False)
    table[table.a < 20].to_csv(tmp_path / "test.csv", index=False)
    assert (
        "test rows are older than rows that are trained on"
        in load(Files(path=str(tmp_path), time="when"))[0].reading.notes[0]
    )


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ("2024-01-01", "too few of its rows differ in time"),
        (["2024-01-01"] * 399 + [""], "row 401, column 'when': the time is missing"),
        (["2024-01-01"] * 399 + ["soon"], "row 401, column 'when': 'soon' is no date"),
    ],
)
def test_times_that_cannot_serve_are_refused(loaded, when, cause):
    with pytest.raises(InputError, match=cause):
        loaded(daily(0).assign(when=when), time="when")

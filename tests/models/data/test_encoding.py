"""Tables with categories, dates and blanks."""

import numpy as np
import pandas as pd
import pytest
import torch

from paceline.models import registry
from paceline.models.data.loading import check_upload, conform, load, read_inputs
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from paceline.models.home import data_dir
from paceline.models.predictor import Predictor
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.heads import export_members
from paceline.models.training.subsets import DeviceData, Rows

RANDOM, ROWS = np.random.default_rng(0), 240
TABLE = pd.DataFrame(
    {
        "customer": [f"C-{number}x" for number in RANDOM.permutation(ROWS)],
        "size": np.where(RANDOM.random(ROWS) < 0.2, np.nan, RANDOM.normal(50, 5, ROWS).round(2)),
        "colour": RANDOM.choice(["red", "green", "blue", None], ROWS),
        "member": RANDOM.random(ROWS) < 0.5,
        "since": pd.Timestamp("2020-01-01") + pd.to_timedelta(RANDOM.integers(900, size=ROWS), "D"),
        "children": RANDOM.choice(["0", "1", "2", "3+"], ROWS, p=[0.3, 0.3, 0.3, 0.1]),
    }
)
TABLE["label"] = np.where((TABLE.colour == "red") | TABLE["size"].isna(), "yes", "no")


@pytest.fixture
def save(tmp_path):
    def write(table=TABLE, **options):
        table.to_csv(tmp_path / "table.csv", **{"index": False} | options)
        return tmp_path / "table.csv"

    return write


def loaded(path, **options):
    return load(Files(path=str(path), **options))[0]


def test_kinds_are_told_apart_and_identifiers_left_out(save):
    check_upload(save())
    dataset = loaded(save())
    kinds = {name: column.kind for name, column in zip(dataset.schema.columns, dataset.schema.encoding, strict=True)}
    assert kinds == {
        "size": "number",
        "colour": "category",
        "member": "number",
        "since": "date",
        "children": "category",
    }
    assert dataset.reading.left_out == {"customer": "it holds identifiers or free text"}
    assert dataset.schema.input_shape == dataset.x.shape[1:] == (2 + 4 + 1 + 7 + 4,)
    assert loaded(save(), categorical=["member"]).schema.encoding[2].categories == ("false", "true")


@pytest.mark.parametrize(
    "options",
    [
        {"na_rep": "?"},
        {"na_rep": " "},
        {"na_rep": "NA", "sep": ";", "decimal": ","},
        {"date_format": "%d/%m/%Y"},
        {"date_format": "%m/%d/%y"},
        {"date_format": "%d %b %Y", "sep": "\t"},
        {"date_format": "%Y-%m-%dT%H:%M:%SZ", "index": True},
    ],
    ids=str,
)
def test_any_spelling_and_order_gives_the_same_data(save, options):
    shuffled = TABLE.assign(colour=TABLE.colour.str.upper()).sample(frac=1, random_state=0)
    assert loaded(save(shuffled, **options)).fingerprint == loaded(save()).fingerprint


def test_category_is_the_same_however_its_accents_and_spaces_are_typed(save):
    table = TABLE.replace({"green": "vert foncé"})
    schema = loaded(save(table)).schema
    for typed in ("vert fonce\u0301", "vert\xa0foncé", "ｖｅｒｔ  foncé"):
        np.testing.assert_array_equal(
            read_inputs(save(TABLE.replace({"green": typed})), schema), conform(table, schema)
        )


def test_parquet_and_a_file_without_a_header_give_the_same_data(save, tmp_path):
    TABLE.astype({"colour": "category"}).to_parquet(tmp_path / "table.parquet")
    expected = loaded(save()).fingerprint
    assert loaded(tmp_path / "table.parquet").fingerprint == expected
    assert loaded(save(TABLE.drop(columns="customer"), header=False), label="last").fingerprint == expected


def test_arff_gives_the_data_of_the_same_csv_and_its_nominal_numbers_are_categories(save, tmp_path):
    table = TABLE.drop(columns="customer").replace("red", "it's red, dark").assign(member=TABLE.member.astype(int))
    kinds = ["real", "{a, b}", "{0,1}", 'date "yyyy-MM-dd"', "string", "{yes, no}"]
    head = "".join(f"@ATTRIBUTE '{name}'\t{kind}\r\n" for name, kind in zip(table, kinds, strict=True))
    rows = table.to_csv(header=False, index=False, na_rep="?").replace('"it\'s red, dark"', " 'it\\'s red, dark' ")
    (tmp_path / "table.arff").write_text(f"% A comment, with 1:2\n\n@relation made-up\n{head}\n@data\n% more\n{rows}")
    check_upload(tmp_path / "table.arff")
    dataset, expected = loaded(tmp_path / "table.arff"), loaded(save(table), categorical=["member"])
    assert (dataset.fingerprint, dataset.schema) == (expected.fingerprint, expected.schema)
    (tmp_path / "table.arff").write_text(f"@relation short\n{head}@data\n1,2\n")
    with pytest.raises(InputError, match="row 9: 2 cells, where there are 6"):
        loaded(tmp_path / "table.arff")


def test_rows_without_a_label_are_left_out_and_counted(save):
    dataset = loaded(save(TABLE.assign(label=TABLE.label.where(TABLE.index >= 3))))
    assert (
        dataset.reading.notes[0].startswith("3 of 240 rows have no label") and sum(dataset.reading.rows.values()) == 237
    )
    assert sum(loaded(save(), label="size", task="regression").reading.rows.values()) == TABLE["size"].count()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"since": ["03/04/2020", "05/06/2020"] * 120}, "column 'since': cannot tell the day from the month"),
        ({"size": [f"1\u00a0{n:03},5" for n in range(ROWS)]}, "row 2, column 'size': '1.xa0000,5' is not a plain"),
        ({"size": [f"{n} mm" for n in range(ROWS)]}, "row 2, column 'size': '0 mm' is not a plain number"),
        (
            {"size": [f"${1000 + n:,}.50" for n in range(ROWS)]},
            "row 2, column 'size': '.1,000.50' is not a plain number",
        ),
    ],
)
def test_what_is_ambiguous_is_refused(save, change, cause):
    with pytest.raises(InputError, match=cause):
        loaded(save(TABLE.assign(**change)))


def test_blanks_and_categories_are_filled_from_each_folds_own_training_rows(save):
    rare = TABLE.assign(colour=TABLE.colour.where(TABLE.index % 60 > 0, "gold"))
    data = DeviceData(loaded(save(rare)), "standard", torch.device("cpu"))
    for subset in (data.subset(Rows(3, fold)) for fold in range(3)):
        assert subset.inputs.shift[0] == pytest.approx(data.x[subset.train, 0].nanmean().item())
        assert subset.inputs.apply(data.x).isfinite().all()


def test_model_learns_and_takes_raw_new_rows_in_any_form(save, tmp_path):
    dataset, model = loaded(save()), registry.find("dbn")
    params = model.params(hidden1=16, hidden2=16, fine_tuning="backprop", optimizer="adamw", eta=0.03, batch_size=16)
    cohort = Cohort(model, Member(params, 0), DeviceData(dataset, model.scaling, torch.device("cpu")), 1)
    cohort.add(Member(params, 0))
    assert [cohort.train_epoch() for _ in range(params.epochs)][-1][0]["val_error"] == 0
    Predictor(model, params, dataset.schema, "softmax", export_members(cohort, [0], "softmax")).save(tmp_path / "model")
    predictor = Predictor.load(tmp_path / "model")

    new = pd.DataFrame({"extra": 1, "since": [None, "2031-05-06", "2021-01-01"], "colour": ["Red ", "mauve", "blue"]})
    new = new.assign(children=[1, 2, None], member=[True, None, False], size=[50, 51, None])
    assert predictor.predict(new).tolist() == predictor.predict(save(new)).tolist() == ["yes", "no", "yes"]
    np.testing.assert_array_equal(read_inputs(save(new), dataset.schema), conform(new, dataset.schema))
    assert predictor.predict([[50, "red", True, "2021-01-01", "3+"]]).tolist() == ["yes"]
    with pytest.raises(InputError, match=r"column 'since': 'soon' is no date"):
        predictor.predict(new.assign(since="soon"))


@pytest.mark.needs_data("tables")
@pytest.mark.parametrize(
    ("name", "options", "rows", "columns"),
    [
        ("telco", {"label": "Churn"}, 7043, 19),
        ("california", {"label": "median_house_value", "task": "regression"}, 20_640, 9),
        ("penguins", {"label": "species"}, 344, 7),
    ],
)
def test_public_tables_load_as_they_are(name, options, rows, columns):
    file = data_dir() / "tables" / f"{name}.csv"
    dataset = loaded(file, **options)
    assert (sum(dataset.reading.rows.values()), len(dataset.reading.columns)) == (rows, columns)
    np.testing.assert_array_equal(read_inputs(file, dataset.schema), conform(pd.read_csv(file), dataset.schema))


@pytest.mark.parametrize("label", ["label", "size"])
def test_rows_of_units_and_of_totals_are_no_samples(save, label):
    units, totals = {"customer": "key", "member": "yes or no"}, {"customer": "Total", "size": 9e3}
    dataset = loaded(
        save(pd.concat([pd.DataFrame([units], columns=TABLE.columns), TABLE, pd.DataFrame([totals])])), label=label
    )
    assert dataset.fingerprint == loaded(save(), label=label).fingerprint
    assert ("row 243 holds totals" in dataset.reading.notes[-1]) == (label == "size")


def test_file_to_predict_on_may_spell_its_dates_in_its_own_way(save):
    schema = loaded(save()).schema
    np.testing.assert_array_equal(read_inputs(save(date_format="%d.%m.%Y"), schema), conform(TABLE, schema))

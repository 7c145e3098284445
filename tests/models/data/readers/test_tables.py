import pandas as pd
import pytest

from paceline.models.data.dataset import Schema
from paceline.models.data.loading import check_upload, from_memory, load, read_inputs
from paceline.models.data.readers import delimited
from paceline.models.data.source import Files
from paceline.models.errors import InputError

ROWS = "".join(f"{row}.25,{-row},{'ab'[row % 2]}\n" for row in range(8))
CLEAN = "size,depth,label\n" + ROWS
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "data.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "data.CSV"

    return write


def loaded(path, **options):
    return load(Files(path=str(path), **options))[0]


def indexed(name):
    return "".join(f"{row - 1 if row else name},{line}\n" for row, line in enumerate(CLEAN.splitlines()))


AS_SAVED = {
    "decimal commas": EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "single spaces": CLEAN.replace(",", " "),
    "aligned": "".join("{:>7}{:>8}  {:<6}\n".format(*line.split(",")) for line in CLEAN.splitlines()),
    "aligned with tabs too": CLEAN.replace(",-", "\t\t-").replace(",a", "  \ta").replace(",", "\t"),
    "R's write.table": '"size" "depth" "label"\n' + "".join(indexed("").replace(",", " ").splitlines(True)[1:]),
    "delimiter after each row": "size,depth,label\n" + ROWS.replace("\n", ",\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("a\n", "a\n\n,,\n  \n"),
    "title": "Survey, spring\nExported 2024-05-01\n\n" + CLEAN,
    "padded title": "Survey;;\n2024;;\n;;\n" + EUROPEAN,
    "capital": CLEAN.replace("label", "Label"),
    "index": indexed(""),
    "index saved twice": indexed("Unnamed: 0"),
    "id": indexed("Id"),
    "margin": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "name on two lines": CLEAN.replace("size", '"size\n(mm)"'),
    "numbers for names": "400,410,label\n" + ROWS,
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_file_as_people_save_it_gives_the_clean_result(table, form):
    expected = loaded(table(CLEAN))
    assert expected.schema.columns == ("size", "depth") and (expected.x[:, 0] + expected.x[:, 1] == 0.25).all()
    path = table(AS_SAVED[form])
    check_upload(path)
    dataset = loaded(path)
    assert dataset.fingerprint == expected.fingerprint
    path = table(AS_SAVED[form].replace("\n,,\n", "\n"))  # an answer is owed for a row of empty cells
    assert read_inputs(path, dataset.schema).tolist() == [[row + 0.25, -row] for row in range(8)]


def test_table_without_a_header_needs_the_labels_place(table):
    expected = loaded(table(CLEAN))
    with pytest.raises(InputError, match="first or last"):
        loaded(table(ROWS))
    dataset = loaded(table(ROWS), label="last")
    assert dataset.fingerprint == expected.fingerprint
    assert read_inputs(table(ROWS), dataset.schema).shape == (8, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3.25", "1e99"), "row 5, column 'size': 1e.99 is too large"),
        ("Title\n\n" + CLEAN.replace("-3", "deep"), "row 7, column 'depth': 'deep' is not a plain number"),
        (CLEAN.replace("-3,b", "-3"), "row 5: 2 cells"),
        (CLEAN.replace("depth,", ""), "row 2: 3 cells"),
        (CLEAN.replace("-7,b", "-7,b,1"), "row 9: 4 cells"),
        (CLEAN.replace("-3,b", '-3,"b'), "row 5: a quotation mark"),
        (CLEAN.replace("-3,b", "-3,c"), "row 5: class 'c' has 1 of the 3"),
        (CLEAN + CLEAN, "row 10, column 'size'"),
        (CLEAN.replace("\n", ",\n").replace("-3,b,", "-3,b,7"), "row 5, column 4 has a value"),
        (EUROPEAN.replace("-3", "1.300"), "row 5, column 'depth': '1.300' has a point"),
        (CLEAN.replace(".25", "").replace("-3", '"1,300"'), "row 5, column 'depth': '1,300' could be"),
        (CLEAN.replace("-3,b", "-3,é").encode("cp1252"), "row 5: this is not UTF-8"),
        (CLEAN.replace("label", "kind"), "set data.label to one of 'size', 'depth', 'kind'"),
        (CLEAN.replace("depth", "target"), "set data.label to one of 'target', 'label'"),
        (CLEAN.replace("depth", "size"), "more than one column named 'size'"),
        ("size,label\n", "holds no rows"),
        ("", "is empty"),
    ],
)
@pytest.mark.parametrize("chunk", [0, delimited.CHUNK])
def test_fault_is_named_with_its_file_and_row(table, text, message, chunk, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK", chunk)
    with pytest.raises(InputError, match=rf"data\.CSV.*{message}"):
        loaded(table(text))


def test_rows_keep_their_order_and_numbers_across_chunks(table, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK", 0)
    text = "size\n" + "".join(f"{row}\n" for row in range(300))
    schema = Schema((1,), (0, 1), columns=("size",))
    assert read_inputs(table(text), schema)[:, 0].tolist() == list(range(300))
    with pytest.raises(InputError, match="row 302,"):
        read_inputs(table(text + "x\n"), schema)


def test_columns_are_matched_by_name_between_files(tmp_path, table):
    frame = pd.read_csv(table(CLEAN))
    (tmp_path / "set").mkdir()
    frame.to_csv(tmp_path / "set/train.csv")
    frame[["label", "depth", "size"]].sample(frac=1, random_state=0).to_parquet(tmp_path / "set/test.parquet")
    dataset, test = load(Files(path=str(tmp_path / "set")))
    assert sorted(test().x.tolist()) == sorted(dataset.x.tolist())
    assert read_inputs(table("name,DEPTH,size\nfirst one,1,2\n"), dataset.schema).tolist() == [[2, 1]]
    assert read_inputs(table("2,1\n4,3\n"), dataset.schema).tolist() == [[2, 1], [4, 3]]
    with pytest.raises(InputError, match=r"lacks .* 'depth'"):
        read_inputs(table("size,width\n1,2\n"), dataset.schema)


@pytest.mark.parametrize("delimiter", " \t")
@pytest.mark.parametrize("blanks", [(1, None, None), (0, 1)])
def test_two_delimiters_in_a_row_are_a_blank_where_the_rows_have_one_width(table, delimiter, blanks):
    rows = [[row + 0.25, -row, row % 5 + 0.5, "a b" if row % 2 else "c d"] for row in range(24)]
    rows = [
        [None if place == blanks[n % len(blanks)] else cell for place, cell in enumerate(row)]
        for n, row in enumerate(rows)
    ]
    frame = pd.DataFrame(rows, columns=["size", "depth", "age", "label"])
    expected = loaded(table(frame.to_csv(index=False))).fingerprint
    assert loaded(table(frame.to_csv(index=False, sep=delimiter))).fingerprint == expected


def test_years_head_a_table_with_a_column_for_each(table):
    rows = "".join(f"{'ab'[row % 2]},{row}.5,{-row},{row % 3},{row}.25\n" for row in range(8))
    dataset = loaded(table("kind,2001,2002,2003,2004\n" + rows), label="2004", task="regression")
    assert dataset.schema.columns == ("kind", "2001", "2002", "2003")


def test_header_of_numbers_is_not_predicted_on(table):
    assert read_inputs(table("400,410\n1,2\n"), Schema((2,), (0, 1), columns=("400", "410"))).tolist() == [[1, 2]]


def test_parquet_categories_are_labels_and_its_gaps_are_named(tmp_path, table):
    frame, path = pd.read_csv(table(CLEAN)), tmp_path / "data.parquet"
    frame.astype({"label": "category"}).to_parquet(path)
    assert loaded(path).fingerprint == loaded(table(CLEAN)).fingerprint
    frame.assign(depth=frame.depth.where(frame.depth != -3)).to_parquet(path)
    with pytest.raises(InputError, match=r"row 3 .*column 'depth': the value is missing"):
        loaded(path, shape=(1, 2))
    frame.assign(depth=[[1, 2]] * 8).to_parquet(path)
    with pytest.raises(InputError, match="a column of its own"):
        loaded(path)


def test_label_column_may_be_named_like_one_of_its_values(table):
    assert loaded(table(CLEAN.replace("label", "y").replace(",a", ",y"))).schema.classes == ("b", "y")


def test_excels_unicode_text_gives_the_clean_result(table):
    text = CLEAN.replace(",a", ",é")
    assert loaded(table(text.replace(",", "\t").encode("utf-16"))).fingerprint == loaded(table(text)).fingerprint


@pytest.mark.parametrize("chunk", [0, 40, 300])
def test_where_chunks_end_changes_nothing(table, monkeypatch, chunk):
    """Column `rooms` begins as numbers and ends as categories, and `note` has cells on several lines."""
    rooms, notes = ["01", "2"] * 25 + ["3+"] * 10, ["", 'a "b"\n\nc,d', '5" nail'] * 20
    frame = pd.DataFrame({"size": [None, 0.5, 2, 3.5] * 15, "rooms": rooms, "note": notes, "label": [*"abcde"] * 12})
    expected = from_memory(frame, Files(path="frame"))[0]
    assert expected.schema.encoding[1].categories == ("01", "2", "3+")
    monkeypatch.setattr(delimited, "CHUNK", chunk)
    dataset = loaded(table(frame.to_csv(index=False)))
    assert (dataset.fingerprint, dataset.schema) == (expected.fingerprint, expected.schema)


def test_mixed_table_is_read_once(table, monkeypatch):
    parsed, parse = [], delimited._parse
    monkeypatch.setattr(delimited, "_parse", lambda text, *rest: (parsed.append(text), parse(text, *rest))[1])
    text = "".join(f"{row / 4 or ''},{'ab'[row % 2]},g{row % 9},{row * 1.5}\n" for row in range(60))
    assert loaded(table("size,kind,site,label\n" + text), group="site").schema.regression and parsed == [text]


def test_rows_without_a_header_are_predicted_on_as_they_were_trained_on(table):
    rows = [f"R-{row}x,{row + 5},{'ab'[row % 2]}x,{row % 3 or 'NA'},{'no' if row % 4 else 'yes'}" for row in range(40)]
    dataset = loaded(table("\n".join(rows)), label="last")
    assert list(dataset.reading.left_out) == ["column 1", "column 2"]
    everything = read_inputs(table("\n".join(rows)), dataset.schema)
    for text in rows[1], rows[1].rpartition(",")[0], "bx,1":
        assert read_inputs(table(text), dataset.schema).tolist() == everything[1:2].tolist() == [[0, 1, 1, 0]]

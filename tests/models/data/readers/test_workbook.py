import numpy as np
import pandas as pd
import pytest

from paceline.models.data.loading import check_upload, conform, from_memory, load, read_inputs
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from tests.models.data.test_encoding import TABLE

NOTES = pd.DataFrame({"column": TABLE.columns, "meaning": [f"What {name} is" for name in TABLE]})


@pytest.fixture
def book(tmp_path):
    def write(title=None, **sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx", engine="xlsxwriter") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False, startrow=3 * bool(title), startcol=bool(title))
                if title:
                    writer.sheets[name].write(1, 1, title)
        return tmp_path / "book.xlsx"

    return write


def loaded(path, **options):
    return load(Files(path=str(path), **options))[0]


@pytest.mark.parametrize("title", [None, "Customers, 2024"])
def test_sheet_gives_what_its_frame_gives_among_other_sheets(book, title):
    path, expected = book(title, About=NOTES, Data=TABLE, Empty=pd.DataFrame()), from_memory(TABLE, Files(path="x"))[0]
    check_upload(path)
    dataset = loaded(path)
    assert (dataset.fingerprint, dataset.schema) == (expected.fingerprint, expected.schema)
    assert "sheet 'Data' is read" in dataset.reading.notes[0]
    new = book(title, About=NOTES, New=TABLE[:2].drop(columns="label"))
    np.testing.assert_array_equal(read_inputs(new, dataset.schema), conform(TABLE[:2], dataset.schema))


def test_sheets_that_could_both_be_meant_need_a_choice(book):
    path = book(Spring=TABLE[:100], Summer=TABLE[100:])
    check_upload(path)
    with pytest.raises(InputError, match=r"'Spring' and .*'Summer' could both be meant; set data\.sheet"):
        loaded(path)
    assert sum(loaded(path, sheet="Summer").reading.rows.values()) == 140
    with pytest.raises(InputError, match="no sheet 'Sumer'; did you mean Summer"):
        loaded(path, sheet="Sumer")


def test_fault_is_named_with_the_row_that_excel_shows(book):
    sizes = TABLE["size"].astype(object).where(TABLE.index != 2, "12 mm")
    with pytest.raises(InputError, match="sheet 'Data', row 7, column 'size': '12 mm' is not a plain number"):
        loaded(book("Title", Data=TABLE.assign(size=sizes)))

"""Files that are damaged, unsafe or too large."""

import gzip
import io
import os
import pickle
import stat
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.loading import check_upload, load, read_inputs
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from tests.models.data import saving

TABLE = b"a,label\n" + b"1,x\n2,y\n" * 3


def refused(path, message):
    for read in check_upload, lambda path: load(Files(path=str(path))):
        with pytest.raises(InputError, match=message):
            read(path)


def test_nothing_is_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    refused(saving.npz(tmp_path / "data", np.zeros((1, 2)), np.array([Payload()])), "y.npy holds Python objects")
    (tmp_path / "data.npz").write_bytes(pickle.dumps(Payload()))
    refused(tmp_path / "data.npz", "data.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../train.csv", "a/../../train.csv", "/train.csv", "..\\train.csv", "link"])
def test_archive_cannot_lead_outside_itself(tmp_path, name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    refused(saving.zipped(tmp_path / "data.zip", [(entry, TABLE)]), "neither links nor names that lead outside")


def test_bombs_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED", 2**16)
    bomb = TABLE + (b" " * 1000 + b"\n") * 4000
    refused(saving.zipped(tmp_path / "data.zip", [("a.csv", bomb)]), "unpacks to more than")
    refused(saving.zipped(tmp_path / "data.zip", [("a.csv.gz", gzip.compress(bomb))]), "unpacks to more than")
    (tmp_path / "data.gz").write_bytes(gzip.compress(bomb))
    refused(tmp_path / "data.gz", "unpacks to more than")


def test_endless_blank_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BLANK", 100)
    refused(saving.zipped(tmp_path / "data.zip", [("a.csv", TABLE + b",\n" * 101)]), "blank rows are over")


def test_idx_folder_as_torchvision_leaves_it(tmp_path):
    x, y = map(saving.idx_bytes, saving.sample())
    kinds = {"images-idx3": x, "labels-idx1": y}
    files = [(f"MNIST/raw/{split}-{kind}-ubyte", kinds[kind]) for split in ("train", "t10k") for kind in kinds]
    root = saving.written(tmp_path / "set", files + [(name + ".gz", gzip.compress(data)) for name, data in files])
    dataset, test = load(Files(path=str(root)))
    assert (dataset.train_size, dataset.x.shape, len(test().y)) == (51, (60, 1, 5, 7), 60)


def test_header_that_promises_too_much_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "u1", "fortran_order": False, "shape": (10**6, 10**6)})
    members = [("x.npy", header.getvalue()), ("y.npy", header.getvalue())]
    refused(saving.zipped(tmp_path / "data.npz", members), "values are over the limit")


def test_file_over_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "data.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    refused(tmp_path / "data.csv", "bytes are over the limit")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "holds no data set"),
        ([("a.csv", TABLE), ("b.csv", TABLE)], "would both be the train split"),
        ([("train.csv", TABLE), ("test.svm", b"1 1:1")], "in one format"),
        ([("[Content_Types].xml", b"<a/>")], "save it as CSV"),
        ([("images-idx3-ubyte", saving.idx_bytes(np.zeros((2, 2, 2))))], "has no labels"),
        ([("x", saving.idx_bytes(np.zeros((2, 2)))[:-1]), ("y", saving.idx_bytes(np.zeros(2)))], "cut short"),
        ([("data.bin", bytes(range(256)))], "no known format"),
    ],
)
def test_unusable_contents_are_named(tmp_path, members, message):
    refused(saving.zipped(tmp_path / "data.zip", members), message)


def test_upload_is_called_by_its_own_name(tmp_path):
    (tmp_path / "stored").write_text("Dear reader, hello.\nGoodbye, then.\n")
    with pytest.raises(InputError, match=r"^letter\.csv holds too few rows"):
        check_upload(tmp_path / "stored", "letter.csv")
    refused(tmp_path / "absent.csv", "absent.csv: there is no such file")


@pytest.mark.parametrize("save", [saving.npz, saving.libsvm, saving.csv, saving.xlsx, saving.parquet, saving.archive])
def test_damage_anywhere_is_an_input_error_and_never_a_crash(tmp_path, save):
    path = save(tmp_path / "data", *saving.sample(9, (2, 2)))
    content, random, refusals = path.read_bytes(), np.random.default_rng(0), 0
    for attempt in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(len(content), size=2)] = random.integers(256, size=2)
        path.write_bytes(damaged[: None if attempt % 4 else random.integers(len(content))].tobytes())
        try:
            load(Files(path=str(path)))
        except InputError as error:
            refusals += path.name in str(error)
        with suppress(InputError):
            check_upload(path)
    assert refusals > 10


def test_single_array_can_be_predicted_on(tmp_path):
    x = saving.sample()[0]
    np.save(tmp_path / "new.npy", np.asfortranarray(x, ">f8"))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(saving.idx_bytes(x)))
    for name in "new.npy", "t10k-images-idx3-ubyte.gz":
        assert np.array_equal(read_inputs(tmp_path / name, Schema((1, 5, 7), (0, 1)))[:, 0], x)

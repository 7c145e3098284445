import gzip
import hashlib
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from paceline.models.data import builtin
from paceline.models.data.loading import load, read_inputs
from paceline.models.errors import InputError
from paceline.models.home import data_dir
from tests.models.data import saving


def test_digits_is_split_without_loss_or_overlap():
    from sklearn.datasets import load_digits

    (dataset, test), original = load("digits"), load_digits()
    assert (dataset.train_size, len(dataset.y), len(test().y)) == (1137, 1437, 360)
    assert np.ptp(np.bincount(dataset.y[1137:])) <= 2
    ours = np.c_[np.concatenate([dataset.x, test().x]).reshape(-1, 64), np.r_[dataset.y, test().y]]
    assert sorted(ours.tolist()) == sorted(np.c_[original.data, original.target].tolist())


def test_digits_loads_without_the_slow_libraries():
    code = "import sys; from paceline.models.data.loading import load; load('digits'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "sklearn", "scipy", "pandas", "pyarrow", "PIL"} & set(modules)


@pytest.mark.needs_data("usps")
def test_usps_has_the_papers_splits_and_its_files_units():
    dataset, test = load("usps")
    assert (dataset.x.shape, dataset.train_size) == ((7291, 1, 16, 16), 6291)
    assert (dataset.x.min(), dataset.x.max(), dataset.y[:3].tolist()) == (-1, 1, [6, 5, 4])
    assert np.array_equal(read_inputs(data_dir() / "usps/usps.t.bz2", dataset.schema), test().x)


@pytest.mark.needs_data("mnist")
def test_mnist_has_the_papers_splits_and_its_files_units():
    dataset, test = load("mnist")
    assert (dataset.x.shape, dataset.x.dtype, dataset.train_size) == ((60000, 1, 28, 28), np.uint8, 55000)
    assert (dataset.y[:3].tolist(), test().y[:3].tolist()) == ([5, 0, 4], [7, 2, 1])
    assert np.array_equal(read_inputs(data_dir() / "mnist/t10k-images-idx3-ubyte.gz", dataset.schema), test().x)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server with a tiny stand-in for MNIST."""
    contents = dict(zip(builtin.MNIST_MD5, map(saving.idx_bytes, saving.sample(4, (28, 28)) * 2), strict=True))
    root = saving.written(tmp_path / "mirror", [(name, gzip.compress(content)) for name, content in contents.items()])
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(
            builtin, "MNIST_URLS", [f"http://127.0.0.1:{server.server_port}/{part}" for part in ("down/", "")]
        )
        monkeypatch.setattr(builtin, "MNIST_MD5", {name: hashlib.md5(contents[name]).hexdigest() for name in contents})
        monkeypatch.setenv("PACELINE_DATA_DIR", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield root
        server.shutdown()


def test_files_are_downloaded_once_with_progress_on_stderr(mirror, capsys):
    first = load("mnist")[0]
    output = capsys.readouterr()
    assert "Downloading" in output.err and not output.out
    assert sorted(file.name for file in (data_dir() / "mnist").iterdir()) == sorted(builtin.MNIST_MD5)
    mirror.rename(mirror.with_name("gone"))
    assert load("mnist")[0].fingerprint == first.fingerprint


@pytest.mark.parametrize("served", [None, b"<html>", gzip.compress(b"other"), gzip.compress(b"cut")[:-9]], ids=range(4))
def test_bad_download_leaves_nothing_behind(mirror, served):
    file = mirror / "train-images-idx3-ubyte.gz"
    file.unlink() if served is None else file.write_bytes(served)
    with pytest.raises(InputError, match=r"could not download .*PACELINE_DATA_DIR"):
        load("mnist")
    assert not list((data_dir() / "mnist").iterdir())


@pytest.mark.needs_data("usps")
def test_usps_from_its_second_source_is_the_same_data(tmp_path, monkeypatch):
    """That source has a digit and its 256 pixels on each line."""
    dataset, test = load("usps")
    (tmp_path / "usps").mkdir()
    for name, x, y in (("zip.train.gz", dataset.x, dataset.y), ("zip.test.gz", test().x, test().y)):
        np.savetxt(tmp_path / "plain", np.c_[y, x.reshape(len(x), -1)], "%.4f", newline=" \n")
        (tmp_path / "usps" / name).write_bytes(gzip.compress((tmp_path / "plain").read_bytes(), 1))
    monkeypatch.setenv("PACELINE_DATA_DIR", str(tmp_path))
    assert load("usps")[0].fingerprint == dataset.fingerprint


def test_wrong_local_file_is_named_and_left_alone(mirror):
    saving.written(data_dir(), [("mnist/train-images-idx3-ubyte.gz", gzip.compress(b"mine"))])
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte\.gz is not mnist's file"):
        load("mnist")
    assert gzip.decompress((data_dir() / "mnist/train-images-idx3-ubyte.gz").read_bytes()) == b"mine"

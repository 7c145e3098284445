"""The data sets that have a name: digits, USPS and MNIST."""

import bz2
import gzip
import hashlib
import io
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from paceline.models.data.dataset import Dataset, Schema, Split
from paceline.models.data.download import fetch
from paceline.models.data.splits import hold_out

Loaded = tuple[Dataset, Callable[[], Split]]

DIGITS = tuple(range(10))
# The second of each is for when the first is down, or its certificate is refused.
USPS_SOURCES = [
    (
        f"https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/{first}",
        f"https://hastie.su.domains/ElemStatLearn/datasets/{second}",
    )
    for first, second in (("usps.bz2", "zip.train.gz"), ("usps.t.bz2", "zip.test.gz"))
]
MNIST_URLS = "https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"
# Files are verified by what they hold, not by their bytes, so a recompressed copy serves too.
USPS_IMAGES_PER_DIGIT = {
    "train": [1194, 1005, 731, 658, 652, 556, 664, 645, 542, 644],
    "test": [359, 264, 198, 166, 200, 160, 170, 147, 166, 177],
}
MNIST_MD5 = {
    "train-images-idx3-ubyte.gz": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte.gz": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte.gz": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte.gz": "27ae3e4e09519cfbb04c329615203637",
}


def digits() -> Loaded:
    # scikit-learn's own file, found without the second that importing the package takes.
    package = find_spec("sklearn")
    assert package and package.origin
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    x, y = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int64)
    test = hold_out(y, 360 / len(y))
    rest = np.flatnonzero(~test)
    rows = rest[np.argsort(hold_out(y[rest], 300 / len(rest)), kind="stable")]
    return Dataset(Schema((1, 8, 8), DIGITS), x[rows], y[rows], len(rows) - 300), lambda: Split(x[test], y[test])


def usps() -> Loaded:
    train, test = (fetch("usps", sources, _read_usps) for sources in USPS_SOURCES)
    return Dataset(Schema((1, 16, 16), DIGITS), train.x, train.y, len(train.y) - 1000), lambda: test


def mnist() -> Loaded:
    x, y, test_x, test_y = (fetch("mnist", [url + name for url in MNIST_URLS], _read_mnist) for name in MNIST_MD5)
    return Dataset(Schema((1, 28, 28), DIGITS), x, y, len(y) - 5000), lambda: Split(test_x, test_y)


def _read_usps(name: str, content: bytes) -> Split:
    if name.endswith(".gz"):  # the digit, then its pixels
        table = np.loadtxt(io.BytesIO(gzip.decompress(content)), np.float32, usecols=range(257), ndmin=2)
    else:  # every row lists all 256 pixels, so it reads as a table, which is far quicker than a LIBSVM parser
        text = io.BytesIO(bz2.decompress(content).replace(b":", b" "))
        table = np.loadtxt(text, np.float32, usecols=range(0, 513, 2), ndmin=2)
        table[:, 0] -= 1
    y = table[:, 0].astype(np.int64)
    if np.bincount(y).tolist() != USPS_IMAGES_PER_DIGIT["test" if name in ("usps.t.bz2", "zip.test.gz") else "train"]:
        raise ValueError("it has the wrong number of images per digit")
    return Split(table[:, 1:].reshape(-1, 1, 16, 16).copy(), y)


def _read_mnist(name: str, content: bytes) -> np.ndarray:
    content = gzip.decompress(content)
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != MNIST_MD5[name]:
        raise ValueError("its checksum is wrong")
    if "images" in name:
        return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 1, 28, 28).copy()
    return np.frombuffer(content, np.uint8, offset=8).astype(np.int64)

"""Saves images [rows, height, width(, channels)] and labels in each format, with the tools that users would use."""

import gzip
import io
import struct
import zipfile
from functools import cache

import numpy as np
import pandas as pd
from PIL import Image


def sample(rows=60, shape=(5, 7), classes=3, seed=0):
    x = np.random.default_rng(seed).integers(0, 256, (rows, *shape), np.uint8)
    return x, np.arange(rows) % classes + 1


def frame(x, y):
    flat = x.reshape(len(x), -1)
    return pd.concat([pd.DataFrame(flat).add_prefix("pixel"), pd.Series(y, name="label")], axis=1)


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def png_bytes(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return path


def written(path, members):
    make_folder = cache(lambda folder: (path / folder).mkdir(parents=True, exist_ok=True))
    for name, content in members:
        make_folder(name.rpartition("/")[0])
        (path / name).write_bytes(content)
    return path


def pictures(x, y, prefix=""):
    encode = cache(lambda content: png_bytes(np.frombuffer(content, x.dtype).reshape(x.shape[1:])))
    return ((f"{prefix}{label}/{row}.png", encode(x[row].tobytes())) for row, label in enumerate(y))


def npz(stem, x, y):
    np.savez(stem.with_suffix(".npz"), x=x, y=y)
    return stem.with_suffix(".npz")


def idx(stem, x, y):
    images = gzip.compress(idx_bytes(x), 1)
    return written(stem, [("images-idx3-ubyte.gz", images), ("labels-idx1-ubyte", idx_bytes(y))])


def libsvm(stem, x, y):
    with stem.with_suffix(".libsvm").open("w") as file:
        for label, row in zip(y, x.reshape(len(x), -1), strict=True):
            print(label, *[f"{index}:{value}" for index, value in enumerate(row.tolist(), 1) if value], file=file)
    return stem.with_suffix(".libsvm")


def csv(stem, x, y):
    frame(x, y).to_csv(stem.with_suffix(".csv"), index=False)
    return stem.with_suffix(".csv")


def xlsx(stem, x, y):
    frame(x, y).to_excel(stem.with_suffix(".xlsx"), index=False, engine="xlsxwriter")
    return stem.with_suffix(".xlsx")


def parquet(stem, x, y):
    frame(x, y).to_parquet(stem.with_suffix(".parquet"))
    return stem.with_suffix(".parquet")


def folder(stem, x, y):
    return written(stem, pictures(x, y))


def archive(stem, x, y):
    return zipped(stem.with_suffix(".zip"), pictures(x, y, "wrapper/"))


FORMATS = {save.__name__: save for save in (npz, idx, libsvm, csv, xlsx, parquet, folder, archive)}

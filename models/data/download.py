"""Finds a built-in data set's file in the data folder, or downloads it there once."""

import uuid
import zlib
from collections.abc import Callable

from paceline.models.errors import InputError
from paceline.models.home import data_dir

DAMAGE = (ValueError, OSError, EOFError, zlib.error)
MAX_BYTES = 64 * 2**20  # the largest file has 10 MB


def fetch[T](dataset: str, name: str, base_url: str, read: Callable[[str, bytes], T]) -> T:
    """`read(name, content)`, which must raise if the content is wrong. Only a verified download is kept."""
    path, url = data_dir() / dataset / name, base_url + name
    if path.exists():
        try:
            return read(name, path.read_bytes())
        except DAMAGE as error:
            raise InputError(f"{path} is not {dataset}'s file: {error}. Delete it to download it again") from error
    from http.client import HTTPException

    partial = path.with_name(f".{name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        content = _download(url, name)
        result = read(name, content)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (*DAMAGE, HTTPException) as error:
        raise InputError(
            f"could not download {url} to {path.parent}: {error}. "
            f"Put the file there, or set PACELINE_DATA_DIR to a folder that holds {dataset}/{name}"
        ) from error
    return result


def _download(url: str, name: str) -> bytes:
    from urllib.request import urlopen

    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    content = bytearray()
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
    with urlopen(url, timeout=30) as response, bar:
        task = bar.add_task(f"Downloading {name}", total=response.length)
        while chunk := response.read(2**16):
            content += chunk
            bar.advance(task, len(chunk))
            if len(content) > MAX_BYTES:
                raise ValueError("the server sends far more than the file holds")
    return bytes(content)

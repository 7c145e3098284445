"""Finds a built-in data set's file in the data folder, or downloads it there once."""

import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paceline.models.errors import InputError, one_line
from paceline.models.home import data_dir

DAMAGE = (ValueError, OSError, EOFError, zlib.error)
MAX_BYTES = 64 * 2**20  # the largest file has 10 MB


def fetch[T](dataset: str, sources: Sequence[str], read: Callable[[str, bytes], T]) -> T:
    """`read(name, content)` of the first source's file, or else of another's. It must raise if the content is wrong.

    A file keeps the name that it has at its source, and only a verified download is kept.
    """
    folder = data_dir() / dataset
    paths = {url: folder / url.rpartition("/")[2] for url in sources}
    for path in filter(Path.exists, paths.values()):
        try:
            return read(path.name, path.read_bytes())
        except DAMAGE as error:
            raise InputError(f"{path} is not {dataset}'s file: {error}. Delete it to download it again") from error
    failures = []
    for url, path in paths.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
                _download(url, download := Path(scratch, path.name))
                result = read(path.name, download.read_bytes())
                download.replace(path)
            return result
        except DAMAGE as error:
            failures.append(f"{url} ({one_line(error)})")
    raise InputError(
        f"could not download {' or '.join(failures)}. "
        f"Put the file in {folder}, or set PACELINE_DATA_DIR to a folder that holds it in {dataset}/"
    )


def _download(url: str, target: Path) -> None:
    import pooch
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as progress:
        bar = _Bar(progress, progress.add_task(f"Downloading {target.name}"))
        pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16, timeout=30)(url, str(target), None)


class _Bar:
    """The part of tqdm's interface that Pooch uses."""

    def __init__(self, progress: Any, task: Any) -> None:
        self._progress, self._task, self.total, self._done = progress, task, 0, 0

    def update(self, count: int) -> None:
        self._done += count
        self._progress.update(self._task, total=self.total or None, completed=self._done)
        if self._done > MAX_BYTES:
            raise ValueError("the server sends far more than the file holds")

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass

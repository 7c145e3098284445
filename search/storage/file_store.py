"""The files that every node must reach: checkpoints, exported models and uploaded data."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any, Concatenate
from uuid import uuid4

from paceline.models.activity import beat
from paceline.models.home import home

PATIENCE = 60.0  # seconds for which a bucket may be out of reach
LASTING = ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "NO_SUCH_BUCKET")  # Arrow's words


def _patient[**P, T](method: Callable[Concatenate[Store, P], T]) -> Callable[Concatenate[Store, P], T]:
    """Tries again while a bucket gives errors that may pass. Every operation is safe to repeat."""

    @wraps(method)
    def call(store: Store, /, *arguments: P.args, **options: P.kwargs) -> T:
        if "://" not in store.root:
            return method(store, *arguments, **options)
        from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

        retrying = Retrying(
            retry=retry_if_exception(
                lambda error: isinstance(error, OSError) and not any(map(str(error).count, LASTING))
            ),
            stop=stop_after_delay(PATIENCE),
            wait=wait_random_exponential(0.25, 5),
            before_sleep=lambda _: beat(),
            reraise=True,
        )
        return retrying(method, store, *arguments, **options)

    return call


@cache
def _file_system(root: str) -> tuple[Any, str]:
    """Opening a bucket looks up its region and the credentials, so all of a store's folders share one client."""
    from pyarrow import fs

    return fs.FileSystem.from_uri(root) if "://" in root else (fs.LocalFileSystem(), root)


@dataclass(frozen=True)
class Store:
    """A folder, on a disk or under an `s3://` address. `store / "name"` is a folder within it."""

    root: str
    folder: str = ""

    @classmethod
    def configured(cls) -> Store:
        root = os.environ.get("PACELINE_STORE") or str(home() / "store")
        return cls(root if "://" in root else str(Path(root).expanduser().absolute()))

    def __truediv__(self, name: str) -> Store:
        return Store(self.root, f"{self.folder}/{name}")

    @property
    def _place(self) -> tuple[Any, str]:
        files, path = _file_system(self.root)
        return files, path.rstrip("/") + self.folder

    @_patient
    def put(self, name: str, content: bytes) -> None:
        """Atomic: a reader sees the old content or the new."""
        files, folder = self._place
        if files.type_name != "local":
            with files.open_output_stream(f"{folder}/{name}", compression=None) as stream:
                stream.write(content)
            return
        target = Path(folder, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(target)) from None

    @_patient
    def get(self, name: str) -> bytes | None:
        files, folder = self._place
        try:
            with files.open_input_stream(f"{folder}/{name}", compression=None) as stream:
                return stream.read()
        except FileNotFoundError:
            return None

    @_patient
    def names(self) -> list[str]:
        """All files below this folder, relative to it."""
        from pyarrow import fs

        files, folder = self._place
        found = files.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=True))
        return sorted(info.path.removeprefix(f"{folder}/") for info in found if info.is_file)

    @_patient
    def delete(self, name: str) -> None:
        files, folder = self._place
        with suppress(FileNotFoundError):
            files.delete_file(f"{folder}/{name}")

    @_patient
    def clear(self) -> None:
        files, folder = self._place
        with suppress(FileNotFoundError):
            files.delete_dir(folder)

    def upload(self, source: Path) -> None:
        for path in source.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                self.put(path.relative_to(source).as_posix(), path.read_bytes())

    def download(self, target: Path) -> None:
        for name in self.names():
            if (content := self.get(name)) is not None:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (target / name).write_bytes(content)

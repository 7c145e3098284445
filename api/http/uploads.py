"""Keeps uploaded data in the store, where every node can reach it."""

import hashlib
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from paceline.api.http.schemas import Upload
from paceline.models.data.loading import SUFFIXES, check_upload
from paceline.models.data.source import Files
from paceline.models.errors import InputError
from paceline.search.checks.reading import UPLOAD
from paceline.search.spec.study_spec import SpecError, StudySpec
from paceline.search.storage.file_store import Store

MAX_UPLOAD = 1 << 30  # bytes
MAX_NAME = 200  # bytes


def harmless(filename: str) -> str:
    """A name for any disk or bucket, in the user's own script."""
    name = unicodedata.normalize("NFC", re.split(r"[/\\]", filename)[-1])
    name = "".join(c if re.match(r"[\w.-]", c) or unicodedata.category(c).startswith("M") else "_" for c in name)
    name = name.encode()[-MAX_NAME:].decode(errors="ignore")
    if not name.lower().endswith(SUFFIXES):
        raise SpecError(("file", f"its name must end with one of {', '.join(SUFFIXES)}, got {filename!r:.80}"))
    return re.sub(r"^[._]+", "", name) if re.match(r"[._]*[^._].*\.", name) else f"data{name.lstrip('_')}"


@contextmanager
def on_disk(filename: str, content: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, harmless(filename))).write_bytes(content)
        yield copy


def keep_upload(store: Store, filename: str, content: bytes) -> Upload:
    """The id derives from the name and the content, so a repeat stores nothing more."""
    with on_disk(filename, content) as copy:
        try:
            check_upload(copy)
        except InputError as error:
            raise SpecError(("file", str(error))) from None
    digest = hashlib.sha256(f"{copy.name}/".encode())
    digest.update(content)
    upload_id = digest.hexdigest()[:24]
    (store / "datasets" / upload_id).put(copy.name, content)
    return Upload(id=upload_id, path=UPLOAD + upload_id, name=copy.name, bytes=len(content))


def upload_name(store: Store, path: str) -> str | None:
    """Of the file that a spec's `data.path` names, or None if that is no upload."""
    if not re.fullmatch(f"{UPLOAD}[0-9a-f]{{24}}", path):
        return None
    names = (store / "datasets" / path.removeprefix(UPLOAD)).names()
    return next((name for name in names if not name.startswith(".")), None)  # the others are being written


def data_name(store: Store, spec: StudySpec) -> str | None:
    return _path_name(store, spec.data.path) if isinstance(spec.data, Files) else spec.data


@lru_cache(4096)
def _path_name(store: Store, path: str) -> str:
    return upload_name(store, path) or path

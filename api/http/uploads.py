"""Keeps uploaded data in the store, where every node can reach it."""

import hashlib
import re
import tempfile
from pathlib import Path

from paceline.api.http.schemas import Upload
from paceline.models.data.loading import SUFFIXES, check_upload
from paceline.models.errors import InputError
from paceline.search.checks.problem import UPLOAD
from paceline.search.spec.study_spec import SpecError
from paceline.search.storage.file_store import Store

MAX_UPLOAD = 1 << 30  # bytes


def keep_upload(store: Store, filename: str, content: bytes) -> Upload:
    """The id derives from the name and the content, so a repeat stores nothing more."""
    name = re.sub(r"[^A-Za-z0-9._-]", "_", re.split(r"[/\\]", filename)[-1])[-100:].lstrip("._")
    if not name.lower().endswith(SUFFIXES):
        raise SpecError(("file", f"its name must end with one of {', '.join(SUFFIXES)}, got {filename!r:.80}"))
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, name)).write_bytes(content)
        try:
            check_upload(copy, name)
        except InputError as error:
            raise SpecError(("file", str(error))) from None
    digest = hashlib.sha256(f"{name}/".encode())
    digest.update(content)
    upload_id = digest.hexdigest()[:24]
    (store / "datasets" / upload_id).put(name, content)
    return Upload(id=upload_id, path=UPLOAD + upload_id, name=name, bytes=len(content))


def is_uploaded(store: Store, upload_id: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{24}", upload_id) and (store / "datasets" / upload_id).names())

"""The files in a path, be it one file, a folder or a zip. Nothing is ever extracted to disk."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from paceline.models.data import limits
from paceline.models.errors import InputError

UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
CLUTTER = re.compile(
    r"(^|/)(\.[^/]|__macosx/|~\$)|(^|/)(thumbs\.db|desktop\.ini|_success|(readme|license|licence)(\.\w+)?)$|\.md$", re.I
)
WORKBOOK = "xl/workbook.xml"
DAMAGE = (ValueError, OSError, EOFError, RuntimeError, MemoryError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@contextmanager
def reading(where: str, *also: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint into one that names the file."""
    complaints: tuple[type[Exception], ...] = (*DAMAGE, *also)
    try:
        yield
    except InputError:
        raise
    except complaints as error:
        raise InputError(f"{where} cannot be read: {getattr(error, 'strerror', None) or error}") from error


@dataclass(frozen=True, slots=True)
class File:
    name: str  # within its folder or archive, with forward slashes
    where: str  # what messages call it
    raw: Callable[[], IO[bytes]]
    allowance: int  # the bytes it may unpack to

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Its bytes, unpacked if they are gzip, bzip2 or xz."""
        with reading(self.where), self.raw() as raw:
            unpack = UNPACKERS.get(raw.read(3))
            raw.seek(0)
            yield io.BufferedReader(_Bounded(unpack(raw) if unpack else raw, self), 2**16)

    def blocks(self, size: int, first: int = 1) -> Iterator[tuple[int, str]]:
        """From that line on, whole lines of about `size` characters in all, with the number of the first of them."""
        with self.open() as stream:
            # It tells UTF-8 from UTF-16, with or without a mark. A bad byte is refused below, with its row.
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")
            number, blank = 1, 0
            while block := text.read(size if number >= first else 0) + text.readline(limits.MAX_LINE + 1):
                if len(block) - block.rfind("\n", 0, -1) - 1 > limits.MAX_LINE:
                    row = number + block.count("\n", 0, -1)
                    raise InputError(f"{self.where}, row {row}: over the limit of {limits.MAX_LINE:,} characters")
                if ("\0" in block or not block.isascii()) and (bad := re.search("[\0\udc80-\udcff]", block)):
                    row = number + block.count("\n", 0, bad.start())
                    raise InputError(f"{self.where}, row {row}: this is not UTF-8 text; save the file as UTF-8")
                block += "" if block.endswith("\n") else "\n"
                blank += len(re.findall(r'\n[ \t,;|"]*+(?=[\n#])', block))
                limits.check(self.where, blank, limits.MAX_BLANK, "blank rows")
                if number >= first:
                    yield number, block
                number += block.count("\n")

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, block in self.blocks(2**15):
            yield from enumerate(io.StringIO(block), number)


class _Bounded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], file: File) -> None:
        self._stream, self._file, self._count = stream, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(min(len(buffer), 2**20))
        self._count += len(chunk)
        if self._count > self._file.allowance:
            raise _too_large(self._file)
        buffer[: len(chunk)] = chunk
        return len(chunk)


@contextmanager
def listing(path: Path, where: str) -> Iterator[list[File]]:
    """The files by name, without hidden ones and other clutter. They can be read until the block ends."""
    with reading(where):
        if path.is_dir():
            files = list(_walk(path, where))
        elif not path.is_file():
            raise InputError(f"{where}: there is no such file or folder")
        else:
            files = [_on_disk(str(path), path.name, where)]
            with path.open("rb") as stream:
                if stream.read(4) in (b"PK\x03\x04", b"PK\x05\x06") and not is_workbook(files[0]):
                    yield members(files[0], stream)
                    return
        yield sorted(files, key=lambda file: file.name)


def is_workbook(file: File) -> bool:
    with reading(file.where), file.raw() as stream:
        return stream.read(2) == b"PK" and WORKBOOK in zipfile.ZipFile(stream).namelist()


def members(archive: File, stream: IO[bytes], prefix: str = "") -> list[File]:
    with reading(archive.where):
        opened = zipfile.ZipFile(stream)
    entries = [entry for entry in opened.infolist() if not entry.filename.endswith(("/", "\\"))]
    limits.check(archive.where, len(entries), limits.MAX_FILES, "files")
    # zipfile never gives more than the size that an entry declares.
    if sum(entry.file_size for entry in entries) > archive.allowance:
        raise _too_large(archive)
    files: dict[str, File] = {}
    for entry in entries:
        name = entry.filename.replace("\\", "/").removeprefix("./")
        where = f"{archive.where}/{name}"
        if name.startswith("/") or ".." in name.split("/") or stat.S_ISLNK(entry.external_attr >> 16):
            raise InputError(f"{where}: an archive may hold neither links nor names that lead outside it")
        if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{where} is encrypted or packed unusually; make a plain zip (deflate)")
        if name in files:
            raise InputError(f"{where} is in the archive twice")
        if not CLUTTER.search(name):
            files[name] = File(prefix + name, where, partial(opened.open, entry), archive.allowance)
    if ("[Content_Types].xml" in files and WORKBOOK not in files) or "mimetype" in files:
        raise InputError(f"{archive.where} is a spreadsheet or document; save it as CSV (UTF-8) or .xlsx")
    return [files[name] for name in sorted(files)]


def _walk(root: Path, where: str) -> Iterator[File]:
    seen, count = set(), 0
    for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            raise InputError(f"{folder}: links lead to this folder twice")
        seen.add(real)
        count += len(names)
        limits.check(where, count, limits.MAX_FILES, "files")
        folders[:] = [name for name in folders if not CLUTTER.search(name + "/")]
        prefix = "".join(part + "/" for part in Path(folder).relative_to(root).parts)
        for name in names:
            if not CLUTTER.search(name):
                yield _on_disk(f"{folder}/{name}", prefix + name, f"{where}/{prefix}{name}")


def _on_disk(path: str, name: str, where: str) -> File:
    with reading(where):
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a million images costs seconds
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{where} is not an ordinary file")
    limits.check(where, status.st_size, limits.MAX_BYTES, "bytes")
    return File(name, where, partial(_open, path), limits.allowance(status.st_size))


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")  # noqa: PTH123


def _raise(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}")


def _too_large(file: File) -> InputError:
    return InputError(
        f"{file.where} unpacks to more than {file.allowance:,} bytes, the limit for a file of its size "
        f"({limits.MAX_RATIO} times its packed size, and never over {limits.MAX_BYTES:,})"
    )

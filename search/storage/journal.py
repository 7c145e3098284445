"""Optuna's journal file, indexed by study, so that reading one study replays only its own lines.

The file stays one that Optuna itself reads and writes. Each line that paceline adds ends in a checksum, under a key
that Optuna ignores. Optuna numbers studies and trials by counting the lines that create them. So a deleted study leaves
a stub for each of its trials, and where damage has destroyed such lines, the later ones show how many there were.
"""

import fcntl
import json
import logging
import math
import os
import re
import shutil
import threading
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from optuna.storages.journal import JournalFileOpenLock

# Optuna's operation codes. The last one does nothing.
CREATE_STUDY, DELETE_STUDY, SET_ATTR, CREATE_TRIAL, NOTHING = 0, 1, 2, 4, 10
FAILED = 3  # a trial's state
STALE_LOCK_SECONDS = 5  # after which Optuna's lock file is taken for that of a writer that was killed

_HEAD = re.compile(
    rb'\{"op_code":(\d+),"worker_id":"([^"]*)","(?:study_id":(\d+)(?:,"user_attr":\{"([\w/-]*)")?|trial_id":(\d+))'
)
_MARK, _SEAL = b',"crc":"', len(b',"crc":"01234567"}\n')

log = logging.getLogger("paceline")


class _Head(NamedTuple):
    operation: int
    writer: str
    study: int | None
    attr: str | None  # or the name of a new study
    trial: int | None


@dataclass
class Entry:
    """One study's lines."""

    name: str | None  # None if the line that created it is lost
    creator: str
    alive: bool = True
    starts: array[int] = field(default_factory=lambda: array("q"))
    sizes: array[int] = field(default_factory=lambda: array("q"))  # 0 for a line that is lost
    operations: bytearray = field(default_factory=bytearray)
    trials: list[int] = field(default_factory=list)  # the file's id of each trial, by its number
    revision: int = 0  # lines about trials
    attrs: dict[str, Any] = field(default_factory=dict)  # replaced, never changed
    unread: dict[str, int] = field(default_factory=dict)  # the last line about each attribute, until it is read


def encode(record: dict[str, Any]) -> bytes:
    body = json.dumps(record, separators=(",", ":")).encode()[:-1]
    return b'%b%b%08x"}\n' % (body, _MARK, zlib.crc32(body))


def _sealed(line: bytes) -> bool | None:
    """Whether its checksum holds. None if it has none."""
    if not line.startswith(_MARK, -_SEAL):
        return None
    return b'%08x"}\n' % zlib.crc32(line[:-_SEAL]) == line[len(_MARK) - _SEAL :]


def _decode(line: bytes) -> dict[str, Any] | None:
    try:
        record = None if _sealed(line) is False else json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and {"op_code", "worker_id"} <= record.keys() else None


def _quick_head(line: bytes) -> _Head | None:
    if not (found := _HEAD.match(line)):
        return None
    operation, writer, study, attr, trial = found.groups()
    study_id, trial_id = int(study) if study else None, int(trial) if trial else None
    return _Head(
        int(operation), writer[:36].decode(errors="replace"), study_id, attr.decode() if attr else None, trial_id
    )


def _head(line: bytes) -> _Head | None:
    """None for a damaged line. Most lines are told apart without parsing them."""
    sealed = _sealed(line)
    likely = sealed or (
        sealed is None and line.endswith(b"}\n") and b"\0" not in line and line.count(b'"op_code"') == 1
    )
    if likely and (head := _quick_head(line)) and (head.attr or head.operation != SET_ATTR):
        return head
    if not (record := _decode(line)):
        return None
    attr = record.get("study_name") or next(iter(record.get("user_attr", ())), None)
    return _Head(record["op_code"], record["worker_id"][:36], record.get("study_id"), attr, record.get("trial_id"))


def _seek_past_last_whole_line(file: IO[bytes]) -> None:
    """And removes what follows it."""
    whole = size = file.seek(0, os.SEEK_END)
    while whole and b"\n" not in (tail := os.pread(file.fileno(), min(whole, 4096), max(whole - 4096, 0))):
        whole -= len(tail)
    if whole:
        whole -= len(tail) - tail.rindex(b"\n") - 1
    if whole < size:
        file.truncate(whole)
        file.seek(whole)


class Journal:
    """Safe to kill. Readers take no lock. Writers take the kernel's, which ends with its holder and lasts for as long
    as a slow one needs it, and within that Optuna's lock file, which keeps out other programs.

    A line that a kill or a full disk cut short is removed before the next is written.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.RLock()
        self._file: IO[bytes] | None = None
        self._warned: set[int] = set()
        self._forget()

    def _forget(self) -> None:
        self._entries: list[Entry] = []  # by the file's id
        self._trials: list[tuple[Entry, int]] = []  # likewise: the study, and the number in it
        self._names: dict[str, int] = {}
        self._last: dict[str, Entry] = {}  # the study that each writer, and under "" any, last wrote about
        self._end = 0

    def names(self) -> dict[str, int]:
        with self._lock:
            self._refresh()
            return dict(self._names)

    def entry(self, study: int, creator: str | None = None) -> Entry | None:
        """None once the study is deleted, or the file has been replaced by one that lacks it."""
        with self._lock:
            self._refresh()
            entry = self._entries[study] if study < len(self._entries) else None
            return entry if entry and entry.alive and creator in (None, entry.creator) else None

    def attrs(self, study: int) -> dict[str, Any]:
        with self._lock:
            if not (entry := self.entry(study)):
                raise KeyError(study)
            if entry.unread:
                records = [self._record(entry, line) for line in entry.unread.values()]
                entry.attrs = entry.attrs | {k: v for record in records for k, v in record.get("user_attr", {}).items()}
                entry.unread = {}
            return entry.attrs

    def records(self, study: int, creator: str, first: int) -> Iterator[dict[str, Any]]:
        """The study's lines from that one on, as if the file held nothing else."""
        while True:
            with self._lock:
                if not (entry := self.entry(study, creator)):
                    batch = None
                else:
                    batch = [self._record(entry, line) for line in range(first, min(first + 1000, len(entry.starts)))]
            yield from [{"op_code": DELETE_STUDY, "worker_id": "", "study_id": 0}] if batch is None else batch
            if batch is None or len(batch) < 1000:
                return
            first += 1000

    def append(self, records: list[dict[str, Any]]) -> None:
        lines = b"".join(map(encode, records))
        with self._writing() as file:
            file.write(lines)

    def sync(self) -> None:
        """Makes what was written outlive the machine. Appending alone outlives any process."""
        with self.path.open("rb") as file:
            os.fsync(file.fileno())

    def compact(self) -> None:
        """Frees the space of deleted studies, unless another program has one here: it would not notice the new file."""
        with self._writing() as old, self._lock:
            self._refresh()
            if any("format" not in self.attrs(study) for study in self._names.values()):
                return
            stubs: dict[int, bytes] = {}
            for study, entry in enumerate(self._entries):
                stub = b'{"op_code":%d,"worker_id":"","study_id":%d,"datetime_start":null}\n' % (CREATE_TRIAL, study)
                for start, operation in zip(entry.starts, entry.operations, strict=True) if not entry.alive else ():
                    if operation not in (CREATE_STUDY, DELETE_STUDY):
                        stubs[start] = stubs.get(start, b"") + stub * (operation == CREATE_TRIAL)
            partial, start = self.path.with_name(f".{self.path.name}.partial"), old.seek(0)
            try:
                with partial.open("wb") as new:
                    for line in old:
                        new.write(stubs.get(start, line))
                        start += len(line)
                    new.flush()
                    os.fsync(new.fileno())
                shutil.copymode(self.path, partial)
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[IO[bytes]]:
        while True:
            with self.path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # until it is closed
                if not os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                    continue  # it was compacted meanwhile
                lock = JournalFileOpenLock(str(self.path), STALE_LOCK_SECONDS)
                lock.acquire()
                try:
                    _seek_past_last_whole_line(file)
                    yield file
                    file.flush()
                finally:
                    with suppress(RuntimeError):  # another program took it for stale
                        lock.release()
                return

    def _refresh(self) -> None:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        with self.path.open("rb", buffering=0) as opened:  # on NFS, `stat` alone may answer from a cache
            status = os.fstat(opened.fileno())
        if not self._file or not os.path.samestat(status, os.fstat(self._file.fileno())) or status.st_size < self._end:
            if self._file:
                self._file.close()
            self._file = self.path.open("rb", buffering=0)
            self._forget()
        if status.st_size > self._end:
            for line in self._lines(self._end):
                if head := _head(line):
                    self._index(head, len(line))
                else:
                    self._bridge(line)
                self._end += len(line)

    def _lines(self, start: int) -> Iterator[bytes]:
        """The whole ones."""
        assert self._file
        size = 2**16
        while content := os.pread(self._file.fileno(), size, start):
            *lines, rest = content.split(b"\n")
            yield from (line + b"\n" for line in lines)
            if len(content) < size:
                return
            start, size = start + len(content) - len(rest), max(size, 2 * len(rest))

    def _owner(self, head: _Head) -> Entry | None:
        if head.trial is not None:
            return self._trials[head.trial][0] if head.trial < len(self._trials) else None
        return self._entries[head.study] if head.study is not None and head.study < len(self._entries) else None

    def _index(self, head: _Head, size: int) -> None:
        if head.operation == CREATE_STUDY and head.attr and head.attr not in self._names:
            self._names[head.attr] = len(self._entries)
            self._entries.append(entry := Entry(head.attr, head.writer))
        elif (owner := self._owner(head)) and (owner.alive or head.trial is not None):
            entry = owner
        else:
            return  # Optuna ignores it too
        self._last[head.writer] = self._last[""] = entry
        if head.operation == DELETE_STUDY:
            entry.alive = False
            self._names.pop(entry.name or "", None)
        elif head.operation == SET_ATTR and head.attr:
            entry.unread[head.attr] = len(entry.starts)
        entry.revision += head.trial is not None
        self._add(entry, head.operation, size)

    def _add(self, entry: Entry, operation: int, size: int) -> None:
        if operation == CREATE_TRIAL:
            self._trials.append((entry, len(entry.trials)))
            entry.trials.append(len(self._trials) - 1)
            entry.revision += 1
        entry.starts.append(self._end)
        entry.sizes.append(size)
        entry.operations.append(operation)

    def _bridge(self, damaged: bytes) -> None:
        """Stands in for the studies and trials that the damaged line created, up to which the later lines count."""
        self._warn(self._end)
        remains = _quick_head(damaged)
        studies, trials, lost_studies = len(self._entries), len(self._trials), 0
        lost_trials = int(bool(remains and remains.operation == CREATE_TRIAL))
        writers: dict[int, str] = {}  # by trial
        subjects: dict[str, int] = {}  # the study that each writer turns to next
        for line in self._lines(self._end + len(damaged)):
            if not (head := _head(line)):
                break
            studies, trials = studies + (head.operation == CREATE_STUDY), trials + (head.operation == CREATE_TRIAL)
            if head.trial is not None:
                lost_trials = max(lost_trials, head.trial + 1 - trials)
                writers.setdefault(head.trial, head.writer)
            elif head.study is not None:
                lost_studies = max(lost_studies, head.study + 1 - studies)
                subjects.setdefault(head.writer, head.study)
        self._entries += [Entry(None, "") for _ in range(lost_studies)]
        nearest = self._entries[-1] if lost_studies else self._last.get("") or Entry(None, "")
        owner = (remains and self._owner(remains)) or nearest
        self._add(owner, NOTHING, 0)
        for _ in range(lost_trials):
            writer = writers.get(len(self._trials), "unknown")
            later = self._entries[subjects[writer]] if subjects.get(writer, math.inf) < len(self._entries) else owner
            self._add(owner if lost_studies else self._last.get(writer, later), CREATE_TRIAL, 0)

    def _record(self, entry: Entry, line: int) -> dict[str, Any]:
        assert self._file
        start, size = entry.starts[line], entry.sizes[line]
        if record := _decode(os.pread(self._file.fileno(), size, start)):
            if "trial_id" in record:
                return record | {"trial_id": self._trials[record["trial_id"]][1]}
            return record | {"study_id": 0}
        reason = self._warn(start)
        if entry.operations[line] != CREATE_TRIAL:
            return {"op_code": NOTHING, "worker_id": ""}
        trial = {"state": FAILED, "datetime_start": None, "user_attrs": {"outcome": {"reason": reason}}}
        return {"op_code": CREATE_TRIAL, "worker_id": "", "study_id": 0} | trial

    def _warn(self, start: int) -> str:
        number, position = 1, 0
        for line in self._lines(0):
            if (position := position + len(line)) > start:
                break
            number += 1
        text = f"{self.path}, line {number} is damaged, and what it held is left out"
        if start not in self._warned:
            self._warned.add(start)
            log.warning("%s.", text)
        return text

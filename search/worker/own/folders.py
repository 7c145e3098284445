"""A trial's working directory. What it writes there is its own, and the project's files show through as links."""

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any

from paceline.search.storage.file_store import Store

OUTPUT = "output.txt"
MAX_OUTPUT = 16 * 2**20  # bytes, from its end
MAX_KEPT = 2**30  # bytes of one trial's files
MAX_LINKS = 10_000  # to one folder's entries


class TrialFolder:
    """One folder serves all of a worker's trials in turn, under each one's name, so that its links are made once."""

    def __init__(self, scratch: Path, project: Iterable[Path]) -> None:
        self._project = [*dict.fromkeys(project)]
        self.output, self.path = scratch / OUTPUT, scratch / "up" / "up" / ".trial"
        self.path.mkdir(parents=True)
        self.output.touch()
        for theirs, ours in zip(self._project[0].parents, self.path.parents[:2], strict=False):  # for ../data
            _link(theirs, ours)

    def open(self, key: str) -> Path:
        self.path = self.path.rename(self.path.with_name(f".{key}"))
        for folder in self._project:
            _link(folder, self.path)
        return self.path

    def last_output(self, most: int = MAX_OUTPUT) -> bytes:
        with self.output.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - most, 0))
            return file.read()

    def close(self, store: Store | None) -> None:
        """Stores the trial's files and its output, and empties the folder."""
        output, room = self.last_output(), MAX_KEPT
        os.truncate(self.output, 0)
        own = [Path(entry) for entry in os.scandir(self.path) if not entry.is_symlink()]
        files = [file for path in own for file in (path, *path.rglob("*")) if file.is_file() and not file.is_symlink()]
        for file in sorted(files, key=lambda file: file.stat().st_size) if store else ():
            assert store
            name = file.relative_to(self.path).as_posix()
            if (room := room - file.stat().st_size) < 0:
                output += f"paceline: {name} was not kept: a trial may keep {MAX_KEPT // 2**30} GiB\n".encode()
            else:
                store.put(f"saved-{name}" if name == OUTPUT else name, file.read_bytes())
        if store and output:
            store.put(OUTPUT, output)
        for path in own:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


def _link(source: Path, target: Path) -> None:
    with suppress(OSError):  # this node may lack the project
        for name in islice({*os.listdir(source)} - {*os.listdir(target)}, MAX_LINKS):  # noqa: PTH208
            (target / name).symlink_to(source / name)


def guard_links() -> None:
    """From now on, writing to a linked file of the working directory writes the trial's own file of that name."""

    def detach(path: Any, keep: bool) -> None:
        if isinstance(path, str | bytes | os.PathLike) and (link := Path(os.fsdecode(path)).absolute()).is_symlink():
            folder = Path(os.environ.get("PACELINE_TRIAL_DIR", "/"))
            if link.parent == folder and (original := link.resolve()).is_file():
                link.unlink()
                if keep:
                    shutil.copyfile(original, link)

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            detach(arguments[0], keep=not arguments[2] & os.O_TRUNC)

    sys.addaudithook(hear)
    if torch := sys.modules.get("torch"):  # it opens its files unheard
        save = torch.save

        @wraps(save)
        def detached(obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
            detach(f, keep=False)
            save(obj, f, *arguments, **options)

        vars(torch)["save"] = detached

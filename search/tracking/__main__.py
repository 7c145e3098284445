"""The mirror's process. `process.py` starts it and describes how they talk."""

import math
import os
import select
import sys
import threading
import time
from contextlib import suppress

from paceline.search.errors import redact
from paceline.search.imports import uncollected
from paceline.search.studies import Studies, Study, UnknownStudy
from paceline.search.tracking.links import note, tracking_uri
from paceline.search.tracking.process import DONE, LATE, PROGRESS

INTERVAL, LONGEST_PAUSE = 2.0, 30.0  # seconds between rounds, and after failed ones
MARGIN = 0.25  # seconds before the deadline after which no step starts: one cut short could leave a run open


class Parent:
    """The process that started this one."""

    def __init__(self) -> None:
        self.waiting, self.deadline = threading.Event(), math.inf
        self._answers = os.dup(1)
        os.dup2(2, 1)  # whatever a library prints is no answer
        threading.Thread(target=self._listen, args=[int(sys.argv[2])], daemon=True).start()

    def _listen(self, pid: int) -> None:
        while os.getppid() == pid:  # a fork of the parent would keep the pipe open
            if select.select([0], [], [], 0.5)[0]:
                if not (lines := os.read(0, 1000)):
                    break
                self.deadline = float(lines.split()[-1]) - MARGIN
                self.waiting.set()
        os._exit(1)

    def answer(self, line: str) -> None:
        os.write(self._answers, f"{' '.join(redact(line).split())[:400]}\n".encode(errors="replace"))


def follow(study: Study, parent: Parent) -> str:
    """Mirrors the study until the parent asks for the end, and returns the answer."""
    in_doubt = (mirrored := study.record().mlflow) is not None and not mirrored.caught_up
    note(study, **{"caught_up": False} if study.status().driven else {})  # before the slow import: a kill may come

    with uncollected():
        from paceline.search.tracking.mirror import Mirror

    mirror, failures, last = Mirror(study, in_doubt), 0, False

    def go_on() -> bool:
        if not last:
            return not parent.waiting.is_set()
        parent.answer(PROGRESS)
        return time.time() < parent.deadline

    while time.time() < parent.deadline:
        last = parent.waiting.is_set()
        try:
            if study.status().driven:
                note(study, caught_up=False)
                if last:
                    return "the study is running again, and its driver mirrors it"
            level, failures = mirror.update(go_on), 0
        except UnknownStudy:
            raise
        except Exception as error:  # of MLflow, its database, the network or the disk: all may pass
            failures += 1
            with suppress(Exception):
                note(study, caught_up=False)
            if not parent.waiting.is_set():
                parent.waiting.wait(min(2.0 ** min(failures - 1, 10), LONGEST_PAUSE))
            elif failures > 1:
                return f"MLflow at {tracking_uri()}: {_cause(error)}"
            else:
                time.sleep(0.5)
        else:
            if level and last:
                return DONE
            if level:
                parent.waiting.wait(INTERVAL)
    return LATE


def _cause(error: BaseException) -> str:
    """The first error of the chain, such as "Connection refused", where the rest only wrap it."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return str(error) or type(error).__name__


def main() -> None:
    os.nice(5)
    # Optuna's plots import these where they can, which takes over a second at the end of a study, and use neither.
    sys.modules.update(dict.fromkeys(["sklearn", "matplotlib"]))  # type: ignore[arg-type]
    parent = Parent()
    try:
        parent.answer(follow(Studies().get(sys.argv[1]), parent))
    except Exception as error:
        parent.answer(str(error) or type(error).__name__)
    os._exit(0)


if __name__ == "__main__":
    main()

"""Ends a process whose work has stalled, and leaves word of what it was doing, for whoever finds it dead."""

import faulthandler
import json
import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from paceline.models.activity import MONITOR, Activity
from paceline.models.errors import InputError

TICK = 0.5  # seconds
PACE_FACTOR = 20  # work has stalled only after this many times the longest pause that it has come back from
# And only after these multiples of the stall time: if it uses no processor, if it has run before, and otherwise.
IDLE, REPEATED, FIRST = 1, 3, 15
IDLE_LOAD = 0.05  # of a core, which other threads may use while the watched one does not run at all
FRAMES = 6  # of a stack trace


def stall_seconds() -> float:
    text = os.environ.get("PACELINE_STALL_SECONDS") or "20"
    with suppress(ValueError):
        if 1 <= float(text) <= 10**6:
            return float(text)
    raise InputError(f"PACELINE_STALL_SECONDS: expected a number from 1 to 1000000, got {text!r}")


@dataclass(frozen=True)
class Death:
    keys: tuple[str, ...] = ()  # of the networks whose code was running
    fault: str | None = (
        None  # the crash or the stall, with its stack trace. None if the process was killed from outside
    )


class Watchdog:
    """Counts its own ticks and not the clock, so the time for which the whole process was suspended is no stall."""

    def __init__(self, record: Path, stall: float, on_tick: Callable[[], object] = lambda: None) -> None:
        self.longest = math.inf  # seconds that no pause may exceed, whatever the pace
        self._stall, self._on_tick, self._watched = stall, on_tick, threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._watched)
        self._pauses: dict[Activity, float] = {}  # the longest of each
        self._repeated: set[Activity] = set()
        self._previous: Activity | None = None
        record.parent.mkdir(parents=True, exist_ok=True)
        self._doing, self._trace = (
            os.open(record.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for suffix in (".doing", ".trace")
        )
        faulthandler.enable(self._trace, all_threads=False)
        MONITOR.on_change = self._record
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()

    def _record(self, activity: Activity | None) -> None:
        if self._previous and not activity:
            self._repeated.add(self._previous)
        self._previous = activity
        with suppress(OSError):  # a full disk is reported by what needs it more
            os.pwrite(self._doing, json.dumps(activity.keys if activity else []).encode() + b"\n", 0)

    def _watch(self) -> None:
        beats, pause, idle, used = -1, 0.0, 0.0, (0.0, 0.0)
        while True:
            # Code that never lets go of the interpreter stops this thread too, but not faulthandler's.
            faulthandler.dump_traceback_later(REPEATED * self._stall * 0.8, file=self._trace)
            self._on_tick()
            time.sleep(TICK)
            activity = MONITOR.current
            if beats != MONITOR.beats or not activity:
                beats, pause, idle = MONITOR.beats, 0.0, 0.0
                usual = self._pauses.get(activity, 0) if activity else 0
                continue
            pause, before, used = pause + TICK, used, (time.clock_gettime(self._clock), _processor_seconds())
            idle = idle + TICK if used[0] == before[0] and abs(used[1] - before[1]) < IDLE_LOAD * TICK else 0
            self._pauses[activity] = max(usual, pause)
            busy_limit = self._stall * (REPEATED if activity in self._repeated else FIRST)
            slow = pause > PACE_FACTOR * usual and (idle > IDLE * self._stall or pause > busy_limit)
            if slow or (activity.what == "training" and pause > self.longest):
                frames = traceback.extract_stack(sys._current_frames()[self._watched])[::-1]
                lines = [f'  File "{frame.filename}", line {frame.lineno} in {frame.name}' for frame in frames]
                os.write(self._trace, "\n".join([f"Stalled for {pause:.0f} seconds", *lines, ""]).encode())
                os._exit(1)


def _processor_seconds() -> float:
    """Of the other threads, and of child processes, such as a compiler."""
    total = time.process_time() - time.thread_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


def post_mortem(record: Path) -> Death:
    """Reads, and removes, what the watchdog of a dead process left."""
    doing, trace = (record.with_suffix(suffix) for suffix in (".doing", ".trace"))
    try:
        keys = tuple(json.loads(doing.read_text().partition("\n")[0] or "[]"))
        text = trace.read_text(errors="replace")
    except OSError, ValueError:
        return Death()
    finally:
        doing.unlink(missing_ok=True)
        trace.unlink(missing_ok=True)
    headings = list(re.finditer(r"(?m)^(?:Fatal Python error: (.+)|(Stalled for .+)|Timeout \(.+\)!)$", text))
    if not headings:
        return Death(keys)
    last = headings[-1]
    what = (
        f"it crashed: {last[1]}" if last[1] else f"it {last[2].lower()}" if last[2] else "it stalled, holding the GIL"
    )
    threads = [re.findall(r'File "(.+)", line (\d+) in (.+)', part) for part in text[last.end() :].split("\n\n")]
    frames: list[Any] = next((thread for thread in reversed(threads) if thread), [])  # the main thread comes last
    places = [
        f"{Path(file).name}, line {line}, in {name}"
        for file, line, name in frames
        if "/torch/nn/modules/module" not in file
    ]
    return Death(keys, f"{what}, at {' < '.join(places[:FRAMES]) or 'an unknown place'}")

"""A worker's side of a study of a training function: it runs one assignment at a time, and writes its reports."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.search.errors import StudyFailed
from paceline.search.spec import foreign
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store
from paceline.search.storage.scratch import scratch_folder
from paceline.search.worker.messages import Assignment, Deeds, Reply, Report, Request
from paceline.search.worker.own.folders import TrialFolder
from paceline.search.worker.own.function import Function
from paceline.search.worker.own.process import FunctionProcess, last_stack
from paceline.search.worker.own.session import Job
from paceline.search.worker.watchdog import FIRST, stall_seconds

POLL = 0.1  # seconds
ATTEMPTS = 3  # deaths of its process with no new epoch between them, after which a trial fails
GRACE_SHARE, GRACE = 0.1, 0.5  # past its time, a function has this share of it and these seconds to end by itself
CONFIRMING = 3  # times `budget.trial_time`, for a seed of a trial that has kept within it once


@dataclass
class _Run:
    job: Job
    curve: list[dict[str, float]] = field(default_factory=list)
    steps: list[int | None] = field(default_factory=list)
    sent: int = 0  # rows that the coordinator has
    news: Deeds = field(default_factory=Deeds)
    last_words: Deeds = field(default_factory=Deeds)
    started: float | None = None  # None while the script loads
    waiting: bool = False  # for an answer
    late: bool = False
    deaths: int = 0
    furthest: int = 0  # epochs, at its last death


class OwnTraining:
    """To a worker it is as `Training`. Without a `store`, nothing is kept."""

    urgent = False  # whenever an answer matters, it is not busy

    def __init__(
        self, spec: StudySpec, function: Function, store: Store | None, gpu: bool, threads: int | None
    ) -> None:
        self._spec, self._function, self._store = spec, function, store
        self._resources = {"CPU": threads or 1, "GPU": (spec.resources.gpus or 1) * gpu}
        self._variables = ({"OMP_NUM_THREADS": str(threads)} if threads else {}) | (
            {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        )
        self._closing, self._stall = ExitStack(), FIRST * stall_seconds()
        scratch = self._closing.enter_context(scratch_folder()).resolve()
        self._folder = TrialFolder(scratch, filter(None, [function.folder, function.root]))
        self._run: _Run | None = None
        self._ended: list[Report] = []
        self._epochs = 0
        self._fatal: str | None = None
        self._process = self._start()

    @property
    def busy(self) -> bool:
        """Whether it can go on without the coordinator. It takes no work before the script has loaded."""
        return not self._fatal and (not self._run.waiting if self._run else not (self._process.ready or self._ended))

    def request(self, worker: str) -> Request:
        reports, epochs, self._ended, self._epochs = self._ended, self._epochs, [], 0
        if self._run:
            reports.append(self._report(self._run))
        holding, capacity = [report.key for report in reports], int(self._process.ready)
        return Request(worker, holding, capacity, reports, epochs, slots=1, fatal=self._fatal)

    def apply(self, reply: Reply) -> None:
        if (run := self._run) and run.job.key in (*reply.stop, *reply.forget):
            self._restart()
            self._close(run, keep=run.job.key in reply.stop)
        elif run and run.job.key in reply.answers:
            run.waiting = False
            self._process.send(reply.answers[run.job.key])
        if self._store and self._spec.params:
            for key in reply.stop:
                (self._store / "checkpoints").delete(key)
        for assignment in reply.assignments:
            self._run = _Run(self._job(assignment))
            self._launch()

    def time_epoch(self) -> None:
        pass

    def train_epoch(self) -> None:
        """Listens to the function for a moment."""
        end = time.monotonic() + POLL
        try:
            while self.busy and (left := end - time.monotonic()) > 0 and (message := self._process.receive(left)):
                self._hear(message)
        except EOFError:
            return self._lose()
        if not self._process.ready and self._process.idle_seconds() > self._stall:
            self._fatal = f"train: as {self._function.name} loaded, {self._stalled()}"
        if not ((run := self._run) and run.started and not run.waiting):
            return None
        if time.monotonic() - run.started > run.job.seconds * (1 + GRACE_SHARE) + GRACE:
            run.late = True
            self._restart()
            self._end(run, "pruned")
        elif self._process.idle_seconds() > self._stall:
            reason = self._stalled()
            self._restart()
            self._end(run, "failed", reason)

    def finish(self, assignments: list[Assignment]) -> Iterator[Report]:
        """Runs them to their ends with no coordinator, and yields their news."""
        for assignment in assignments:
            self.apply(Reply(assignments=[assignment]))
            while self._run:
                self.train_epoch()
                if (request := self.request("")).fatal:
                    raise StudyFailed(request.fatal)
                yield from request.reports
                self.apply(Reply(answers={assignment.key: []} if self._run and self._run.waiting else {}))

    def close(self) -> None:
        self._process.end()
        self._closing.close()

    def _start(self) -> FunctionProcess:
        return FunctionProcess(self._function, bool(self._spec.params), self._folder.output, self._variables)

    def _restart(self) -> str:
        ending, self._process = self._process.end(), self._start()
        return ending

    def _stalled(self) -> str:
        self._process.dump_stack()
        place, remedy = last_stack(self._folder.last_output(2**16)), "If it must, raise PACELINE_STALL_SECONDS"
        return f"it stalled: it waited for over {self._stall:g} seconds{place}. {remedy}"

    def _job(self, work: Assignment) -> Job:
        spec, first = self._spec, work.kind == "trial"
        return Job(
            study=spec.name,
            signs={name: spec.sign(name) for name in spec.objective},
            constrained=tuple(spec.constraints),
            resources=self._resources,
            checkpoints=self._store and self._store / "checkpoints",
            key=work.key,
            number=int(work.key.split("-")[1]),
            seed=work.seed,
            config=foreign.nested(work.values) if spec.params else None,
            fixed=None if first else work.values,
            offer=dict(work.offer),
            rungs=work.rungs,
            eager=work.eager,
            seconds=(spec.budget.trial_time or math.inf) * (1 if first else CONFIRMING),
            folder=self._folder.open(work.key),
        )

    def _launch(self) -> None:
        if (run := self._run) and self._process.ready:
            run.started = time.monotonic()
            self._process.send(run.job)

    def _hear(self, message: tuple[Any, ...]) -> None:
        run = self._run
        match message:
            case ["ready"]:
                self._process.ready = True
                self._launch()
            case "unloadable", reason:
                self._fatal = reason
            case "suggested", name, domain, value if run:
                run.news.suggested[name], run.job.offer[name] = domain, (domain, value)
            case "row", index, step, row if run:
                self._epochs += index == len(run.curve)
                run.curve[index:], run.steps[index:], run.sent = [row], [step], min(run.sent, index)
            case "restored", curve if run:
                run.curve, run.steps, run.sent = curve, [*range(1, len(curve) + 1)], 0
            case "ask", question if run:
                run.news.question, run.waiting = question, True
            case "attr", name, value if run:
                run.last_words.attrs[name] = value
            case "constraint", name, value if run:
                run.last_words.constraints[name] = value
            case ["stop"] if run:
                run.last_words.stops_study = True
            case ["late"] if run:
                run.late = True
            case "end", state, reason, retry if run:
                if state == "failed" and (retry or "CUDA" in reason):  # the next trial would meet what it left
                    self._restart()
                self._end(run, state, reason, retry)

    def _lose(self) -> None:
        """The process has died."""
        run, loaded, output = self._run, self._process.ready, self._folder.last_output(2**16)
        ending = self._restart()
        if not loaded:
            last = output.decode(errors="replace").strip().rpartition("\n")[2]
            self._fatal = (
                f"train: as {self._function.name} loaded, its process {ending}{last_stack(output)}. {last:.300}"
            )
        elif run:
            run.deaths = 1 if len(run.curve) > run.furthest else run.deaths + 1
            run.furthest, run.started = max(run.furthest, len(run.curve)), None
            if run.deaths >= ATTEMPTS:
                killed = "SIGKILL" in ending
                cause = ", perhaps for lack of memory" if killed else last_stack(output)
                self._end(run, "failed", f"its process {ending}{cause}", retry=killed)

    def _report(self, run: _Run) -> Report:
        deeds = replace(run.news, steps=run.steps[run.sent :])
        pace = (time.monotonic() - run.started) / len(run.curve) if run.started and run.curve else None
        report = Report(run.job.key, run.sent, run.curve[run.sent :], pace=pace, deeds=deeds)
        run.news, run.sent = Deeds(), len(run.curve)
        return report

    def _end(self, run: _Run, state: Any, reason: str | None = None, retry: bool = False) -> None:
        if run.late and state == "pruned":
            reason = f"it ran past budget.trial_time, {self._spec.budget.trial_time:g} seconds"
        run.news = replace(run.last_words, suggested=run.news.suggested)
        if run.job.fixed is not None:  # a confirmation's result is read from its last report
            run.sent = 0
        self._ended.append(replace(self._report(run), end=state, reason=reason, retry=retry))
        self._close(run, keep=True)

    def _close(self, run: _Run, keep: bool) -> None:
        kind, _, name = run.job.key.partition("-")
        folder = self._store and self._store / ("trials" if kind == "trial" else "confirmations") / name
        self._folder.close(folder if keep else None)
        self._run = None

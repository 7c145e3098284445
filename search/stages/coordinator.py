"""Hands a study's work to workers and takes their reports. It knows nothing of Ray or of the clock."""

import math
from dataclasses import replace

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from paceline.search.errors import StudyFailed
from paceline.search.spec.space import Space
from paceline.search.stages import confirmation
from paceline.search.stages.blame import Blame
from paceline.search.stages.clock import Clock
from paceline.search.stages.confirmation import Blend, Members, Race, Refit
from paceline.search.stages.own_search import OwnSearch
from paceline.search.stages.searching import Search
from paceline.search.storage.record import Selection
from paceline.search.storage.trials import Trial
from paceline.search.studies import Study
from paceline.search.worker.messages import Lost, Reply, Report, Request


class Coordinator:
    def __init__(
        self, study: Study, space: Space, sampler: BaseSampler | None = None, pruner: BasePruner | None = None
    ) -> None:
        self._study, self.space = study, space
        self.clock = Clock(study, space.spec)
        self.search = (OwnSearch if space.spec.train else Search)(study, space, self.clock, sampler, pruner)
        self.stage: Search | Members = self.search
        self.choice: tuple[Trial, Selection] | None = None  # the winner, once confirmed
        self.done = False  # nothing is left to train

        self.held: dict[str, set[str]] = {}  # keys, by worker
        self._slots: dict[str, int] = {}  # by Tune actor, so that a worker that is being replaced still counts
        self.expected_workers = 1
        self._blame = Blame()
        self.epochs = 0
        self.engines: set[str] = set()
        self.notes: set[str] = set()

    def exchange(self, request: Request) -> Reply:
        """The reply holds only once `save` has been called."""
        if request.fatal:
            raise StudyFailed(request.fatal)
        self.epochs += request.epochs
        self.engines |= request.engines
        self.notes |= request.notes
        held = self.held.setdefault(request.worker, set())
        if request.slots:
            self._slots[request.worker.partition("/")[0]] = request.slots
            starting = len(self._slots) < self.expected_workers
            self.clock.width = max(sum(self._slots.values()), self.clock.width * starting)
        reply = Reply(forget=[key for key in request.holding if key not in held])
        for report in request.reports:
            if report.key in held and self._take(report, held):
                reply.stop.append(report.key)
            elif report.key in held and report.deeds and report.deeds.question and isinstance(self.search, OwnSearch):
                reply.answers[report.key] = self.search.answer(report.key, report.deeds.question)
        for key in sorted(held - set(request.holding)):
            held.remove(key)
            self.stage.release(key)
        self.advance()
        # When little is left, no worker takes more than its share, so that none idles while another has a full cohort.
        work = self.stage.backlog + sum(map(len, self.held.values()))
        wanted = min(request.capacity, math.ceil(work / max(len(self.held), self.expected_workers)))
        while len(held) < wanted and self.stage.backlog:
            assignment = self.stage.next()
            reply.assignments.append(
                replace(assignment, apart=True) if assignment.key in self._blame.apart else assignment
            )
            held.add(assignment.key)
        return reply

    def lose(self, worker: str, lost: Lost) -> None:
        """A worker died. What it held goes on elsewhere."""
        held = self.held.get(worker, set())
        for report in self._blame.failures(held, lost):
            self._take(report, held)
        self.release(worker)

    def release(self, worker: str) -> None:
        for key in sorted(self.held.pop(worker, ())):
            self.stage.release(key)

    def save(self) -> None:
        self.search.ledger.save()

    def advance(self) -> None:
        """Moves on past every stage that is done."""
        while self.stage.done and not self.done:
            study, space = self._study, self.space
            if isinstance(self.stage, Search):
                self.save()
                leaders = confirmation.leaders(study, space)
                self.done = space.spec.confirm is None
                if not self.done:
                    self.stage = Race(study, space, self.clock, leaders)
            elif isinstance(self.stage, Race):
                winner, selection = self.stage.choice()
                if (before := study.record().result) and before.winner == winner.number:  # it keeps its tested recipe
                    recipe = before.best.model_dump(include={"head", "epoch", "averaged"})
                    selection = selection.model_copy(update=recipe)
                self.choice = winner, selection
                self.done = not space.spec.refits
                if not self.done:
                    self.stage = Blend(study, space, self.clock, self.stage.seeds_of(winner))
            elif isinstance(self.stage, Blend) and self.choice:
                self.choice = self.choice[0], self.choice[1].model_copy(update={"ensemble": self.stage.ensemble()})
                self.stage = Refit(study, space, self.clock, *self.choice)
            else:
                self.done = True

    def epochs_left(self, rate: float) -> float:
        confirm, refits = self.space.spec.confirm, self.space.spec.refits
        seeds = confirm.seeds * confirm.top if confirm else 0
        later = {"search": seeds + refits, "confirm": refits, "refit": 0}[self.stage.phase]
        now, time = self.stage.epochs_left(rate), self.space.spec.budget.time
        most = (
            max((time - self.clock.elapsed) * rate, now)
            if time and rate and self.clock.includes_confirmation
            else math.inf
        )
        return min(now + later * self.space.epochs, most)

    def _take(self, report: Report, held: set[str]) -> bool:
        key = report.key
        self._blame.progress(key, report.start + len(report.curve))
        held.remove(key)  # first: a report that fails the study has still ended its trial
        ended = self.stage.report(report)
        if ended:
            self._blame.forget(key)
        else:
            held.add(key)
        return ended

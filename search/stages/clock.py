"""Shares out `budget.time` among a study's stages."""

import math
from statistics import fmean

from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.trials import ranked
from paceline.search.studies import Study

MARGIN = 1.1  # on every estimate, for the heads and for filling a cohort
MOST_RESERVED = 0.4  # the share of the time that the search leaves to later stages, unless one seed of each needs more
FIRST_SEEDS = 2  # that each leader gets before any is dropped


class Clock:
    """`Progress` advances `elapsed` and `searched`, while a worker is up. The coordinator sets `width`."""

    def __init__(self, study: Study, spec: StudySpec) -> None:
        self._study, self._spec = study, spec
        before = study.status()
        self.elapsed, self.searched, self.width = before.elapsed, before.searched, before.width
        self._cut = dict(study.record().out_of_time)
        self._leaders: list[tuple[float, float]] = []  # the best trials' scores, each with its seconds
        for trial in ranked(study.trials(), spec)[: spec.confirm.top if spec.confirm else 1]:
            self.note(trial.value or 0, trial.seconds)

    def note(self, value: float, seconds: float | None) -> None:
        """A trial that can win has ended. Leaders may be larger networks than most, so only they are timed."""
        if seconds is not None:
            top = self._spec.confirm.top if self._spec.confirm else 1
            self._leaders = sorted([*self._leaders, (self._spec.sign(self._spec.objective[0]) * value, seconds)])[:top]

    @property
    def includes_confirmation(self) -> bool:
        return self._spec.confirm is not None and self._spec.confirm.racing

    def takes(self, networks: int) -> float:
        """Seconds, for that many like the leaders."""
        each = fmean(seconds for _, seconds in self._leaders) if self._leaders else 0
        return MARGIN * each * math.ceil(networks / self.width)

    def left_to_search(self) -> float:
        """Seconds until the search must have ended."""
        confirm, time = self._spec.confirm, self._spec.budget.time
        if time is None:
            return math.inf
        if not (confirm and self.includes_confirmation):
            return time - self.searched
        wanted = self.takes(confirm.top * min(FIRST_SEEDS, confirm.seeds)) + self.takes(self._spec.refits)
        return time - self.elapsed - max(min(wanted, MOST_RESERVED * time), 2 * self.takes(1))

    def starts_trials(self) -> bool:
        if self.left_to_search() <= self.includes_confirmation * self.takes(1):
            self.cut("search")
        return self._spec.budget.time is None or self._cut.get("search") != self._spec.budget.time

    def affords(self, stage: str, *batches: int) -> bool:
        """Whether there is time to train each batch of that many networks in turn."""
        time = self._spec.budget.time
        if time is None or not self.includes_confirmation:
            return True
        return self._cut.get(stage) != time and self.elapsed + sum(map(self.takes, batches)) <= time

    def cut(self, stage: str) -> None:
        """The stage has ended for want of time. Running the study again adds nothing to it, unless with more time."""
        if (time := self._spec.budget.time) is not None and self._cut.get(stage) != time:
            self._cut[stage] = time
            self._study.set("out_of_time", self._cut)

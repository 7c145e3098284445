"""The coordinator's copy of the Optuna study, and the only code that writes trials to the storage.

Optuna's samplers and pruners work on a study in memory. `save` then writes what they changed in as few operations as
it can, a new trial in one: against a database, a plain `study.ask()` costs a round trip per parameter.
"""

import copy
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from paceline.search.history import History
from paceline.search.messages import StudyFailed
from paceline.search.space import Space
from paceline.search.storage import sync
from paceline.search.studies import Study

RIVALS = 512  # a trial is pruned against this many of the latest


class _Memory(InMemoryStorage):
    view: Callable[[], list[FrozenTrial]] | None = None  # stands in for all trials while it is set

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if self.view is None or states == (TrialState.WAITING,):
            return super().get_all_trials(study_id, deepcopy, states)
        trials = [trial for trial in self.view() if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    def latest(self, count: int) -> list[FrozenTrial]:
        return self._studies[0].trials[-count:]


class _WorkingStudy(optuna.Study):
    exhausted = False

    def stop(self) -> None:
        """A sampler calls this when it has no points left."""
        self.exhausted = True


@dataclass
class _Saved:
    """What the storage holds of an unfinished trial."""

    trial_id: int
    state: TrialState
    entries: dict[tuple[str, Any], Any]


def _entries(trial: FrozenTrial) -> dict[tuple[str, Any], Any]:
    parts = ("params", "intermediate_values", "system_attrs", "user_attrs")
    return {(part, key): value for part in parts for key, value in getattr(trial, part).items()}


class Ledger:
    def __init__(self, study: Study, space: Space, sampler: BaseSampler, pruner: BasePruner) -> None:
        self._study, self._space, self._memory = study, space, _Memory()
        storage, spec = study.storage, space.spec
        self._memory.create_new_study(storage.get_study_directions(study.study_id), study.name)
        self._working = _WorkingStudy(study.name, self._memory, sampler, pruner)
        self._history = History(sampler, [spec.sign(name) for name in spec.objective])
        self._sampler_state = dict(storage.get_study_system_attrs(study.study_id))
        for key, value in self._sampler_state.items():
            self._memory.set_study_system_attr(0, key, value)

        self._saved: dict[int, _Saved] = {}
        self._touched: dict[int, TrialState | None] = {}  # by number, with the state to store if it is unfinished
        self.open: dict[int, optuna.Trial] = {}  # started and not ended, by number
        self.started = 0
        self._unsynced = False
        for stored in storage.get_all_trials(study.study_id, deepcopy=False):
            self._restore(stored)

    @property
    def exhausted(self) -> bool:
        return self._working.exhausted

    def _restore(self, stored: FrozenTrial) -> None:
        trial = copy.copy(stored)
        trial.user_attrs = {key: value for key, value in stored.user_attrs.items() if key != "outcome"}
        interrupted = not stored.state.is_finished() and "seed" in stored.user_attrs
        if interrupted:
            trial.state = TrialState.RUNNING
        number = self._memory.create_new_trial(0, trial)
        self.started += trial.state != TrialState.WAITING  # one enqueued through Optuna itself has yet to start
        if stored.state.is_finished():
            self._history.add(self._memory.get_trial(number), stored.user_attrs.get("outcome", {}).get("diverged"))
            return
        self._saved[number] = _Saved(stored._trial_id, stored.state, _entries(stored))
        if interrupted:
            self.open[number] = optuna.Trial(self._working, number)
            self.mark(number, TrialState.WAITING)

    def start(self, fixed: dict[str, Any] | None, attrs: Callable[[int], dict[str, Any]]) -> optuna.Trial:
        """A new trial with its parameters drawn, but for those in `fixed`. `attrs` takes its number."""
        if fixed is not None:
            self._working.enqueue_trial(fixed)
        with self._showing(self._past):
            trial = self._working.ask()
            self.open[trial.number] = trial
            self._space.draw(trial._suggest)
        for key, value in attrs(trial.number).items():
            trial.set_user_attr(key, value)
        self.started += 1
        self.mark(trial.number, TrialState.RUNNING)
        return trial

    def mark(self, number: int, state: TrialState) -> None:
        """Whether an open trial is running, or waiting for a worker."""
        self._touched[number] = state

    def prunes(self, number: int, epoch: int, value: float) -> bool:
        """Records a trial's value at a rung. A rung that it passed before a restart is not judged again."""
        if epoch in self._memory.get_trial(number).intermediate_values:
            return False
        self._touched.setdefault(number, None)
        self.open[number].report(value, epoch)
        with self._showing(lambda: self._memory.latest(RIVALS)):
            return self.open[number].should_prune()

    def finish(
        self, number: int, state: TrialState, values: list[float] | None, excess: dict[str, float], outcome: dict
    ) -> None:
        trial = self.open[number]
        for name, value in excess.items():
            if name not in self._memory.get_trial(number).constraints:
                trial.set_constraint(name, value)
        trial.set_user_attr("outcome", outcome)
        with self._showing(self._past):
            self._working.tell(trial, values, state)
        del self.open[number]
        self._history.add(self._memory.get_trial(number), outcome.get("diverged", False))
        self._touched[number] = None

    def save(self) -> None:
        storage, study_id = self._study.storage, self._study.study_id
        for key, value in self._memory.get_study_system_attrs(0).items():
            if self._sampler_state.get(key) != value:
                storage.set_study_system_attr(study_id, key, value)
                self._sampler_state[key] = value
        self._unsynced |= bool(self._touched)
        for number in sorted(self._touched):
            trial = self._memory.get_trial(number)
            self._save_trial(trial, trial.state if trial.state.is_finished() else self._touched[number])
            del self._touched[number]
            if trial.state.is_finished():
                del self._saved[number], trial.user_attrs["outcome"]  # curves need not stay in memory

    def sync(self) -> None:
        if self._unsynced:
            sync(self._study.storage)
            self._unsynced = False

    def _save_trial(self, trial: FrozenTrial, state: TrialState | None) -> None:
        storage, entries = self._study.storage, _entries(trial)
        if trial.number not in self._saved:
            trial_id = storage.create_new_trial(self._study.study_id, trial)
            self._saved[trial.number] = _Saved(trial_id, trial.state, entries)
            if storage.get_trial_number_from_id(trial_id) != trial.number:
                raise StudyFailed("another program added trials while the study ran. Run it again to go on")
            if trial.state.is_finished():
                return
        saved = self._saved[trial.number]
        for (part, key), value in entries.items():
            if (part, key) in saved.entries and (part, key) != ("user_attrs", "outcome"):
                continue
            if part == "params":
                distribution = trial.distributions[key]
                storage.set_trial_param(saved.trial_id, key, distribution.to_internal_repr(value), distribution)
            else:
                getattr(storage, f"set_trial_{part[:-1]}")(saved.trial_id, key, value)
        if state is not None and state != saved.state:  # last, because a finished trial takes no more writes
            storage.set_trial_state_values(saved.trial_id, state, trial.values)
            saved.state = state
        saved.entries = entries

    def _past(self) -> list[FrozenTrial]:
        newest = [trial for trial in self._memory.latest(1) if not trial.state.is_finished()]
        return self._history.shown([*map(self._memory.get_trial, self.open), *newest])

    @contextmanager
    def _showing(self, view: Callable[[], list[FrozenTrial]]) -> Iterator[None]:
        self._memory.view = view
        try:
            yield
        finally:
            self._memory.view = None

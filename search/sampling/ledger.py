"""The coordinator's copy of the Optuna study, and the only code that writes trials to the storage.

Optuna's samplers and pruners work on a study in memory. `save` then writes what they changed in as few operations as
it can, a new trial in one: against a database, a plain `study.ask()` costs a round trip per parameter.
"""

import copy
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, BruteForceSampler, GridSampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from paceline.search.sampling import algorithms
from paceline.search.sampling.guided import ForecastPruner, Guide, GuidedSampler
from paceline.search.sampling.history import History
from paceline.search.sampling.untried import Unrepeated, Untried
from paceline.search.spec import domains
from paceline.search.spec.space import Space, flattened
from paceline.search.storage.record import finite
from paceline.search.storage.trials import at_rungs
from paceline.search.storage.writing import Change, Entries, entries, write
from paceline.search.studies import Study

RIVALS = 256  # a trial is pruned against this many of the latest that reached its rung
POINTS = 100  # about the most of a curve that Optuna's own plots get, since a journal takes a line for each


class _Memory(InMemoryStorage):
    view: Callable[[], list[FrozenTrial]] | None = None  # stands in for all trials while it is set

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if self.view is None or states == (TrialState.WAITING,):
            return super().get_all_trials(study_id, deepcopy, states)
        trials = [trial for trial in self.view() if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials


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
    entries: Entries


@dataclass
class OpenTrial:
    """One that has started and not ended."""

    trial: optuna.Trial
    curve: list[dict[str, float]] = field(default_factory=list)  # as its worker has reported it
    pace: float | None = None  # seconds an epoch


class Ledger:
    """Owns the state of every trial. An open one is in either `waiting` or `running`, and the storage follows that."""

    def __init__(self, study: Study, space: Space, sampler: BaseSampler | None, pruner: BasePruner | None) -> None:
        """A `sampler` or a `pruner` replaces the spec's."""
        self._study, self._space, self._memory = study, space, _Memory()
        storage, spec = study.storage, space.spec
        self._memory.create_new_study(storage.get_study_directions(study.study_id), study.name)
        stored_trials = storage.get_all_trials(study.study_id, deepcopy=False)
        self._untried = Untried(space)
        guide = Guide(space, self._untried)
        if sampler and stored_trials:
            sampler.reseed_rng()
        sampler = sampler or algorithms.make_sampler(guide, len(stored_trials))
        signs = [spec.sign(name) for name in spec.objective]
        self._history, self._evidence = History(sampler, signs), History(None, signs)
        self.guided = isinstance(sampler, GuidedSampler)
        self._repeats = study.record().allows_repeats
        if not (self._repeats or space.open or isinstance(sampler, BruteForceSampler | GridSampler)):
            sampler = Unrepeated(sampler, space, self._untried, spec.seed + len(stored_trials))
        self._working = _WorkingStudy(study.name, self._memory, sampler, pruner or algorithms.make_pruner(guide))
        self._sampler_state = dict(storage.get_study_system_attrs(study.study_id))
        for key, value in self._sampler_state.items():
            self._memory.set_study_system_attr(0, key, value)

        self._saved: dict[int, _Saved] = {}
        self._touched: set[int] = set()  # since the last save
        self._outcomes: dict[int, dict] = {}  # until they are saved: curves need not stay in memory
        self._rivals: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)  # numbers, by epoch
        self.waiting: dict[int, OpenTrial] = {}  # for a worker, by number, in order
        self.running: dict[int, OpenTrial] = {}
        self.started = 0
        self._unsynced = False
        for stored in stored_trials:
            self._restore(stored)

    @property
    def exhausted(self) -> bool:
        return self._working.exhausted or (self._untried.used_up and not self._repeats)

    def _restore(self, stored: FrozenTrial) -> None:
        trial = copy.copy(stored)
        trial.user_attrs = {key: value for key, value in stored.user_attrs.items() if key != "outcome"}
        trial.intermediate_values = at_rungs(stored)
        if stored.state == TrialState.PRUNED and trial.intermediate_values:  # as Optuna set it in memory
            last = trial.intermediate_values[max(trial.intermediate_values)]
            trial.values = None if math.isnan(last) else [last]
        self._space.learn(stored)
        if not self._space.open:  # ranges may have been widened since, and samplers learn only from trials with theirs
            trial.distributions = {n: self._space.distributions.get(n, d) for n, d in stored.distributions.items()}
        interrupted = not stored.state.is_finished() and "seed" in stored.user_attrs
        if interrupted:
            trial.state = TrialState.RUNNING
        number = self._memory.create_new_trial(0, trial)
        self._compete(number, trial.intermediate_values)
        self.started += trial.state != TrialState.WAITING  # one enqueued through Optuna itself has yet to start
        if "seed" in stored.user_attrs:
            self._untried.take(stored.params)
        if stored.state.is_finished():
            self._learn(number, stored.user_attrs.get("outcome", {}))
            return
        trial_id = self._study.storage.get_trial_id_from_study_id_trial_number(self._study.study_id, number)
        self._saved[number] = _Saved(trial_id, stored.state, entries(trial))
        if interrupted:
            self.waiting[number] = OpenTrial(optuna.Trial(self._working, number))
            self._touched.add(number)

    def start(self, fixed: dict[str, Any] | None, attrs: Callable[[int], dict[str, Any]]) -> optuna.Trial:
        """A new trial with its parameters drawn, but for those in `fixed`. `attrs` takes its number."""
        if fixed is not None:
            self._working.enqueue_trial(flattened(fixed))
        with self._showing(self._past):
            trial = self._working.ask()
            self.running[trial.number] = OpenTrial(trial)
            self._untried.take(self._space.draw(trial))
        for key, value in attrs(trial.number).items():
            trial.set_user_attr(key, value)
        self.started += 1
        self._touched.add(trial.number)
        return trial

    def offer(self, number: int) -> dict[str, tuple[BaseDistribution, Any]]:
        """What `suggest` would answer, as far as the sampler can say before it is asked. It saves a worker the trip."""
        trial = self.running[number].trial
        with self._showing(self._past):
            values, searched = trial.relative_params, trial.relative_search_space or {}
        fixed = self._memory.get_trial(number).system_attrs.get("fixed_params", {})
        joint = {
            name: (searched[name], value)
            for name, value in values.items()
            if name not in fixed and domains.contains(searched[name], value)
        }
        self._untried.take(values)
        return joint | {name: (domain, trial.params[name]) for name, domain in trial.distributions.items()}

    def suggest(self, number: int, name: str, domain: BaseDistribution) -> Any:
        """For a trial that names its own parameters. Raises `ValueError` where Optuna would."""
        with self._showing(self._past):
            value = domains.suggest(self.running[number].trial, name, domain)
        if self._space.distributions.get(name) != domain:
            self._space.learn(self._memory.get_trial(number))
        self._touched.add(number)
        return value

    def trials(self, first: int) -> list[FrozenTrial]:
        return self._memory.get_all_trials(0, deepcopy=False)[first:]

    def stop(self) -> None:
        self._working.stop()

    def has_tried(self, point: dict[str, Any]) -> bool:
        return not self._repeats and flattened(point) not in self._untried

    def resume(self) -> optuna.Trial:
        """The trial that has waited longest."""
        number = next(iter(self.waiting))
        self.running[number] = self.waiting.pop(number)
        self._touched.add(number)
        return self.running[number].trial

    def suspend(self, number: int) -> None:
        """It keeps its number, its rungs and its checkpoint."""
        self.waiting[number] = OpenTrial(self.running.pop(number).trial)
        self._touched.add(number)

    def prunes(self, number: int, epoch: int, value: float) -> bool:
        """Records a trial's value at a rung. A rung that it passed before a restart is not judged again."""
        return self.record(number, epoch, value) and self.should_prune(number, epoch)

    def record(self, number: int, epoch: int, value: float) -> bool:
        """Returns whether the trial had yet to get that far."""
        if epoch in self._memory.get_trial(number).intermediate_values:
            return False
        self._touched.add(number)
        self.running[number].trial.report(value, epoch)
        self._compete(number, [epoch])
        return True

    def should_prune(self, number: int, epoch: int) -> bool:
        self._touched.add(number)
        with self._showing(lambda: self._rivals_at(epoch)):
            return self.running[number].trial.should_prune()

    def finish(
        self, number: int, state: TrialState, values: list[float] | None, excess: dict[str, float], outcome: dict
    ) -> None:
        trial = self.running[number].trial
        for name, value in excess.items():
            if name not in self._memory.get_trial(number).constraints:
                trial.set_constraint(name, value)
        with self._showing(self._past):
            self._working.tell(trial, values, state)
        del self.running[number]
        self._outcomes[number] = outcome
        if state == TrialState.COMPLETE:  # the median pruner looks at no others
            self._compete(number, self._memory.get_trial(number).intermediate_values)
        if self._space.spec.train:
            self._space.learn(self._memory.get_trial(number))
            self._untried.take(trial.params)
        self._learn(number, outcome)
        self._touched.add(number)

    def save(self) -> None:
        storage, study_id = self._study.storage, self._study.study_id
        for key, value in self._memory.get_study_system_attrs(0).items():
            if self._sampler_state.get(key) != value:
                storage.set_study_system_attr(study_id, key, value)
                self._sampler_state[key] = value
        self._unsynced |= bool(self._touched)
        for change, trial_id in write(storage, study_id, list(map(self._change, sorted(self._touched)))):
            trial = change.trial
            self._touched.remove(trial.number)
            self._saved[trial.number] = _Saved(trial_id, trial.state, entries(trial))
            if trial.state.is_finished():
                del self._saved[trial.number], self._outcomes[trial.number]

    def sync(self) -> None:
        if self._unsynced:
            self._study.sync()
            self._unsynced = False

    def _change(self, number: int) -> Change:
        trial, saved = copy.copy(self._memory.get_trial(number)), self._saved.get(number)
        redrawn = trial.state.is_finished() and not self._space.spec.train
        if trial.state.is_finished():
            outcome = self._outcomes[number]
            trial.user_attrs = trial.user_attrs | {
                "outcome": outcome | (self._redraw(trial, outcome) if redrawn else {})
            }
        else:
            trial.state = TrialState.RUNNING if number in self.running else TrialState.WAITING
        if saved is None:
            return Change(trial, None, entries(trial), moved=True)
        kept = {name for name in saved.entries if not (redrawn and name[0] == "intermediate_values")}
        lacking = {name: value for name, value in entries(trial).items() if name not in kept}
        return Change(trial, saved.trial_id, lacking, trial.state != saved.state, redrawn)

    def _redraw(self, trial: FrozenTrial, outcome: dict) -> dict[str, Any]:
        """Gives Optuna the curve that users see, and returns what the pruner saw instead, to be kept beside it."""
        rungs, curve = trial.intermediate_values, outcome.get("curve", {}).get(self._space.spec.objective[0], [])
        stride, marked = math.ceil(len(curve) / POINTS), {1, len(curve), outcome.get("best_epoch"), *rungs}
        trial.intermediate_values = {
            epoch: value
            for epoch, value in enumerate(curve, 1)
            if value is not None and (epoch % stride == 0 or epoch in marked)
        }
        if trial.state == TrialState.PRUNED and trial.values and curve and curve[-1] is not None:
            trial.values = [curve[-1]]
        return {"rungs": [[epoch, finite(value)] for epoch, value in rungs.items()]}

    def _compete(self, number: int, epochs: Iterable[int]) -> None:
        """Rivals are kept by rung: with hundreds of trials at once, none of the newest has reached a late one."""
        for rung in set(map(self._rung, epochs)):
            rivals = self._rivals[rung]
            rivals[number] = None
            rivals.move_to_end(number)
            if len(rivals) > RIVALS:
                rivals.popitem(last=False)

    def _rung(self, epoch: int) -> int:
        """The trials of a training function need have no step in common, so all are each other's rivals."""
        return 0 if self._space.spec.train else epoch

    def _learn(self, number: int, outcome: dict) -> None:
        trial = self._memory.get_trial(number)
        if outcome.get("skipped") or outcome.get("curve"):
            self._untried.note(trial.params, built=not outcome.get("skipped"))
        for history in (self._history, self._evidence):
            history.add(trial, bool(outcome.get("diverged") or outcome.get("skipped")))

    def _open(self) -> list[FrozenTrial]:
        return [*map(self._memory.get_trial, sorted([*self.waiting, *self.running]))]

    def _past(self) -> list[FrozenTrial]:
        return self._history.shown(self._open())

    def _rivals_at(self, epoch: int) -> list[FrozenTrial]:
        if isinstance(self._working.pruner, ForecastPruner):
            return self._evidence.shown([trial for trial in self._open() if trial.intermediate_values])
        return [*map(self._memory.get_trial, sorted(self._rivals[self._rung(epoch)]))]

    @contextmanager
    def _showing(self, view: Callable[[], list[FrozenTrial]]) -> Iterator[None]:
        self._memory.view = view
        try:
            yield
        finally:
            self._memory.view = None

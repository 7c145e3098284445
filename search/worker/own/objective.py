"""Calls an Optuna objective with a real `optuna.Trial`, whose sampler, pruner and storage lead to the coordinator."""

import copy
import json
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from paceline.search.worker.own.session import Session

ATTR_BYTES = 64 * 1024  # of a user attribute as JSON. A longer one is cut short
_past: list[FrozenTrial] = []  # the study's first trials, all of which have ended


def call(objective: Callable[[optuna.Trial], Any], session: Session) -> None:
    job, storage = session.job, _Storage(session)
    directions = [StudyDirection.MINIMIZE if sign > 0 else StudyDirection.MAXIMIZE for sign in job.signs.values()]
    trial_id = storage.create_new_trial(storage.create_new_study(directions, job.study))
    trial = _Trial(_Study(job.study, storage, _Sampler(session), _Pruner(session)), trial_id, session)
    output = objective(trial)
    attrs = {name: value for name, value in trial.user_attrs.items() if name in (*job.signs, *job.constrained)}
    session.latest.pop(session.objective, None)  # as in Optuna, a report is no result
    session.note(attrs | dict(session.named(output)))


class _Trial(optuna.Trial):
    def __init__(self, study: optuna.Study, trial_id: int, session: Session) -> None:
        super().__init__(study, trial_id)
        self._session = session

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """A choice that Optuna cannot store, such as a tuple or a class, is stored as text."""
        choices = list(choices)
        labels = [_label(choice) for choice in choices]
        labels = [f"{x} #{n}" if isinstance(x, str) and x in labels[:n] else x for n, x in enumerate(labels)]
        return choices[labels.index(super().suggest_categorical(name, labels))]

    def set_constraint(self, key: str, value: float) -> None:
        super().set_constraint(key, value)
        self._session.tell("constraint", key, self.constraints[key])


class _Study(optuna.Study):
    def stop(self) -> None:
        assert isinstance(self.pruner, _Pruner)
        self.pruner.session.tell("stop")


class _Storage(InMemoryStorage):
    """Holds this one trial."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def get_trial(self, trial_id: int) -> FrozenTrial:
        trial = copy.copy(super().get_trial(trial_id))
        trial.number = self._session.job.number
        return trial

    def set_trial_param(
        self, trial_id: int, param_name: str, param_value_internal: float, distribution: BaseDistribution
    ) -> None:
        super().set_trial_param(trial_id, param_name, param_value_internal, distribution)
        self._session.tell("suggested", param_name, distribution, distribution.to_external_repr(param_value_internal))

    def set_trial_intermediate_value(self, trial_id: int, step: int, intermediate_value: float) -> None:
        self._session.report({self._session.objective: intermediate_value}, step)

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._session.tell("attr", str(key), _storable(value))

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        job = self._session.job
        trials = _past + self._session.ask("trials", len(_past))
        _past[:] = trials[: next((t.number for t in trials if not t.state.is_finished()), len(trials))]
        if job.fixed is not None:  # an objective that skips settings it has seen must train these again
            trials = [t for t in trials if t.params != job.fixed]
        trials = [t for t in trials if states is None or t.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return BaseStorage.get_best_trial(self, study_id)


class _Sampler(optuna.samplers.RandomSampler):
    def __init__(self, session: Session) -> None:
        super().__init__(session.job.seed)
        self._session = session

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        job = self._session.job
        if job.fixed is None:
            offered, value = job.offer.get(param_name, (None, None))
            same = offered == param_distribution
            return value if same else self._session.ask("suggest", param_name, param_distribution)
        if param_name in job.fixed:
            return job.fixed[param_name]
        return super().sample_independent(study, trial, param_name, param_distribution)


class _Pruner(optuna.pruners.BasePruner):
    def __init__(self, session: Session) -> None:
        self.session = session

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return self.session.should_prune()


def _label(choice: Any) -> Any:
    if type(choice) in (type(None), bool, int, float, str):
        return choice
    plain = getattr(choice, "__name__", None) or _storable(choice)
    return json.dumps(plain, sort_keys=True) if isinstance(plain, list | dict) else plain


def _storable(value: Any) -> Any:
    """As JSON would have it, where NaN is null."""

    def plain(part: Any) -> Any:
        return part.tolist() if hasattr(part, "tolist") else re.sub(r" at 0x[0-9a-f]+", "", repr(part))

    try:
        text = json.dumps(value, default=plain)
    except TypeError, ValueError:  # for its keys, or because it holds itself
        text = json.dumps(repr(value))
    return json.loads(text, parse_constant=lambda _: None) if len(text) <= ATTR_BYTES else f"{text:.{ATTR_BYTES}} ..."

"""Searches on recorded learning curves: by paceline's real coordinator, by stock Tune, and by Optuna.

A trial gets the whole curve of the recorded setting that is nearest to its own, of those that its search has yet to
use. Nothing is interpolated.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna
from pydantic import create_model

from paceline.models.home import data_dir
from paceline.models.model import Model
from paceline.models.params import Params
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import MAX_TRIALS, Budget, StudySpec
from paceline.search.stages.coordinator import Coordinator
from tests.benchmarks import recording
from tests.benchmarks.simulated import simulated_training, study_in_memory


class _Unbuilt(Model):
    """Takes any spec's parameters, and has no network."""

    name = "replayed"

    def __init__(self, spec):
        own = dict.fromkeys(spec.params.keys() - Params.model_fields.keys(), (float | Any, None))
        self.params = create_model("Replayed", __base__=Params, **own)

    def build(self, params, schema):
        raise NotImplementedError

    def size(self, params, schema):
        return 1


class Task:
    """`curves` is by setting, seed and epoch. A search sees one of the seeds, and the next confirms its leaders."""

    def __init__(self, spec, settings, curves):
        self.spec, self.settings, self.curves, self.epochs = spec, settings, curves, spec.params["epochs"]
        self.model, self._points = _Unbuilt(spec), np.array([recording.to_unit(spec, values) for values in settings])
        losses = np.array([[[row["val_loss"] for row in curve] for curve in seeds] for seeds in curves])
        self.best = np.where(np.isfinite(losses).all(2), losses.min(2), np.inf)

    def lookup(self, seed):
        """For one search: a function from a trial's values to its recorded setting, and one from that to its curve."""
        used, given = np.zeros(len(self._points)), {}

        def setting(values):
            point = recording.to_unit(self.spec, values)
            if point.tobytes() not in given:
                nearest = given[point.tobytes()] = int((np.square(self._points - point).sum(1) + 50 * used).argmin())
                used[nearest] += 1
            return given[point.tobytes()]

        return setting, lambda values: self.curves[setting(values)][seed % self.best.shape[1]]

    def confirmed(self, finishes, epochs, seed):
        """The loss under a fresh seed of the best of the four leaders, after that many epochs of searching."""
        own, fresh = (self.best[:, number % self.best.shape[1]] for number in (seed, seed + 1))
        leaders = sorted({finish.setting for finish in finishes if finish.spent <= epochs}, key=own.__getitem__)[:4]
        return min([np.median(fresh), *fresh[leaders]])


@cache
def task(name):
    """One of `recording.TASKS`, or `taskset-N` for the Nth file of TaskSet in the data folder."""
    if name in recording.TASKS:
        rows = recording.recorded(name)
        return Task(recording.task_spec(name), [row["values"] for row in rows], [row["curves"] for row in rows])
    stored = np.load(sorted((data_dir() / "curves").glob("*.npz"))[int(name.removeprefix("taskset-"))])
    columns = dict(zip(stored["names"].tolist(), stored["settings"].T.tolist(), strict=True))
    ranges = {name: {"low": min(v), "high": max(v), "log": "beta" not in name} for name, v in columns.items()}
    losses = stored["validation"][:, 1:].tolist()
    spec = StudySpec(name=name, data="digits", params=ranges | {"epochs": len(losses[0])}, confirm=None)
    settings = [dict(zip(columns, row, strict=True)) for row in stored["settings"].tolist()]
    return Task(spec, settings, [[[{"train_loss": 1.0, "val_loss": loss} for loss in curve]] for curve in losses])


@dataclass(frozen=True)
class Finish:
    """A trial that was not pruned."""

    spent: int  # the study's epochs by then
    setting: int


def paceline(task, seed, slots, trials=MAX_TRIALS, first=(), sampler=None, **changes):
    """Yields the epochs spent, the settings that started and the trials that finished, after each round."""
    spec = task.spec.model_copy(update={"seed": seed, "budget": Budget(trials=trials)} | changes)
    study, (setting_of, curve_of) = study_in_memory(spec), task.lookup(seed)
    study.set("warm_start", list(first))
    coordinator = Coordinator(study, Space(spec, task.model), sampler)
    training = simulated_training(spec, slots, lambda values, _: curve_of(values), task.model)
    settings = {}
    while not coordinator.done:
        request = training.request("worker")
        reply = coordinator.exchange(request)
        training.apply(reply)
        started = {assignment.key: setting_of(assignment.values) for assignment in reply.assignments}
        settings |= started
        ended = [Finish(coordinator.epochs, settings[r.key]) for r in request.reports if r.end == "complete"]
        yield coordinator.epochs, [*started.values()], ended
        if not training.urgent:  # else it has just learnt its cohort's size, and asks again
            training.train_epoch()


def stock_tune(task, seed, slots, grace=None):
    """The same for Tune's own searcher and, given a `grace`, its scheduler, called as its controller calls them."""
    from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
    from ray.tune.search.optuna import OptunaSearch

    numbers, running, spent, goal = itertools.count(), {}, 0, {"metric": "val_loss", "mode": "min"}
    searcher = OptunaSearch(Space(task.spec, task.model).distributions, seed=seed, **goal)
    scheduler, (setting_of, curve_of) = FIFOScheduler(), task.lookup(seed)
    if grace is not None:
        scheduler = ASHAScheduler(max_t=task.epochs, grace_period=max(round(grace * task.epochs), 1), **goal)
    while True:
        for name in map(str, itertools.islice(numbers, slots - len(running))):
            values = searcher.suggest(name)
            running[name] = setting_of(values), enumerate(curve_of(values), 1)
            scheduler.on_trial_add(None, SimpleNamespace(trial_id=name))
        spent, finishes = spent + slots, []
        for name, (setting, curve) in list(running.items()):
            epoch, row = next(curve)
            result = {
                "val_loss": row["val_loss"] if math.isfinite(row["val_loss"]) else 1e30,
                "training_iteration": epoch,
            }
            verdict = scheduler.on_trial_result(None, SimpleNamespace(trial_id=name), result)
            if verdict == scheduler.STOP or epoch == task.epochs or result["val_loss"] == 1e30:
                searcher.on_trial_complete(name, result)
                del running[name]
                finishes += [Finish(spent, setting)] * (epoch == task.epochs)
            else:
                searcher.on_trial_result(name, result)
        yield spent, [], finishes


def optuna_hyperband(task, seed, slots):
    """One trial at a time, which suits TPE best."""
    pruner = optuna.pruners.HyperbandPruner(max_resource=task.epochs)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner, study_name=str(seed))
    distributions, spent = Space(task.spec, task.model).distributions, 0
    setting_of, curve_of = task.lookup(seed)
    while True:
        trial, losses = study.ask(distributions), []
        for row in curve_of(trial.params):
            losses.append(row["val_loss"])
            trial.report(losses[-1], len(losses))
            if not math.isfinite(losses[-1]) or trial.should_prune():
                break
        spent, whole = spent + len(losses), len(losses) == task.epochs and math.isfinite(losses[-1])
        study.tell(trial, *((min(losses), None) if whole else (None, optuna.trial.TrialState.PRUNED)))
        yield spent, [], [Finish(spent, setting_of(trial.params))] * whole


def within(rounds, epochs):
    """The trials that finished before the study had spent more than this."""
    return [finish for _, _, some in itertools.takewhile(lambda turn: turn[0] <= epochs, rounds) for finish in some]

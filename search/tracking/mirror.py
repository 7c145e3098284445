"""Brings MLflow level with a study, from whatever state either is in."""

import math
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from uuid import uuid4

from filelock import FileLock
from mlflow import MlflowClient

from paceline.models.home import home
from paceline.search.results.summary import summarise
from paceline.search.storage.scratch import scratch_folder
from paceline.search.storage.trials import Trial
from paceline.search.studies import Study, UnknownStudy
from paceline.search.tracking import records, winner
from paceline.search.tracking.client import connect, settle
from paceline.search.tracking.links import note, save_run_ids, tracking_uri
from paceline.search.tracking.runs import PARENT, Runs

ROUND = 2.0  # seconds of writing after which the study is read again
CURVE_PAUSE = 4.0  # seconds between two batches of a running trial's curves
FILES_PAUSE = 30.0  # seconds after the artifact store has failed


class Mirror:
    def __init__(self, study: Study, in_doubt: bool = False) -> None:
        self._study, self._identity = study, study.record().identity.id
        self._token = uuid4().hex.encode()
        self._runs: Runs | None = None
        self._registered: set[tuple[str, str]] = set()  # results, each with the study's run at the time
        self._files_paused = 0.0  # until then
        # Whether a request that failed, or a mirror that died, may still add a run that the index lacks.
        self._in_doubt = in_doubt

    @cached_property
    def _client(self) -> MlflowClient:
        return connect(tracking_uri())

    def update(self, go_on: Callable[[], bool] = lambda: True) -> bool:
        """Does a round of work, asking `go_on` between steps. True if nothing was left to do."""
        if self._study.attrs().get("identity", {}).get("id") != self._identity:  # databases reuse a study's number
            raise UnknownStudy(f"study {self._study.name} was deleted")
        with FileLock(home() / "locks" / f"{self._identity}.mirror"):
            try:
                return self._round(go_on)
            except Exception:
                self._runs, self._in_doubt = None, True
                raise

    def _round(self, go_on: Callable[[], bool]) -> bool:
        folder = self._study.store / "mlflow"
        if folder.get("writer") != self._token:  # another mirror has had a turn
            folder.put("writer", self._token)
            self._in_doubt |= self._runs is not None
            self._runs = None
        fresh = self._runs is None
        runs = self._runs or Runs(self._client, self._study.name, self._identity)
        if fresh and not all(go_on() for _ in runs.read()):
            return False
        self._runs, idle, end = runs, True, time.monotonic() + ROUND
        driven = self._study.status().driven
        for _ in self._steps(runs):
            idle = False
            if not go_on() or time.monotonic() > end:
                break
        if runs.changed:
            save_run_ids(self._study, {number: run.id for number, run in runs.known.items()}, runs.changed)
            runs.changed.clear()
        if idle and not driven and self._in_doubt:
            self._in_doubt = False
            if not fresh:
                self._runs, idle = None, False
        if caught_up := idle and not driven:
            settle(tracking_uri())
        note(self._study, experiment_id=runs.experiment_id, run_id=runs.known[PARENT].id, caught_up=caught_up)
        return idle

    def _steps(self, runs: Runs) -> Iterator[None]:
        """Yields after each change. The most pressing come first."""
        study = self._study
        status, trials = study.status(), study.trials()
        parent = records.of_study(summarise(study, trials), status.beat)
        if PARENT not in runs.known:
            runs.write(PARENT, parent)
            yield
        parent_id = runs.known[PARENT].id
        stale = [t for t in trials if not runs.holds(t.number, t.state, records.trial_stamp(t, parent_id))]
        if not status.driven:  # a stop leaves two seconds, and no run may stay open
            for number, state, ended in [
                (PARENT, parent.state, parent.ended),
                *((t.number, t.state, t.ended) for t in stale),
            ]:
                if number in runs.known and runs.known[number].status == "RUNNING":
                    runs.set_status(number, state, ended)
                    yield
        if not runs.holds(PARENT, parent.state, parent.stamp):
            runs.write(PARENT, parent)
            yield
        spec = study.spec
        undrawn, live = records.settings(spec) if stale else {}, study.live_curves() if status.driven else {}

        def due(trial: Trial) -> float:
            """Ended trials and growing curves take turns. The rest go last, so that a brief trial is written once."""
            if trial.finished or trial.number not in live:
                return trial.ended or math.inf
            extended = runs.known[trial.number].extended if trial.number in runs.known else 0
            return max(extended + CURVE_PAUSE, trial.started or 0)

        growing = [t for t in trials if t.number in live and t.state == "running" and due(t) <= time.time()]
        for trial in sorted({trial.number: trial for trial in stale + growing}.values(), key=due):
            if not runs.holds(trial.number, trial.state, records.trial_stamp(trial, parent_id)):
                runs.write(trial.number, records.of_trial(trial, undrawn, parent_id, "seed" in spec.params))
                yield
            curve = trial.state == "running" and live.get(trial.number)
            if curve and runs.extend(trial.number, records.points(trial, curve)):
                yield
        # Files go last, since the artifact store can fail by itself. While the study runs, that holds nothing up.
        if status.driven and time.monotonic() < self._files_paused:
            return
        try:
            yield from self._files(runs, parent, trials)
        except Exception:
            if not status.driven:
                raise
            self._files_paused = time.monotonic() + FILES_PAUSE

    def _files(self, runs: Runs, parent: records.Record, trials: list[Trial]) -> Iterator[None]:
        study, run = self._study, runs.known[PARENT]
        if run.files != parent.stamp:
            runs.write_files(parent)
            yield
        folders = {name.partition("/")[0] for name in (study.store / "trials").names()}
        for trial in trials:
            own = runs.known[trial.number]
            if trial.finished and own.files != own.stamp and str(trial.number) in folders:
                with scratch_folder() as scratch:
                    (study.store / "trials" / str(trial.number)).download(scratch)
                    runs.write_folder(trial.number, scratch)
                yield
        if (result := study.record().result) and result.model:
            key = records.digest([self._identity, study.attrs()["result"]])
            if (key, run.id) not in self._registered:
                note(study, model=winner.register(self._client, study, result, key, run.id))
                self._registered.add((key, run.id))
                yield
        if parent.state == "finished" and run.plots != parent.stamp:
            runs.write_plots(_page(study))
            yield


def _page(study: Study) -> str:
    """All plots on one page with one copy of Plotly's script, since MLflow shows a page apart from any other file."""
    from paceline.search import plots

    figures = [drawn for kind in plots.KINDS if (drawn := plots.figure(study, kind)) is not None]
    parts = [
        drawn.to_html(full_html=False, include_plotlyjs=not index, default_height=440, config={"displaylogo": False})
        for index, drawn in enumerate(figures)
    ]
    return f'<!doctype html><meta charset="utf-8"><title>Plots</title>{"".join(parts) or "No trial has a score."}'

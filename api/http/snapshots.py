"""What the routes read: each study as it was at most half a second ago. All of it can be made again from storage."""

import asyncio
import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from paceline.api.http.problems import readable
from paceline.api.http.recent import Recent
from paceline.api.http.schemas import ServedSummary
from paceline.api.http.table import ordered, row
from paceline.api.http.uploads import data_name
from paceline.models.errors import InputError
from paceline.search import plots
from paceline.search.results.summary import summarise
from paceline.search.spec.study_spec import NAME
from paceline.search.storage.file_store import Store
from paceline.search.storage.record import MirrorState
from paceline.search.storage.trials import Trial
from paceline.search.studies import Curve, Studies, Study, UnknownStudy

LIFE = 0.5  # seconds
PLOT_SHARE = 0.05  # of a core, at most, goes into redrawing one plot of a running study


class Snapshot:
    def __init__(self, study: Study, mlflow_url: str | None, last: Snapshot | None) -> None:
        self.study, self._mlflow_url = study, mlflow_url
        self._rows: dict[int, str] = last._rows if last and last.study is study else {}  # of trials that have ended
        while True:  # so that a study which ends between these reads is not shown as ended without its last trials
            self.record, state = study.record(), study.status().state
            self.trials = study.trials()
            summary = summarise(study, self.trials)
            if summary.state == state:
                break
        self.active = state in ("queued", "running")
        messages = {"reason": summary.reason and readable(summary.reason), "notes": [*map(readable, summary.notes)]}
        self.summary = ServedSummary(
            **dict(summary) | messages,
            data_name=data_name(Store(study.store.root), study.spec),
            mlflow_url=self.run_url((summary.mlflow or MirrorState()).run_id),
        )
        self.body = json.dumps(self.summary.model_dump()).encode()
        self.select = lru_cache(16)(partial(_select, self.trials))

    @cached_property
    def _live_curves(self) -> dict[int, Curve]:
        return self.study.live_curves()

    def curve(self, trial: Trial) -> Curve:
        return trial.curve if trial.finished else self._live_curves.get(trial.number, {})

    def row_json(self, trial: Trial) -> str:
        if not trial.finished:
            return json.dumps(row(trial))
        if trial.number not in self._rows:
            self._rows[trial.number] = json.dumps(row(trial))
        return self._rows[trial.number]

    def run_url(self, run_id: str | None) -> str | None:
        mirror = self.record.mlflow or MirrorState()
        if not (self._mlflow_url and run_id and mirror.experiment_id):
            return None
        return f"{self._mlflow_url}/#/experiments/{mirror.experiment_id}/runs/{run_id}"


def _select(trials: list[Trial], sort: str, state: str | None) -> list[Trial]:
    return ordered([trial for trial in trials if trial.state == state] if state else trials, sort)


class Snapshots:
    def __init__(self, studies: Studies, mlflow_url: str | None) -> None:
        self._studies, self._mlflow_url = studies, mlflow_url
        self._recent: dict[str, Recent[Snapshot]] = {}
        self._plots: dict[str, dict[str, Recent[tuple[Any, bytes]]]] = {}

    async def get(self, name: str, *, fresh: bool = False) -> Snapshot:
        if name not in self._recent:
            if not re.fullmatch(NAME, name):
                raise UnknownStudy(f"no study is named {name!r:.80}")
            self._recent[name] = Recent(partial(self._take, name), lambda _: LIFE)
        try:
            return await self._recent[name].get(fresh=fresh)
        except UnknownStudy:
            self.forget(name)
            raise

    async def all(self) -> list[Snapshot]:
        """Newest first."""
        found = []
        for study in reversed(await asyncio.to_thread(self._studies.all)):
            with suppress(InputError):  # deleted meanwhile, or of a newer format
                found.append(await self.get(study.name))
        return found

    async def plot(self, name: str, kind: str) -> bytes:
        """A plotly figure as JSON, or null while there is nothing to draw."""
        snapshot, drawn = await self.get(name), self._plots.setdefault(name, {})
        if kind not in drawn:
            drawn[kind] = Recent(partial(self._draw, name, kind), lambda cost: cost / PLOT_SHARE)
        return (await drawn[kind].get(fresh=not snapshot.active))[1]

    def forget(self, name: str) -> None:
        self._recent.pop(name, None)
        self._plots.pop(name, None)

    def _take(self, name: str, last: Snapshot | None) -> Snapshot:
        study = self._studies.get(name)
        # Trials change only under a driver, which also changes the attributes.
        if last and not last.active and last.record == study.record():
            return last
        return Snapshot(study, self._mlflow_url, last)

    def _draw(self, name: str, kind: str, last: tuple[Any, bytes] | None) -> tuple[Any, bytes]:
        study = self._studies.get(name)
        record, trials = study.record(), study.trials()
        steps = sum(trial.finished + (kind == "curves") * trial.epochs for trial in trials)
        shown = record.identity, record.result, len(trials), steps
        if last and last[0] == shown:
            return last
        return shown, json.dumps(plots.drawing(study, kind, trials)).encode()

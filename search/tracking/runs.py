"""A study's experiment in MLflow, with one run for the study and one for each trial."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from paceline.search.tracking.client import artifact_location
from paceline.search.tracking.records import FILES, PLOTS, STAMP, STATUS, STUDY, TRIAL, Record, milliseconds

PARENT = -1  # the number under which the study's own run is kept
PAGE = 200  # runs that a busy server can list well within the time limit of a request
BATCH = 750  # metrics that fit one request beside the parameters and tags


@dataclass
class Run:
    id: str
    status: str
    artifacts: str  # their address
    stamp: str | None = None
    files: str | None = None  # the stamp of the study or the trial that its files show
    plots: str | None = None  # and its plots
    points: set[tuple[str, int, str]] | None = None  # on an open trial's curves, where known: metric, step and value
    extended: float = 0.0  # Unix time at which its curves were last brought level


class Runs:
    """An index of the runs, by trial number. After any error it must be dropped: the request may yet have arrived."""

    def __init__(self, client: MlflowClient, name: str, identity: str) -> None:
        self._client, self._identity = client, identity
        self.experiment_id = self._find_experiment(name)
        self.known: dict[int, Run] = {}
        self.changed: set[int] = set()  # trials whose run was found or made, until the caller clears it

    def _find_experiment(self, name: str) -> str:
        if found := self._client.search_experiments(filter_string=f"tags.`{STUDY}` = '{self._identity}'"):
            return found[0].experiment_id
        # The name may belong to an earlier study, to somebody else, or to a deleted experiment, which keeps it.
        names = itertools.chain([name, self._identity], (f"{self._identity}-{n}" for n in itertools.count(2)))
        free = next(name for name in names if self._client.get_experiment_by_name(name) is None)
        location = artifact_location(self._client.tracking_uri, self._identity)
        tags = {STUDY: self._identity, "mlflow.experimentKind": "custom_model_development"}  # else the UI shows traces
        return self._client.create_experiment(free, location, tags)

    def read(self) -> Iterator[None]:
        """Fills the index, a page at a time, and deletes any second run that a late request made for a trial."""
        found: dict[int, dict[str, Run]] = {}
        token = None
        while True:
            page = self._client.search_runs([self.experiment_id], max_results=PAGE, page_token=token)
            for run in page:
                if run.data.tags.get(STUDY) == self._identity:
                    info, (stamp, files, plots) = run.info, map(run.data.tags.get, (STAMP, FILES, PLOTS))
                    entry = Run(info.run_id, info.status, info.artifact_uri, stamp, files, plots)
                    found.setdefault(int(run.data.tags.get(TRIAL, PARENT)), {})[entry.id] = entry
            yield
            if not (token := page.token):
                break
        for number, runs in found.items():
            self.known[number], *extra = sorted(runs.values(), key=lambda run: (run.stamp is None, run.id))
            for entry in extra:
                self._client.delete_run(entry.id)
        self.changed |= self.known.keys() - {PARENT}

    def holds(self, number: int, state: str, stamp: str) -> bool:
        run = self.known.get(number)
        return run is not None and (run.status, run.stamp) == (STATUS[state], stamp)

    def set_status(self, number: int, state: str, ended: float | None) -> None:
        run = self.known[number]
        if run.status != STATUS[state]:
            if STATUS[state] == "RUNNING":
                self._client.update_run(run.id, "RUNNING")
            else:
                self._client.set_terminated(run.id, STATUS[state], milliseconds(ended))
            run.status = STATUS[state]

    def write(self, number: int, record: Record) -> None:
        """Safe to repeat, and to cut short anywhere."""
        client = self._client
        if number not in self.known:
            tags = record.tags | {STUDY: self._identity, "mlflow.source.name": "paceline"}
            info = client.create_run(self.experiment_id, milliseconds(record.started), tags, record.name).info
            self.known[number] = Run(info.run_id, info.status, info.artifact_uri, points=set())
            self.changed |= {number} - {PARENT}
        self.set_status(number, record.state, record.ended)
        run = self.known[number]
        if run.stamp != record.stamp:
            # MLflow keeps a metric once if it is sent again with the same time, as the study's own are.
            metrics = record.metrics if number == PARENT else self._unsent(run, record.metrics)
            try:
                self._log(run.id, record, metrics, record.params)
            except MlflowException as error:
                if error.error_code != "INVALID_PARAMETER_VALUE":
                    raise
                # MLflow never lets a parameter change. The run keeps what it has, so that the rest still arrives.
                self._log(run.id, record, metrics, record.params | client.get_run(run.id).data.params)
            run.stamp, run.points = record.stamp, None if record.ended else run.points

    def extend(self, number: int, metrics: list[Metric]) -> bool:
        """Sends the points that a running trial's curves have gained, and returns whether there were any."""
        run = self.known[number]
        run.extended, unsent = time.time(), self._unsent(run, metrics)
        self._client.log_batch(run.id, unsent)
        return bool(unsent)

    def _unsent(self, run: Run, metrics: list[Metric]) -> list[Metric]:
        """They count as sent from now on."""

        def point(metric: Metric) -> tuple[str, int, str]:
            return metric.key, metric.step, repr(float(metric.value))  # NaN must equal NaN

        if not metrics:
            return []
        if run.points is None:
            histories = (self._client.get_metric_history(run.id, key) for key in {metric.key for metric in metrics})
            run.points = {point(metric) for history in histories for metric in history}
        unsent = [metric for metric in metrics if point(metric) not in run.points]
        run.points.update(map(point, unsent))
        return unsent

    def _log(self, run_id: str, record: Record, metrics: list[Metric], values: dict[str, str]) -> None:
        params = [Param(*pair) for pair in values.items()]
        tags = [RunTag(*pair) for pair in (record.tags | {STAMP: record.stamp}).items()]
        self._client.log_batch(run_id, metrics[:-BATCH])
        self._client.log_batch(run_id, params=params[100:])  # a request takes a hundred
        self._client.log_batch(run_id, metrics[-BATCH:], params[:100], tags)

    def write_files(self, record: Record) -> None:
        run = self.known[PARENT]
        for name, content in record.files.items():
            self._client.log_dict(run.id, content, name)
        self._client.set_tag(run.id, FILES, record.stamp)
        run.files = record.stamp

    def write_folder(self, number: int, folder: Path) -> None:
        run = self.known[number]
        get_artifact_repository(run.artifacts, tracking_uri=self._client.tracking_uri).log_artifacts(str(folder))
        self._client.set_tag(run.id, FILES, run.stamp)
        run.files = run.stamp

    def write_plots(self, page: str) -> None:
        run = self.known[PARENT]
        self._client.log_text(run.id, page, "plots.html")
        self._client.set_tag(run.id, PLOTS, run.stamp)
        run.plots = run.stamp

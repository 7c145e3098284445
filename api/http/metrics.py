"""Prometheus metrics: the studies as they are now, and the requests since the service started."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.search.results.summary import Summary
from paceline.search.storage.status import StudyState

_GAUGES = {
    "progress": ("paceline_study_progress_ratio", "Share of the study that is done"),
    "rate": ("paceline_study_epochs_per_second", "Trial-epochs trained a second, lately"),
    "time_left": ("paceline_study_time_left_seconds", "Estimated time to its end"),
    "workers": ("paceline_study_workers", "Workers that it holds"),
}


def request_histogram() -> Histogram:
    return Histogram("paceline_request_seconds", "Time to the first byte", ["route", "status"], registry=None)


class Timed:
    def __init__(self, app: ASGIApp, histogram: Histogram) -> None:
        self._app, self._histogram = app, histogram

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def timed_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", None) or "other"  # never the path, which a client chooses
                self._histogram.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, timed_send)


class Scrape:
    def __init__(self, summaries: Sequence[Summary], requests: Histogram) -> None:
        self._summaries, self._requests = summaries, requests

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        studies = GaugeMetricFamily("paceline_studies", "Studies in each state", labels=["state"])
        states = Counter(summary.state for summary in self._summaries)
        for state in get_args(StudyState):
            studies.add_metric([state], states[state])
        trials = GaugeMetricFamily("paceline_trials", "Trials in each state", labels=["study", "state"])
        best = GaugeMetricFamily("paceline_study_best_value", "First objective of the best trial", labels=["study"])
        gauges = {key: GaugeMetricFamily(*about, labels=["study"]) for key, about in _GAUGES.items()}
        for summary in self._summaries:
            for state, count in summary.counts.items():
                trials.add_metric([summary.name, state], count)
            values = [(gauge, getattr(summary, key)) for key, gauge in gauges.items()]
            for gauge, value in [*values, (best, summary.best.value if summary.best else None)]:
                if value is not None:
                    gauge.add_metric([summary.name], value)
        yield from (studies, trials, best, *gauges.values(), *self._requests.collect())

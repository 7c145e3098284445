"""The Tune Trainable that holds one device for as long as the study runs."""

import logging
import math
import pickle
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.exceptions import RayError

from paceline.models.activity import MONITOR, doing
from paceline.models.home import restore_home
from paceline.models.model import Model
from paceline.search.imports import uncollected
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.file_store import Store
from paceline.search.worker.messages import IDLE_SECONDS, REPORT_SECONDS, Pulse, Request, Unusable
from paceline.search.worker.own.function import Function
from paceline.search.worker.own.training import OwnTraining
from paceline.search.worker.watchdog import Watchdog

if TYPE_CHECKING:  # the driver imports this module, and needs no torch for it
    from paceline.search.worker.training import Training

STEP_SECONDS = 5.0  # Tune hears from a worker this often
PATIENCE = 0.05  # share of an epoch's time to wait for a verdict, which can save a whole epoch


@dataclass(frozen=True)
class Setup:
    """All that a worker is told. The test split is not part of it."""

    spec: StudySpec
    model: Model[Any] | Function
    store: Store
    token: str  # what the driver wrote to the store, to prove that this node shares it
    gpu: bool
    threads: int


def check_store(store: Store, token: str) -> str | None:
    """Why this node cannot use the store, if it cannot."""
    try:
        if store.get("probe") == token.encode():
            return None
        cause = "does not see the driver's files there"
    except OSError as error:
        cause = f"cannot read it ({error})"
    return (
        f"the checkpoint store {store.root} is not shared: node {ray.util.get_node_ip_address()} {cause}. "
        "Set PACELINE_STORE to a volume that every node mounts, or to an s3:// address"
    )


class Worker(tune.Trainable):
    _training: Training | OwnTraining
    _unfit: tuple[type[Exception], ...] = ()  # what says that its GPU cannot be used
    _pending: Any = None  # the request in flight
    _asked = _epoch_seconds = 0.0

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])

    def setup(self, config: dict[str, Any]) -> None:
        restore_home()
        logging.getLogger("ray.tune").setLevel(logging.ERROR)  # its advice on slow set-ups is for short-lived trials
        self._relay = ray.get_actor(config["relay"])
        threading.Thread(target=self._leave, args=[ray.get_runtime_context().current_actor], daemon=True).start()
        self._name = f"{self.trial_id}/{ray.get_runtime_context().get_actor_id()}"
        watchdog = self._watch(config["stall"])
        references: Any = ray.get(self._relay.join.remote())
        with doing("loading"):  # runs a user's source
            setup: Setup = ray.get(references[0])
        watchdog.longest = max(setup.spec.budget.trial_time or math.inf, config["stall"])
        if problem := check_store(setup.store, setup.token):
            self._give_up(problem)
        try:
            if isinstance(setup.model, Function):
                self._training = OwnTraining(setup.spec, setup.model, setup.store, setup.gpu, setup.threads)
                return
            with uncollected():
                from paceline.models.device import gpu_obstacle, prepare
                from paceline.models.training.selection import GpuUnfit
                from paceline.search.worker.training import Training

            if setup.gpu and (obstacle := gpu_obstacle()):
                self._retire(obstacle)
            device, dataset, self._unfit = prepare(setup.gpu, setup.threads), ray.get(references[1]), (GpuUnfit,)
            self._training = Training(setup.spec, setup.model, dataset, device, setup.store, self.trial_id)
        except Exception as error:
            traceback.print_exc()
            self._give_up(f"a worker could not start: {type(error).__name__}: {error}")

    def _watch(self, stall: float) -> Watchdog:
        context = ray.get_runtime_context()
        record = Path(context.get_temp_dir(), context.get_session_name(), "paceline", self.trial_id)
        pulse = partial(Pulse, self._name, pickle.dumps(context.current_actor), context.get_node_id(), record)
        return Watchdog(record, stall, lambda: self._relay.pulse.remote(pulse(getattr(MONITOR.current, "keys", ()))))

    def _leave(self, actor: Any) -> None:
        """Ends this worker when the study ends. Tune would wait up to ten seconds for its epoch."""
        with suppress(RayError):
            ray.get(self._relay.dismissal.options(max_task_retries=-1).remote())
        ray.kill(actor)

    def step(self) -> dict[str, Any]:
        end = time.monotonic() + STEP_SECONDS
        try:
            while time.monotonic() < end:
                self._talk()
                if not self._training.busy:
                    time.sleep(IDLE_SECONDS)
                    continue
                start = time.monotonic()
                self._training.train_epoch()
                self._epoch_seconds = time.monotonic() - start
        except self._unfit as error:
            self._retire(str(error))
        except OSError as error:
            self._give_up(f"{error}. Once that is mended, run the study again to go on")
        return {"busy": self._training.busy}

    def _talk(self) -> None:
        """At most one request is in flight, and training waits for its reply only when it has nothing else to do."""
        training = self._training
        self._receive(0 if training.busy else None)
        urgent = training.urgent or not training.busy
        if not self._pending and (urgent or time.monotonic() - self._asked > REPORT_SECONDS):
            self._send()
            self._receive(None if not training.busy else PATIENCE * self._epoch_seconds * urgent)
            if training.urgent and training.busy and not self._epoch_seconds:  # fill the first cohort before it starts
                training.time_epoch()
                self._send()
                self._receive(None)

    def _send(self) -> None:
        self._pending = self._relay.call.remote(self._training.request(self._name))
        self._asked = time.monotonic()

    def _receive(self, timeout: float | None) -> None:
        if self._pending and ray.wait([self._pending], timeout=timeout)[0]:
            reply, self._pending = ray.get(self._pending), None
            self._training.apply(reply)

    def _retire(self, reason: str) -> None:
        """Waits to be dismissed. If it ended, Tune would start another worker on the same GPU."""
        ray.get(self._relay.call.remote(Unusable(self._name, reason)))

    def _give_up(self, reason: str) -> None:
        """Fails the study, since another worker would fare no better."""
        ray.get(self._relay.call.remote(Request(self._name, [], 0, fatal=reason)))
        raise RuntimeError(reason)

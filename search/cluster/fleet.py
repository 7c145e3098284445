"""A study's workers: Ray Tune places them and replaces the dead. All waiting on Ray happens off the driver's thread."""

import logging
import queue
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray import tune
from ray.exceptions import RayActorError, RayError
from ray.tune.schedulers import FIFOScheduler
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.search.checks.own_problem import OwnProblem
from paceline.search.checks.problem import Problem
from paceline.search.cluster import connection, ray_internals
from paceline.search.cluster.events import Event, EventSource
from paceline.search.cluster.liveness import Liveness
from paceline.search.cluster.nodes import await_node
from paceline.search.cluster.placement import Placement
from paceline.search.errors import StudyFailed
from paceline.search.storage.file_store import Store
from paceline.search.storage.scratch import scratch_folder
from paceline.search.worker.actor import Setup, Worker, check_store
from paceline.search.worker.messages import Lost, Pulse, Reply
from paceline.search.worker.relay import Relay
from paceline.search.worker.watchdog import stall_seconds

TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Optuna's storage holds the results
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",  # and nothing is ever restored from Tune's state
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output prints a banner even at verbose=0
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_MAX_PENDING_TRIALS_PG": "256",
}


class _TuneSettings:
    """In force while any study of this process runs, in whichever order they end."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(connection.environment(TUNE_VARIABLES))
                self._undo.enter_context(ray_internals.with_ready_processes())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_TUNE_SETTINGS = _TuneSettings()


class Fleet(EventSource):
    def __init__(self, problem: Problem | OwnProblem, store: Store) -> None:
        self._problem, self._store = problem, store
        super().__init__()
        self._closing = threading.Event()
        self._dismissing = threading.Event()  # the present workers
        self._relay: Any = None
        self._stall = stall_seconds()
        self._thread = threading.Thread(target=self._run, daemon=True, name="fleet")
        self._thread.start()

    def answer(self, replies: dict[str, Reply]) -> None:
        self._relay.answer.remote(replies)

    def close(self) -> None:
        self._closing.set()
        self._dismissing.set()

    def leave_gpus(self) -> None:
        """Dismisses the workers, and starts others on CPUs."""
        self._dismissing.set()

    def wait(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            with ray_internals.without_autoscaler_notices(), connection.connect() as private:
                spec, cpu_only = self._problem.space.spec, False
                while placement := await_node(spec, private, self._closing, self._events.put, cpu_only):
                    self._tune(placement)
                    self._dismissing, cpu_only = threading.Event(), True
        except Exception as error:
            self._events.put(error)

    def _check_store(self, placement: Placement, token: str) -> None:
        self._store.put("probe", token.encode())
        here, check = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0)(check_store)
        probes = [
            check.options(scheduling_strategy=_on(node["NodeID"])).remote(self._store, token)
            for node in ray.nodes()
            if node["Alive"] and node["NodeID"] != here and placement.holds(node["Resources"])
        ]
        for probe in ray.wait(probes, num_returns=len(probes), timeout=30)[0] if probes else []:
            with suppress(RayError):  # the node left; each worker checks again as it starts
                if problem := ray.get(probe):
                    raise StudyFailed(problem)

    def _tune(self, placement: Placement) -> None:
        space, token = self._problem.space, uuid4().hex
        self._check_store(placement, token)
        here: Any = _on(ray.get_runtime_context().get_node_id())  # the types of `ray.remote` lack this strategy
        problem = self._problem
        code, data = (space.model, problem.dataset) if isinstance(problem, Problem) else (problem.function, None)
        setup = Setup(space.spec, code, self._store, token, placement.gpu, placement.threads)
        references = [ray.put(setup), ray.put(data)]  # each node fetches them once
        relay = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=here)(Relay)
        # Each worker that ever started holds one call open, for its dismissal.
        self._relay = relay.options(name=f"relay-{token}", max_concurrency=100_000).remote()
        liveness = Liveness(self._stall)
        pump = threading.Thread(target=self._pump, args=(references, liveness), daemon=True, name="relay")
        pump.start()
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # it warns of unplaced workers, which are meant
        try:
            with scratch_folder() as folder, _TUNE_SETTINGS:
                tune.Tuner(
                    Worker,
                    param_space={"relay": f"relay-{token}", "resources": placement.resources, "stall": self._stall},
                    tune_config=tune.TuneConfig(
                        num_samples=placement.workers, scheduler=_ReportingScheduler(self._events, liveness)
                    ),
                    run_config=tune.RunConfig(
                        storage_path=str(folder),
                        verbose=0,
                        progress_reporter=tune.CLIReporter(),  # the one for Jupyter would clear the cell's output
                        stop=_DismissingStopper(self._dismissing, self._relay),
                        failure_config=tune.FailureConfig(max_failures=-1),
                        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    ),
                ).fit()
            if not self._dismissing.is_set():
                raise StudyFailed("Ray Tune ended before the study did")
        except Exception as error:
            self._events.put(error)
        # Ray ends the whole process if any thread calls it after it has shut down.
        self._dismissing.wait()
        ray.kill(self._relay)
        pump.join()

    def _pump(self, references: list[Any], liveness: Liveness) -> None:
        taking, last = None, time.monotonic()
        while not self._dismissing.is_set():
            now = time.monotonic()
            liveness.tick(min(now - last, 2))  # any longer, and it was this process that stood still
            taking, last = taking or self._relay.take.remote(), now
            if not ray.wait([taking], timeout=1)[0]:
                continue
            taken, taking = taking, None
            try:
                if (requests := ray.get(taken)) is None:
                    ray.get(self._relay.publish.remote(references))
            except RayActorError:  # it restarts, and so do the workers that were calling it
                self._dismissing.wait(0.2)
                continue
            except RayError as error:
                self._events.put(error)
                return
            for request in requests or ():
                if isinstance(request, Pulse):
                    liveness.hear(request)
                else:
                    self._events.put(request)


class _Unsaved:
    """Tune pickles its stopper and scheduler for a restore that paceline never asks for."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _DismissingStopper(_Unsaved, tune.Stopper):
    def __init__(self, dismissing: threading.Event, relay: Any) -> None:
        self._dismissing, self._relay = dismissing, relay

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if dismissing := self._dismissing.is_set():
            self._relay.dismiss.remote()
        return dismissing


class _ReportingScheduler(_Unsaved, FIFOScheduler):
    """Not a callback: given one, Tune imports MLflow for its usage statistics, which delays the workers by seconds."""

    def __init__(self, events: queue.SimpleQueue[Event], liveness: Liveness) -> None:
        super().__init__()
        self._events, self._liveness = events, liveness

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        # `trial.get_error` reads a copy that Tune makes only when it saves its state.
        report = Path(trial.error_file).read_text(errors="replace") if trial.error_file else ""
        lines = [line.strip() for line in report.splitlines() if line.strip()]
        death, cause = self._liveness.death(trial.trial_id)
        cause = cause or (lines or ["no cause is known"])[-1][:400]
        self._events.put(Lost(trial.trial_id, cause, death.keys, death.fault))


def _on(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)

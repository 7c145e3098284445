"""Drives an admitted study from wherever it stands to its end, or until it is told to stop."""

import errno
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from paceline.models.checksums import intact
from paceline.models.errors import InputError
from paceline.search.checks.own_problem import OwnProblem
from paceline.search.checks.problem import Problem
from paceline.search.cluster import local
from paceline.search.driver.lease import Lease, LeaseLost
from paceline.search.driver.progress import Progress
from paceline.search.driver.workers import Workers
from paceline.search.errors import StudyFailed, redact
from paceline.search.stages import verdict
from paceline.search.stages.confirmation import Refit
from paceline.search.stages.coordinator import Coordinator
from paceline.search.storage.record import Conclusion, Verdict
from paceline.search.storage.status import StudyState
from paceline.search.studies import Study
from paceline.search.tracking import MirrorProcess

if TYPE_CHECKING:
    from paceline.search.cluster.fleet import Fleet

TICK = 0.1  # seconds

log = logging.getLogger("paceline")


class _Stopped(Exception):
    pass


class Driver:
    def __init__(self, study: Study, problem: Problem | OwnProblem, stop: threading.Event) -> None:
        self._study, self._problem, self._stop = study, problem, stop
        self._lease = Lease(study, stop)
        self._coordinator: Coordinator | None = None
        self._fleet: Fleet | local.LocalFleet | None = None

    def drive(self, sampler: BaseSampler | None, pruner: BasePruner | None) -> tuple[StudyState, str | None]:
        """Returns the final state and its reason, which a full disk may have kept out of the storage."""
        mirror = MirrorProcess(self._study.name)
        state: StudyState | None = None
        try:
            state, reason = self._attempt(sampler, pruner)
            self._record(state, reason)
            return state, reason
        finally:
            self._lease.abandon()
            if self._fleet:
                self._fleet.close()
            behind = mirror.finish(None if state else 0, self._stop)
            if behind and state:
                log.warning("MLflow is behind (%s). It catches up when the study is run again.", behind)
            if self._fleet:
                self._fleet.wait(20)

    def _attempt(self, sampler: BaseSampler | None, pruner: BasePruner | None) -> tuple[StudyState, str | None]:
        try:
            coordinator = self._coordinator = Coordinator(self._study, self._problem.space, sampler, pruner)
            progress = Progress(coordinator, self._lease.status)
            coordinator.advance()
            if not coordinator.done:
                self._train(coordinator, progress)
            self._conclude(coordinator)
        except _Stopped:
            return "stopped", None
        except LeaseLost:
            raise
        except Exception as error:
            if self._stop.is_set():  # the signal may have reached Ray's processes too
                return "stopped", None
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return "failed", f"{error}. Once there is room, run the study again to go on"
            if isinstance(error, StudyFailed | InputError):
                return "failed", redact(str(error))
            log.debug("the study failed", exc_info=True)
            return "failed", redact(f"{type(error).__name__}: {error}")
        self._lease.update(progress=1.0)
        return "finished", None

    def _record(self, state: StudyState, reason: str | None) -> None:
        try:
            if coordinator := self._coordinator:
                self._lease.check()
                for worker in list(coordinator.held):
                    coordinator.release(worker)
                coordinator.save()
            self._lease.end(state, reason)
        except LeaseLost:
            raise
        except Exception as error:  # readers will see an interrupted study, which resumes just as well
            log.warning("The study's final state could not be stored: %s", redact(str(error)))

    def _start_fleet(self) -> Fleet | local.LocalFleet:
        problem, store = self._problem, self._study.store
        if isinstance(problem, OwnProblem) and local.suffices(problem.space.spec):
            return local.LocalFleet(problem, store)
        return self._in_background(lambda: import_module("paceline.search.cluster.fleet")).Fleet(problem, store)

    def _train(self, coordinator: Coordinator, progress: Progress) -> None:
        fleet = self._fleet = self._start_fleet()
        workers, warmed = Workers(coordinator, fleet.leave_gpus), False
        while not coordinator.done:
            events = fleet.events(TICK)
            self._check()
            replies = workers.serve(events)
            if replies:
                fleet.answer(replies)
            coordinator.search.ledger.sync()
            exports_here = isinstance(self._problem, Problem) and not self._problem.process
            if coordinator.stage.phase == "refit" and exports_here and not warmed:  # torch takes seconds to import
                threading.Thread(target=import_module, args=("paceline.models.predictor",), daemon=True).start()
                warmed = True
            self._lease.update(state=workers.state, reason=workers.reason, **progress.figures())
        fleet.close()

    def _conclude(self, coordinator: Coordinator) -> None:
        study, previous = self._study, self._study.record().result
        if coordinator.choice:
            (winner, best), refit, problem = coordinator.choice, coordinator.stage, self._problem
            name = refit.model if isinstance(refit, Refit) else ""
            if not (isinstance(refit, Refit) and isinstance(problem, Problem)):
                test_error = None
            # An extension may have found nothing better.
            elif previous and previous.model == name and intact((study.store / name).get("weights.safetensors")):
                test_error = previous.best.test_error
            else:
                self._lease.update(state="running", reason=None, phase="test", running={}, workers=0)
                test_error = self._in_background(
                    lambda: verdict.test_and_export(study, problem, winner, best.head, refit.members(), name)
                )
            self._check()
            tested, trials = Verdict(**dict(best), test_error=test_error), len(study.trials())
            study.set("result", Conclusion(winner=winner.number, trials=trials, model=name, best=tested))
        with suppress(OSError):
            for scratch in ("checkpoints", "shared"):
                (study.store / scratch).clear()

    def _check(self) -> None:
        self._lease.check()
        if self._stop.is_set():
            raise _Stopped

    def _in_background(self, work: Callable[[], Any]) -> Any:
        """Its result. Meanwhile this thread stays free to answer a stop at once."""
        future: Future[Any] = Future()

        def attempt() -> None:
            try:
                future.set_result(work())
            except KeyboardInterrupt:  # how a call to the user's code ends at a stop
                future.set_exception(_Stopped())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=attempt, daemon=True).start()
        while not wait([future], TICK).done:
            self._check()
        return future.result()

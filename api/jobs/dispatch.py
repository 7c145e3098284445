"""Gets accepted studies their Ray jobs, and records how the jobs ended.

The queue is the studies' own `job` attribute, so it outlives the service. A ticket's id is its job's submission id,
which Ray accepts once: no repeat, race or crash can start a second job.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any

from paceline.api.jobs.ray_jobs import STOP_WAIT, ClusterError, Job, RayJobs
from paceline.models.errors import InputError
from paceline.models.home import home
from paceline.search.errors import Conflict, redact
from paceline.search.results.endings import limit_reached
from paceline.search.results.summary import summarise
from paceline.search.spec.changes import extends
from paceline.search.spec.study_spec import StudySpec, parse_spec
from paceline.search.storage.record import Ticket
from paceline.search.storage.status import Status
from paceline.search.studies import Studies, Study, UnknownStudy

STUDY_VARIABLE, JOB_VARIABLE = "PACELINE_STUDY", "PACELINE_JOB"
MAX_WAITING = 2  # jobs without a worker: each holds a driver's memory on the head
NEVER_STARTED = 600.0  # seconds after which a study with neither a job nor a driver is given up
LOG_FILE, LOG_CHARACTERS = "job.log", 1_000_000

log = logging.getLogger(__name__)


def is_waiting(status: Status) -> bool:
    """Queued, and no driver has taken it yet."""
    return status.state == "queued" and status.driver is None


class Dispatcher:
    def __init__(self, studies: Studies, jobs: RayJobs) -> None:
        self._studies, self._jobs = studies, jobs
        self._writing = threading.RLock()  # never held while Ray is being asked
        self.changed = threading.Event()

    def start(self, spec: StudySpec, only_new: bool = False) -> None:
        """Queues a new study, or one in the place of a void one. A repeat changes nothing."""
        with self._writing:
            with suppress(UnknownStudy):
                if not (stored := self._studies.get(spec.name)).is_void():
                    if only_new:
                        raise Conflict(f"name: study {spec.name} exists. Choose another name, or resume that study")
                    if extends(stored.spec, spec):
                        raise Conflict(f"study {spec.name} exists. To extend it, POST to /studies/{spec.name}/resume")
            study = self._studies.admit(spec)
            if study.is_void() or (not study.record().job and is_waiting(study.status())):
                self._enqueue(study)

    def resume(self, study: Study, changes: dict[str, Any]) -> None:
        with self._writing:
            stored, state = study.spec.model_dump(mode="json"), study.status().state
            spec = parse_spec(stored | {part: stored[part] | (changes[part] or {}) for part in changes})
            raised = extends(study.spec, spec)
            if state in ("queued", "running"):
                if raised:
                    raise Conflict(f"study {study.name} is {state}; stop it before extending it")
                return
            if futility := _futility(study, spec):
                raise Conflict(f"study {study.name} would try nothing new, since {futility}")
            self._enqueue(self._studies.admit(spec))

    def stop(self, study: Study) -> None:
        with self._writing:
            starting, ticket = is_waiting(study.status()), study.record().job
            study.request_stop()
        if starting:  # no driver yet that would see the request
            self._end_job(ticket)

    def delete(self, study: Study) -> None:
        study.check_unneeded()
        if not study.status().driven:
            self.stop(study)
            self._end_job(study.record().job)  # or it would write the study again
        with self._writing:
            study.delete()

    def logs(self, study: Study) -> str:
        """The output of the study's last job. The store keeps it, since Ray's copy goes with the cluster."""
        ticket = study.record().job
        if ticket and ticket.stage == "submitted":
            return self._job_log(ticket)
        return (study.store.get(LOG_FILE) or b"").decode()

    def reconcile(self) -> None:
        """Closes the tickets of jobs that have ended, then submits the oldest waiting ones."""
        backlog, waiting = [], 0
        for study, ticket in self._open_tickets():
            with suppress(UnknownStudy):
                try:
                    job = self._jobs.find(ticket.id) if ticket.stage == "submitted" else None
                    if job and job.alive:
                        waiting += study.status().state == "queued"
                    elif not job and is_waiting(study.status()):  # new, or lost with a cluster
                        backlog.append((study, ticket))
                    else:
                        self._close(study, ticket, job)
                except ClusterError as error:
                    self._explain(study, ticket, str(error))
                    waiting = MAX_WAITING
        for study, ticket in backlog[: max(0, MAX_WAITING - waiting)]:
            with suppress(UnknownStudy):
                self._submit(study, ticket)

    def drain(self) -> None:
        """Before the cluster ends: running studies stop, and queued ones keep their places for the next start."""
        queued = [(study, ticket) for study, ticket in self._open_tickets() if study.status().state == "queued"]
        self._jobs.stop(*(job.id for job in self._jobs.alive()))
        for study, ticket in self._open_tickets():
            if ticket.stage == "submitted":
                self._close(study, ticket, self._jobs.find(ticket.id))
        for study, ticket in queued:
            if study.status().state == "stopped":
                self._enqueue(study, ticket.queued)

    def _enqueue(self, study: Study, since: float | None = None) -> None:
        last = study.record().job
        attempt = last.attempt + 1 if last else 1
        job_id = f"paceline-{study.record().identity.id}-{attempt}"
        study.set("job", Ticket(id=job_id, attempt=attempt, queued=since or time.time()))
        study.set_status(study.status().ended("queued", "waiting for its turn"))
        study.sync()
        self.changed.set()

    def _open_tickets(self) -> list[tuple[Study, Ticket]]:
        """Oldest first. On the way, fails any study whose creator died before it had a job or a driver."""
        found = []
        for study in self._studies.all():
            with suppress(InputError), self._writing:  # deleted meanwhile, or of a newer format
                record = study.record()
                if record.job:
                    if record.job.stage != "closed":
                        found.append((study, record.job))
                elif not record.status and time.time() - record.identity.created > NEVER_STARTED:
                    study.set_status(Status().ended("failed", "it was created but never started; resume it"))
        return sorted(found, key=lambda pair: pair[1].queued)

    def _submit(self, study: Study, ticket: Ticket) -> None:
        variables = {
            STUDY_VARIABLE: study.name,
            JOB_VARIABLE: ticket.id,
            "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_WAIT),
        }
        if not os.environ.get("PACELINE_STORAGE"):  # then only a cluster that shares this folder can run the study
            variables["PACELINE_HOME"] = str(home())
        try:
            self._jobs.find(ticket.id)  # so that an outage does not count as a start
            with self._writing:
                if not self._explain(study, ticket, "starting its Ray job"):
                    return
                if ticket.stage == "waiting":
                    study.set("job", ticket.model_copy(update={"stage": "submitted"}))
            self._jobs.submit(ticket.id, "paceline.api.jobs.job", variables)
        except ClusterError as error:
            self._explain(study, ticket, str(error))

    def _explain(self, study: Study, ticket: Ticket, reason: str) -> bool:
        """Says why the study waits, and returns whether it still does."""
        with self._writing:
            status = study.status()
            if not self._is_current(study, ticket) or not is_waiting(status):
                return False
            if status.reason != reason:
                study.set_status(status.ended("queued", reason))
            return True

    def _close(self, study: Study, ticket: Ticket, job: Job | None) -> None:
        if job and study.status().driven:
            return  # a dead driver's lease has yet to run out, or another driver has the study
        if job:
            with suppress(ClusterError):  # the job's node may be gone
                study.store.put(LOG_FILE, self._job_log(ticket).encode())
        with self._writing:
            if not self._is_current(study, ticket):
                return
            last_word = study.record().status or Status()
            if job and last_word.state in ("queued", "running") and not last_word.driven:
                reason = self._jobs.hide_token(redact(_cause(job)))
                log.warning("study %s: %s", study.name, reason)
                study.set_status(last_word.ended("stopped" if job.status == "STOPPED" else "failed", reason))
            study.set("job", ticket.model_copy(update={"stage": "closed"}))

    def _is_current(self, study: Study, ticket: Ticket) -> bool:
        return (current := study.record().job) is not None and current.id == ticket.id

    def _end_job(self, ticket: Ticket | None) -> None:
        if ticket and ticket.stage == "submitted":
            with suppress(ClusterError):  # a job that starts later finds that it is no longer wanted
                self._jobs.stop(ticket.id)

    def _job_log(self, ticket: Ticket) -> str:
        return self._jobs.hide_token(redact(self._jobs.logs(ticket.id)[-LOG_CHARACTERS:]))


def _futility(study: Study, spec: StudySpec) -> str | None:
    """Why resuming the study with this spec would train nothing."""
    record, trials, budget = study.record(), study.trials(), spec.budget
    summary, limit = summarise(study, trials), limit_reached(spec, record, trials)
    if summary.divergence and (limit or spec == study.spec):
        return summary.divergence
    more_seeds = budget.time != study.spec.budget.time and record.out_of_time.keys() - {"search"}
    if not summary.ended_by or more_seeds:
        return None
    if summary.ended_by == "space" and not (limit or summary.skipped) and spec.params == study.spec.params:
        return "no settings are left to try; widen its ranges"
    return {
        "target": f"it has met its target of {budget.target}; make budget.target harder, or remove it",
        "trials": f"it has spent its budget of {budget.trials} trials; raise budget.trials",
        "time": "it has spent its budget of time; raise budget.time",
        None: None,
    }[limit]


def _cause(job: Job) -> str:
    if job.status == "STOPPED":
        return "its Ray job was stopped"
    if job.exit_code in (-9, 128 + 9):
        return "its Ray job was killed (SIGKILL), perhaps for lack of memory. Resume it to go on"
    if job.exit_code == 0:
        return "its Ray job ended without running it"
    # After an exit Ray appends the end of the log, whose last line is the error. Otherwise its first line says it.
    lines = job.message.strip().splitlines() or ["no reason given"]
    if job.exit_code is None:
        return f"its Ray job failed: {lines[0]:.500}"
    return f"its Ray job exited with status {job.exit_code}: {lines[-1]:.500}"

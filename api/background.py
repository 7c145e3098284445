"""The service's two chores: keeping the queue moving, and bringing MLflow up to date after an outage."""

import logging
import threading
import time
from contextlib import suppress

from paceline.api.http.service import Service
from paceline.models.errors import InputError
from paceline.search.errors import redact
from paceline.search.studies import Study
from paceline.search.tracking import MirrorProcess

RECONCILE_EVERY, MIRROR_EVERY, MIRROR_RETRY = 2.0, 30.0, 300.0  # seconds

log = logging.getLogger(__name__)


def keep_dispatching(service: Service) -> None:
    last_error = None
    while not service.closing.is_set():
        service.dispatcher.changed.clear()
        try:
            service.dispatcher.reconcile()
            last_error = None
        except Exception as error:  # such as a database that is restarting
            if repr(error) != last_error:
                log.warning("the queue is held up: %s", redact(last_error := repr(error)))
        service.dispatcher.changed.wait(RECONCILE_EVERY)


def keep_mirroring(service: Service) -> None:
    while not service.closing.wait(MIRROR_EVERY):
        try:
            trouble = mirror_idle_studies(service.studies.all(), service.closing)
        except Exception as error:
            trouble = repr(error)
        if trouble and not service.closing.is_set():
            log.warning("MLflow is behind: %s", redact(trouble))
            service.closing.wait(MIRROR_RETRY)


def mirror_idle_studies(studies: list[Study], closing: threading.Event) -> str | None:
    """Returns why one of them is still behind."""
    trouble = None
    for study in studies:
        with suppress(InputError):  # deleted meanwhile, or of a newer format
            if not closing.is_set() and _is_behind(study):
                trouble = MirrorProcess(study.name).finish(None) or trouble
    return trouble


def _is_behind(study: Study) -> bool:
    record, status = study.record(), study.status()
    if not record.origin or (record.mlflow and record.mlflow.caught_up):
        return False
    # A driver's own mirror works on for a while after the last status.
    quiet = time.time() - status.beat > MIRROR_EVERY and (record.job is None or record.job.stage == "closed")
    return quiet and status.state not in ("queued", "running")

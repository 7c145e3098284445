"""The entry point of every Ray job that the service submits. Nothing of the spec passes through its command line."""

import os
import sys

from paceline import search
from paceline.api.http.rules import permit
from paceline.api.jobs.dispatch import JOB_VARIABLE, STUDY_VARIABLE, is_waiting
from paceline.models.errors import InputError
from paceline.models.home import data_dir, restore_home
from paceline.search.errors import redact
from paceline.search.studies import Studies, Study, UnknownStudy


def _wanted(study: Study) -> bool:
    """False once the study was stopped, given another job or taken over from the command line."""
    ticket = study.record().job
    return ticket is not None and ticket.id == os.environ[JOB_VARIABLE] and is_waiting(study.status())


def main() -> int:
    restore_home()
    studies, name = Studies(), os.environ[STUDY_VARIABLE]
    try:
        study = studies.get(name)
    except UnknownStudy:
        print(f"the cluster's storage holds no study {name}; give every node the service's PACELINE_STORAGE")
        return 2
    if not _wanted(study):
        return 0
    try:
        spec = study.spec
        permit(spec, studies.store, sees_data_folder=True)  # the service may have had another disk
        search.run(spec, folder=data_dir())
    except InputError as error:
        print(reason := redact(str(error)))
        if _wanted(study):
            study.set_status(study.status().ended("failed", reason))
        return 2
    status = study.status()
    print(": ".join(filter(None, [f"study {name} {status.state}", status.reason])))
    return int(status.state == "failed")


if __name__ == "__main__":
    sys.exit(main())

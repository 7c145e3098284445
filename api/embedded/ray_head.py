"""Holds a local Ray head. It is started by `ray.init`, because `ray start` posts a usage report."""

import os
import shutil
import signal
import tempfile
import threading

import psutil
import ray

from paceline.api.embedded.resident import kill, reside
from paceline.api.jobs.ray_jobs import ClusterError, RayJobs, ray_token
from paceline.search.cluster import ray_internals


def main() -> None:
    # Not under the home folder, because Ray's sockets need short paths.
    scratch = os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="pl-", dir=ray_internals.temporary_folder())
    print(f"Ray's own logs are under {scratch}", flush=True)
    context = ray.init(address="local", include_dashboard=True, dashboard_host="127.0.0.1", log_to_driver=False)
    # Without this file, which only `ray start` writes, a job joins whichever Ray it finds first on the machine.
    ray_internals.address_file().write_text(ray.get_runtime_context().gcs_address)
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    jobs = RayJobs(f"http://{context.dashboard_url}", ray_token())

    def is_busy() -> bool:
        try:
            return bool(jobs.alive())
        except ClusterError:  # a dashboard that is only slow must not cost a study
            return bool(ray.cluster_resources())

    try:
        reside("ray_head", jobs.address, ending, is_busy)
    finally:
        family = psutil.Process().children(recursive=True)
        ray.shutdown()
        kill(family)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()

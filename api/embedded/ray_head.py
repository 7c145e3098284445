"""Holds a local Ray head. It is started by `ray.init`, because `ray start` posts a usage report."""

import signal
import threading

import psutil
import ray

from paceline.api.embedded.resident import kill, reside
from paceline.api.ray_jobs import ClusterError, RayJobs, ray_token


def main() -> None:
    context = ray.init(address="local", include_dashboard=True, dashboard_host="127.0.0.1", log_to_driver=False)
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


if __name__ == "__main__":
    main()

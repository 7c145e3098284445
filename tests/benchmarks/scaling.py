"""How many SIMULATED GPUs one real coordinator keeps busy, on the journal and on PostgreSQL.

The clock is simulated too. It advances by the measured time of each of the coordinator's turns, so workers take none
of its CPU, as on a cluster. Ray is a fixed delay each way, and MLflow's mirror, a process of its own, is left out.
"""

import argparse
import heapq
import itertools
import os
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from uuid import uuid4

from paceline.search.studies import Studies
from paceline.search.worker.actor import PATIENCE, REPORT_SECONDS
from tests.benchmarks.simulated import TimedLoop, lottery, simulated_training, usps_spec

SLOTS, EPOCH_RATE = 32, 60
ROUND = SLOTS / EPOCH_RATE  # seconds for an epoch of the whole cohort
DELAY = 0.002  # seconds through Ray, each way
WARM_UP = 10.0  # seconds that are not counted: at first, all of a cohort's trials reach each rung together


class Gpu:
    """`Worker`'s loop, as a generator of the times that it sleeps until, and whether a reply wakes it sooner."""

    def __init__(self, name, spec, cluster):
        self.name, self._cluster = name, cluster
        self._training = simulated_training(spec, SLOTS, lottery)
        self._pending, self._asked, self._epoch_seconds = False, 0.0, 0.0
        self.reply, self.alarm, self.steps = None, None, self._loop()

    def _loop(self):
        training = self._training
        while True:
            yield from self._receive(0 if training.busy else None)
            urgent = training.urgent or not training.busy
            if not self._pending and (urgent or self._cluster.now - self._asked > REPORT_SECONDS):
                self._send()
                yield from self._receive(None if not training.busy else PATIENCE * self._epoch_seconds * urgent)
                if training.urgent and training.busy and not self._epoch_seconds:
                    self._send()
                    yield from self._receive(None)
            if training.busy:
                before = training._epochs
                training.train_epoch()
                self._cluster.count(training._epochs - before)
                self._epoch_seconds = ROUND
                yield self._cluster.now + ROUND, False

    def _send(self):
        self._pending, self._asked = True, self._cluster.now
        self._cluster.after(DELAY, self._cluster.arrive, self._training.request(self.name))

    def _receive(self, timeout):
        if self._pending and not self.reply and timeout != 0:
            yield timeout and self._cluster.now + timeout, True
        if self.reply:
            for key in self._training._active.keys() & self.reply.stop:
                self._cluster.waste(key, len(self._training._active[key].curve))
            self._training.apply(self.reply)
            self._pending, self.reply = False, None


class Cluster:
    def __init__(self, study, count, seconds, clock):
        self.loop, self.now, self._end = TimedLoop(study, clock), 0.0, WARM_UP + seconds
        self._events, self._order, self._inbox, self._serving = [], itertools.count(), [], False
        self._gpus = {str(number): Gpu(str(number), study.spec, self) for number in range(count)}
        self.epochs = self.wasted = self.trials = self.occupied = 0  # after the warm-up
        arrivals = random.Random(0)
        for gpu in self._gpus.values():
            self.after(arrivals.uniform(0, WARM_UP / 4), self._resume, gpu, None)

    def run(self):
        while self.now < self._end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def count(self, members):
        self.epochs += members * self._counted(ROUND) / ROUND

    def waste(self, key, epochs):
        """Counts the epochs that a pruned trial trained past its rung, while the verdict was on its way."""
        trial = self.loop.coordinator.search.ledger._memory.get_trial(int(key.removeprefix("trial-")))
        self.wasted += (epochs - trial.last_step) * (self.now >= WARM_UP)

    def arrive(self, request):
        self._inbox.append(request)
        if not self._serving:
            self._serve()

    def _counted(self, seconds):
        return max(min(self.now + seconds, self._end) - max(self.now, WARM_UP), 0)

    def _serve(self):
        requests, self._inbox, self._serving = self._inbox, [], bool(self._inbox)
        if requests:
            replies, answered, free = self.loop.serve(requests)
            self.occupied += self._counted(free)
            for name, reply in replies.items():
                self.trials += len(reply.assignments) * (self.now >= WARM_UP)
                self.after(answered + DELAY, self._deliver, self._gpus[name], reply)
            self.after(free, self._serve)

    def _deliver(self, gpu, reply):
        gpu.reply = reply
        if gpu.alarm[1]:
            self._resume(gpu, gpu.alarm)

    def _resume(self, gpu, alarm):
        if alarm is gpu.alarm:  # else a reply has woken it already
            until, _ = gpu.alarm = next(gpu.steps)
            if until:
                self.after(until - self.now, self._resume, gpu, gpu.alarm)


@contextmanager
def throwaway_postgres():
    """A server with default settings that listens only on a socket in its own folder."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None) or Path(shutil.which("initdb") or "").parent
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        run("initdb", "--username=paceline", "--auth=trust", "--no-sync")
        run("pg_ctl", "start", "-o", f"-k {folder} -c listen_addresses=''")
        try:
            yield f"postgresql://paceline@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


def _spec():
    """Rungs at epochs 5 and 15 of 48 leave a trial 12 epochs on average."""
    return usps_spec(f"name=scaling-{uuid4().hex}", "params.epochs=48", "grace=5", "budget={time: 1d}")


def measure(name, location, options):
    studies, fed, thrifty = Studies(location), 0, 0
    print(f"\n{name}\n GPUs  busy  useful  trials/s each  coordinator's load  its time")
    for count in options.gpus:
        study = studies.admit(_spec())
        cluster = Cluster(study, count, options.seconds, time.process_time if options.cpu_time else time.perf_counter)
        cluster.run()
        study.delete()
        ideal, parts = count * options.seconds * EPOCH_RATE, cluster.loop.seconds
        busy, useful = cluster.epochs / ideal, (cluster.epochs - cluster.wasted) / ideal
        shares = ", ".join(f"{part} {seconds / sum(parts.values()):.0%}" for part, seconds in parts.items())
        rate, load = cluster.trials / count / options.seconds, cluster.occupied / options.seconds
        print(f"{count:5} {busy:5.0%} {useful:7.0%} {rate:14.1f} {load:19.0%}  {shares}", flush=True)
        if busy < 0.9 or load > 0.99:  # behind a saturated coordinator, GPUs only go on with doomed trials
            break
        fed, thrifty = count, count if useful >= 0.9 else thrifty
    print(f"{name}: {fed} simulated GPUs at least 90% busy (target 16), and {thrifty} at least 90% useful.")
    print(f"Bottleneck: {max(parts, key=parts.get)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, default=[4, 8, 16, 24, 32], help="it stops at the first miss")
    parser.add_argument("--seconds", type=float, default=10, help="simulated, for each figure")
    parser.add_argument("--storages", nargs="+", choices=["journal", "postgres"], default=["journal", "postgres"])
    parser.add_argument("--url", help="of a PostgreSQL database to use, instead of starting one")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's time, on a busy machine")
    options = parser.parse_args()
    print(f"SIMULATED workers: {SLOTS} slots, {EPOCH_RATE} epochs a second each.")
    print("Busy is the share of that rate which they reach. Useful leaves out epochs lost to a late pruning verdict.")
    if "journal" in options.storages:
        with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
            measure("Journal", f"{folder}/optuna.log", options)
    if "postgres" in options.storages:
        with nullcontext(options.url) if options.url else throwaway_postgres() as url:
            measure("PostgreSQL", url, options)


if __name__ == "__main__":
    main()

"""Kills, crashes, freezes and damages the parts of studies at random moments, and checks that each comes out whole."""

import argparse
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import requests

from paceline.models.home import home
from paceline.search.cluster.connection import environment
from paceline.search.tools.rerun import rerun
from tests.benchmarks import faulty_net
from tests.processes import Run, assert_mirrored, free_port, mlflow_server, tiny_spec, until

KILLS = ("worker", "driver", "mlflow", "worker", "node", "mirror", "worker", "relay")
FAULTS = (*KILLS, "worker", "journal", *("crash", "checkpoint") * 3, *("hang", "freeze") * 2)
SIGNALS = {"crash": signal.SIGSEGV, "freeze": signal.SIGSTOP}  # to a worker
CULPRITS = {faulty_net.CRASHING: "Segmentation fault", faulty_net.HANGING: "stalled"}  # by their dropout rate
TITLES = {"worker": "ray::Worker", "relay": "ray::Relay", "mirror": "paceline.search.tracking"}


class Chaos:
    def __init__(self, folder, stack, seed):
        self.folder, self.stack, self.random, self.port = folder, stack, random.Random(seed), free_port()
        self.kills, self.phases = Counter(), Counter()
        stack.enter_context(environment({"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self.port}"}))
        self.server = stack.enter_context(mlflow_server(folder, self.port))

    def study(self, spec, victims):
        """Takes victims from the list for as long as the study lasts, then lets it end and checks it."""
        run, ended = self.stack.enter_context(Run(spec, self.folder)), {}
        while victims and run.process.poll() is None:
            if self.random.random() < 0.8:  # else it may strike during start-up
                until(lambda run=run: run.process.poll() is not None or (run.training() and run.study.status().workers))
            time.sleep(self.random.uniform(0, 4))
            trials = until(lambda run=run: run.study).trials()
            assert ended.items() <= {trial.number: trial for trial in trials}.items(), "an ended trial changed"
            ended = {trial.number: trial for trial in trials if trial.finished}
            status = run.study.status()
            victims.append(victims.pop(0))  # one that cannot be struck now must not hold up the others
            if run.process.poll() is None and self._strike(victims[0], run):
                self.phases[status.phase if status.state == "running" else status.state] += 1
                self.kills[victim := victims.pop(0)] += 1
                print(victim, end=" ", flush=True)
                if victim in ("driver", "node"):
                    run = self.stack.enter_context(Run(spec, self.folder))
        summary = run.result()
        if not run.study.attrs()["mlflow"]["caught_up"]:  # MLflow was down as the study ended
            until(self._serving)
            summary = self.stack.enter_context(Run(spec, self.folder)).result()
        self._check(run.study, summary, ended)
        return summary

    def _strike(self, victim, run):
        if victim == "mlflow":
            self.server.kill()
            self.server = self.stack.enter_context(mlflow_server(self.folder, self.port))
        elif victim == "node":
            run.kill()
        elif victim == "driver":
            run.family()
            run.process.kill()
            run.process.wait()
        elif victim == "hang":
            if (home() / "hang-once").exists():
                return False
            (home() / "hang-once").touch()
        elif victim == "journal":
            return self._damage_journal()
        else:
            with suppress(IndexError, OSError, psutil.NoSuchProcess):
                if victim == "checkpoint":  # and a worker is killed, so that checkpoints are read
                    self._zero(self.random.choice([*home().glob(f"store/studies/{run.name}-*/checkpoints/[!.]*")]))
                # Only a worker that has begun to train is sure to have its watchdog.
                title = "ray::Worker.train" if victim == "freeze" else TITLES.get(victim, TITLES["worker"])
                self.random.choice(run.family(title)).send_signal(SIGNALS.get(victim, signal.SIGKILL))
                return True
            return False
        return True

    def _zero(self, file, start=None, size=None):
        with file.open("r+b") as opened:
            size = size or self.random.choice([60, 1000])
            opened.seek(self.random.randrange(file.stat().st_size - size) if start is None else start)
            opened.write(bytes(size))

    def _damage_journal(self):
        """A line that no trial's result depends on, since a result has only one copy."""
        content = (home() / "optuna.log").read_bytes()
        if places := [found.start() for found in re.finditer(rb'"mlflow":', content)][:-1]:
            self._zero(home() / "optuna.log", self.random.choice(places), 20)
        return bool(places)

    def _serving(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{self.port}/health", timeout=30).ok

    def _check(self, study, summary, ended):
        trials = study.trials()
        assert summary["state"] == "finished" and summary["best"]["test_error"]["seeds"] == study.spec.confirm.seeds
        assert len(trials) == study.spec.budget.trials
        for trial in trials:
            cause = CULPRITS.get(trial.params.get("dropout"))
            assert cause in (trial.reason or "") if cause else trial.state in ("complete", "pruned"), trial
        assert ended.items() <= {trial.number: trial for trial in trials}.items(), "an ended trial changed"
        until(self._serving)
        assert_mirrored(study)
        assert (study.store / "checkpoints").names() == []
        (home() / "hang-once").unlink(missing_ok=True)
        winner = trials[summary["best"]["number"]]
        # A lone trial of a user's network takes another engine, which rounds differently.
        again, rounding = (
            [metrics["val_loss"] for metrics in rerun(study, winner)],
            0 if study.spec.model == "sresnet" else 1e-3,
        )
        assert np.allclose(again, winner.curve["val_loss"], rounding, 0)


def faulty_spec(epochs, name, seed):
    """Two of its trials are culprits."""
    params = {
        "eta": {"low": 0.02, "high": 0.3},
        "dropout": {"low": 0, "high": 0.5},
        "epochs": epochs,
        "batch_size": 512,
    }
    model, culprits = f"{faulty_net.__file__}:Net", [{"dropout": rate} for rate in CULPRITS]
    return tiny_spec(name=name, seed=seed, model=model, enqueue=culprits) | {"params": params}


def inject(folder, faults, seed, trials, epochs, built_in=False):
    """A built-in network meets only kills. The other is light on the CPU, so it has three workers on any machine."""
    kinds = KILLS if built_in else FAULTS
    victims = [kinds[index % len(kinds)] for index in range(faults)]
    with ExitStack() as stack:
        if not built_in:
            stack.enter_context(environment({"RAY_OVERRIDE_RESOURCES": '{"CPU": 3}', "PACELINE_STALL_SECONDS": "4"}))
        chaos = Chaos(folder, stack, seed)
        chaos.random.shuffle(victims)
        for number in count():
            name = f"chaos-{number}"
            spec = (
                tiny_spec({"epochs": epochs}, name=name, seed=number) if built_in else faulty_spec(epochs, name, number)
            )
            resources = {"threads": 1, "workers": 2 if built_in else 3, "device": "cpu"}
            summary = chaos.study(
                spec | {"pruner": "asha", "budget": {"trials": trials}, "resources": resources}, victims
            )
            print(f"{name}: whole after {chaos.kills.total()} faults so far; {summary['counts']}", flush=True)
            if not victims:
                return chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--built-in", action="store_true", help="train the S-ResNet, and only kill")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("PACELINE_STORAGE", "PACELINE_STORE", "RAY_ADDRESS"):
            os.environ.pop(name, None)
        os.environ["PACELINE_HOME"] = f"{folder}/home"
        chaos = inject(Path(folder), args.faults, args.seed, args.trials, args.epochs, args.built_in)
    print(f"faults: {dict(chaos.kills)}\nduring: {dict(chaos.phases)}")


if __name__ == "__main__":
    main()

"""Kills drivers, workers, whole nodes and MLflow at random moments, and checks that every study comes out whole."""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import psutil
import requests

from paceline.search.cluster import environment
from paceline.search.rerun import rerun
from tests.processes import Run, assert_mirrored, free_port, mlflow_server, tiny_spec, until

VICTIMS = ("worker", "driver", "mlflow", "worker", "node", "mirror", "worker", "driver", "mlflow", "relay")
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
                until(lambda run=run: run.process.poll() is not None or run.training())
            time.sleep(self.random.uniform(0, 4))
            trials = until(lambda run=run: run.study).trials()
            assert ended.items() <= {trial.number: trial for trial in trials}.items(), "an ended trial changed"
            ended = {trial.number: trial for trial in trials if trial.finished}
            status = run.study.status()
            if run.process.poll() is None and self._strike(victims[0], run):
                self.phases[status.phase if status.state == "running" else status.state] += 1
                self.kills[victim := victims.pop(0)] += 1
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
        else:
            with suppress(IndexError, psutil.NoSuchProcess):
                self.random.choice(run.family(TITLES[victim])).kill()
                return True
            return False
        return True

    def _serving(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{self.port}/health", timeout=30).ok

    def _check(self, study, summary, ended):
        trials = study.trials()
        assert summary["state"] == "finished" and summary["best"]["test_error"]["seeds"] == study.spec.confirm.seeds
        assert [trial.state in ("complete", "pruned") for trial in trials] == [True] * study.spec.budget.trials
        assert ended.items() <= {trial.number: trial for trial in trials}.items(), "an ended trial changed"
        until(self._serving)
        assert_mirrored(study)
        assert (study.store / "checkpoints").names() == []
        winner = trials[summary["best"]["number"]]
        assert [metrics["val_loss"] for metrics in rerun(study, winner)] == winner.curve["val_loss"]


def inject(folder, kills, seed, trials, epochs):
    victims = [VICTIMS[index % len(VICTIMS)] for index in range(kills)]
    with ExitStack() as stack:
        chaos = Chaos(folder, stack, seed)
        chaos.random.shuffle(victims)
        for number in count():
            settings = {"budget": {"trials": trials}, "resources": {"threads": 1, "workers": 2, "device": "cpu"}}
            summary = chaos.study(
                tiny_spec({"epochs": epochs}, name=f"chaos-{number}", seed=number, pruner="asha", **settings), victims
            )
            print(f"{summary['name']}: whole after {chaos.kills.total()} kills so far; {summary['counts']}", flush=True)
            if not victims:
                return chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=90)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("PACELINE_STORAGE", "PACELINE_STORE", "RAY_ADDRESS"):
            os.environ.pop(name, None)
        os.environ["PACELINE_HOME"] = f"{folder}/home"
        chaos = inject(Path(folder), args.kills, args.seed, args.trials, args.epochs)
    print(f"kills: {dict(chaos.kills)}\nduring: {dict(chaos.phases)}")


if __name__ == "__main__":
    main()

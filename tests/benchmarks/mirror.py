"""Trials a second that reach a new SQLite MLflow, beside plain logging and Optuna's callback; and each plot's time."""

import argparse
import os
import tempfile
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from paceline.search import plots
from paceline.search.tracking import records, tracking_uri
from paceline.search.tracking.client import connect
from paceline.search.tracking.mirror import Mirror
from tests.search import written


def study_of(name, trials, epochs):
    study, random = written.admit(name), np.random.default_rng(0)
    draws = random.uniform(0.01, 0.5, (trials, 2)).tolist()
    curves = (({"eta": eta, "p_s": p_s}, [p_s + 1 / (1 + eta * n) for n in range(epochs)]) for eta, p_s in draws)
    written.add_many(study, curves)
    written.set_state(study, "stopped")
    return study


def log_plainly(client, study, each_epoch):
    experiment, undrawn = client.create_experiment(f"plain-{each_epoch}"), records.settings(study.spec)
    for trial in study.trials():
        run = client.create_run(experiment).info.run_id
        params = [Param(name, str(value)) for name, value in (undrawn | trial.params).items()]
        metrics = [Metric("val_loss", loss, 0, epoch) for epoch, loss in enumerate(trial.curve["val_loss"])]
        client.log_batch(run, [] if each_epoch else metrics, params)
        for metric in metrics if each_epoch else []:
            client.log_batch(run, [metric])
        client.set_terminated(run)


def call_back(uri, study):
    """Optuna's own callback, which logs a trial's last value and no curve."""
    from optuna_integration.mlflow import MLflowCallback

    with warnings.catch_warnings(action="ignore"):  # of a deprecated class
        callback, stored = MLflowCallback(uri), study.optuna()
    for trial in stored.trials:
        callback(stored, trial)


def follow(study):
    mirror = Mirror(study)
    while not mirror.update():
        pass


def seconds(call, *args):
    wall, cpu = time.perf_counter(), time.process_time()
    call(*args)
    return time.perf_counter() - wall, time.process_time() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--plotted", type=int, default=10_000, help="trials of the study that is plotted")
    options = parser.parse_args()
    for name in ("MLFLOW_TRACKING_URI", "PACELINE_STORAGE", "PACELINE_STORE"):
        os.environ.pop(name, None)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PACELINE_HOME"], stock = folder, f"sqlite:///{Path(folder, 'stock.db')}"
        connect(f"sqlite:///{Path(folder, 'warm-up.db')}")
        for name, call, uri in [("MLflow alone", MlflowClient, stock), ("paceline", connect, tracking_uri())]:
            print("{:32}{:8.2f} s{:8.2f} s of CPU".format(f"new database, {name}", *seconds(call, uri)))

        study, client = study_of("mirrored", options.trials, options.epochs), MlflowClient(stock)
        times = {
            "a call an epoch": seconds(log_plainly, client, study, True),
            "a call a trial": seconds(log_plainly, client, study, False),
            "the mirror": seconds(follow, study),
        }
        brief = study_of("brief", options.trials, 1)
        for trial in brief.trials():
            (brief.store / "trials" / str(trial.number)).put("output.txt", b"a line\n")
        times["the mirror, a value and a file"] = seconds(follow, brief)
        if find_spec("optuna_integration"):
            times["Optuna's callback, a value"] = seconds(call_back, stock, brief)
        for name, (wall, cpu) in times.items():
            ratio, cost = times["a call a trial"][0] / wall, 1000 * cpu / options.trials
            print(f"{name:32}{options.trials / wall:8.1f} trials/s{ratio:6.2f}x{cost:8.1f} ms of CPU a trial")

        study = study_of("plotted", options.plotted, options.epochs)
        written.crown(study, 0, {"classes": list(range(10)), "confusion": np.ones((10, 10), int).tolist()})
        plots.drawing(study, "parallel")
        for kind in plots.KINDS:
            print("{:32}{:8.2f} s{:8.2f} s of CPU".format(f"plot, {kind}", *seconds(plots.drawing, study, kind)))


if __name__ == "__main__":
    main()

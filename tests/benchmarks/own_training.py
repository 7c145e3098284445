"""Many trials of a 50 ms objective on two workers: paceline, stock Tune, and two plain Optuna processes.

Each side is timed from its command until MLflow holds every trial. All get the same ready SQLite database with a
write-ahead log. Tune reuses its actors, starts them together and writes no logs of its own.
"""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.benchmarks import short_objective

WORKERS = 2
TARGETS = {"tune": 3, "optuna": 1}


def tune_side(home, trials):
    import ray
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.search.optuna import OptunaSearch

    from paceline.search.cluster import connection

    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_MAX_PENDING_TRIALS_PG=str(WORKERS))
    variables = connection.private_environment(home / "ray") | connection.foreground_environment()
    search = OptunaSearch(short_objective.suggested, "loss", "min", seed=0)
    mirror = MLflowLoggerCallback(f"sqlite:///{home}/mlflow.db", experiment_name="short")
    with connection.environment(variables), ray.init("local", num_cpus=WORKERS, include_dashboard=False):
        tune.Tuner(
            lambda config: {"loss": short_objective.loss(**config), "done": True},  # `done` saves Tune a round trip
            tune_config=tune.TuneConfig(
                search_alg=search, num_samples=trials, max_concurrent_trials=WORKERS, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=str(home / "tune"), verbose=0, callbacks=[mirror]),
        ).fit()


def optuna_side(home, trials):
    import optuna
    from optuna.storages.journal import JournalFileBackend
    from optuna_integration import MLflowCallback

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(home / "optuna.log")))
    sampler = optuna.samplers.TPESampler(constant_liar=True)
    study = optuna.create_study(study_name="short", storage=storage, sampler=sampler, load_if_exists=True)
    # With an experiment of its own making, it would look that up again for every trial.
    mirror = MLflowCallback(f"sqlite:///{home}/mlflow.db", "loss", False, {"experiment_id": "0"})
    study.optimize(short_objective.objective, trials // WORKERS, callbacks=[mirror])


def commands(side, home, trials):
    if side != "paceline":
        command = [sys.executable, "-m", __spec__.name, f"--side={side}", f"--home={home}", f"--trials={trials}"]
        return [command] * (WORKERS if side == "optuna" else 1)
    spec = {
        "train": f"{short_objective.__file__}:objective",
        "objective": "loss",
        "budget": {"trials": trials},
        "confirm": "none",  # the peers confirm nothing
        "resources": {"workers": WORKERS, "threads": 1, "device": "cpu"},
    }
    (home / "short.json").write_text(json.dumps(spec))
    return [[sys.executable, "-m", "paceline", "run", str(home / "short.json")]]


def measure(side, home, trials):
    """Seconds, and the best loss."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    settings = {"PACELINE_HOME": str(home), "MLFLOW_DISABLE_TELEMETRY": "true", "PYTHONPATH": paths}
    environment = os.environ | settings | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (home / "output").open("w") as output:
        start = time.perf_counter()
        processes = [
            subprocess.Popen(command, cwd=home, env=environment, stdout=output, stderr=output)
            for command in commands(side, home, trials)
        ]
        assert {process.wait() for process in processes} == {0}, (home / "output").read_text()[-3000:]
        seconds = time.perf_counter() - start
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        ended = "SELECT count(*), min(value) FROM latest_metrics JOIN runs USING (run_uuid)"
        mirrored, best = database.execute(f"{ended} WHERE key = 'loss' AND status = 'FINISHED'").fetchone()
    assert mirrored == trials, f"MLflow holds {mirrored} of {side}'s {trials} trials"
    return seconds, best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--waits", action="store_true", help="the objective sleeps, as if a GPU did its work")
    parser.add_argument("--only", nargs="+", default=["paceline", *TARGETS], choices=["paceline", *TARGETS])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    trials = options.trials // WORKERS * WORKERS
    if options.side:
        return {"tune": tune_side, "optuna": optuna_side}[options.side](options.home, trials)
    os.environ.update(OBJECTIVE_WAITS="1" * options.waits, MLFLOW_DISABLE_TELEMETRY="true")
    for name in ("PACELINE_STORAGE", "PACELINE_STORE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    from paceline.search.tracking.client import connect, settle

    print(f"{trials} trials that {'wait' if options.waits else 'compute'} for 50 ms; load {os.getloadavg()[0]:.1f}")
    print(f"{'':10} {'seconds':>8} {'trials/s':>9} {'best loss':>10}")
    taken = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PACELINE_HOME"] = folder
        connect(uri := f"sqlite:///{folder}/mlflow.db")
        settle(uri)
        for side in options.only:
            (home := Path(folder, side)).mkdir()
            shutil.copy(Path(folder, "mlflow.db"), home)
            taken[side], best = measure(side, home, trials)
            print(f"{side:10} {taken[side]:8.1f} {trials / taken[side]:9.1f} {best:10.5f}", flush=True)
    for side, target in TARGETS.items():
        if {side, "paceline"} <= taken.keys():
            print(f"paceline against {side}: {taken[side] / taken['paceline']:.2f}x (target {target}x)")


if __name__ == "__main__":
    main()

"""`paceline run TABLE` beside gradient boosting and other networks: test log-loss or RMSE, on the same splits.

It needs the `benchmark` extra, and the four public tables in PACELINE_DATA_DIR/tables.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean

from paceline.models.home import data_dir
from paceline.search.checks.problem import Problem
from paceline.search.spec.parsing import read_spec
from tests.benchmarks import table_peers

LABELS = {"telco": "Churn", "california": "median_house_value", "penguins": "species", "mammography": "last"}
PEERS = {
    "HistGradientBoosting": table_peers.boosting,
    "LightGBM": table_peers.lightgbm,
    "RealMLP": table_peers.realmlp,
    "plain MLP": table_peers.plain_mlp,
}
OUTSIDE = 13  # seconds of a run that `budget.time` does not count: start-up, the test, the export and MLflow


def paceline(file, label, seconds):
    budget = f"budget={{time: {max(seconds - OUTSIDE, 1)}}}"
    command = [sys.executable, "-m", "paceline", "run", file, "--label", label, "--set", budget, "--json"]
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(command, env=os.environ | {"PACELINE_HOME": home}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    test = json.loads(done.stdout)["best"]["test_error"]
    return test.get("objective", test)["ensemble"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(LABELS))
    parser.add_argument("--seconds", type=float, default=120, help="for each method on each table")
    options, results = parser.parse_args(), {}
    for name in options.tables:
        file, label, seconds = data_dir() / "tables" / f"{name}.csv", LABELS[name], options.seconds
        problem = Problem.of(*read_spec(file, label=label))
        test = problem.read_test()
        table = table_peers.Table.of(problem.dataset, test, problem.space.spec.folds)
        for method in ("paceline", "paceline in a fifth", *PEERS):
            start = time.time()
            if method in PEERS:
                loss = table.loss(test.y.squeeze(), PEERS[method](table, seconds))
            else:
                loss = paceline(file, label, seconds if method == "paceline" else seconds / 5)
            results[name, method] = loss
            print(f"{name:12} {method:22} {loss:10.5g} in {time.time() - start:3.0f} s", flush=True)
    for ours, peer in [*(("paceline", peer) for peer in PEERS), ("paceline in a fifth", "plain MLP")]:
        ratios = [results[name, ours] / results[name, peer] for name in options.tables]
        print(f"{ours} over {peer}:", *(f"{ratio:.3f}" for ratio in ratios), f"mean {geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()

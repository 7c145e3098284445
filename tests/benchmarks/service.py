"""Latency of the service under load: python -m tests.benchmarks.service [--trials 200 --seconds 1 --no-training]

A real `paceline serve` holds a large study to which another process keeps adding trials, as a GPU's driver would, while
a second, real study trains on its Ray head. Each client sends its next request as soon as it has an answer. The peer is
optuna-dashboard, if installed, asked only for the trials that are new, on the same journal and under the same load.
"""

import argparse
import http.client
import itertools
import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from paceline.search.spec.parsing import read_spec
from paceline.search.studies import Studies
from tests.api import made_up
from tests.api.served import SCRIPTS, Served, chromium, sign_in
from tests.processes import free_port, until

TRIALS_A_SECOND = 10


def keep_adding(first):
    study = Studies().get("large")
    for number in itertools.count(first):
        made_up.add_trial(study, number)
        if (number - first) % TRIALS_A_SECOND == 0:
            made_up.beat(study, number)
        time.sleep(1 / TRIALS_A_SECOND)


def load(port, headers, path_of, clients, seconds):
    """Each request's milliseconds. `path_of` takes a count."""

    def client(offset, end):
        connection, times = http.client.HTTPConnection("127.0.0.1", port, timeout=300), []
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            connection.request("GET", path_of(offset + len(times)), headers=headers)
            response = connection.getresponse()
            assert response.read() and response.status == 200
            times.append(1000 * (time.perf_counter() - start))
        return times

    client(0, 0)  # reads the study for the first time
    with ThreadPoolExecutor(clients) as pool:
        ends = [time.perf_counter() + seconds] * clients
        return np.concatenate(list(pool.map(client, range(clients), ends)))


def peer(journal, trials, clients, seconds):
    port = free_port()
    command = [SCRIPTS / "optuna-dashboard", journal, "--host", "127.0.0.1", "--port", str(port), "--quiet"]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_up)
            after = max(trials, len(Studies().get("large").trials()) - 50)
            return load(port, {}, lambda _: f"/api/studies/0?after={after}", clients, seconds)
        finally:
            process.kill()


def open_view(served):
    """Seconds to the figures and the table, the first plot, and Plotly's version of it, in a new browser."""
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        sign_in(page, served.url, served.token)
        page.goto("about:blank")
        start = time.perf_counter()
        page.goto(f"{served.url}/#/studies/large", wait_until="commit")
        marks = []
        for selector in (".trials tbody tr", ".history svg", ".history .main-svg"):
            page.wait_for_function("selector => document.querySelector(selector) !== null", arg=selector, polling=20)
            marks.append(time.perf_counter() - start)
        return marks


def measure(served, args):
    if not args.no_training:
        spec, _ = read_spec("digits", ["budget.trials=10000"])
        served.client.post("/studies", content=spec.model_dump_json()).raise_for_status()
        until(lambda: served.client.get("/studies/digits").json()["epochs"])
    headers, sorts = {"Authorization": f"Bearer {served.token}"}, ("value", "-number", "params.eta")

    def page(count):
        return f"/studies/large/trials?sort={sorts[count % 3]}&offset={50 * count % args.trials}"

    rows = {
        "status": load(served.port, headers, lambda _: "/studies/large", args.clients, args.seconds),
        "a sorted page of 50 trials": load(served.port, headers, page, args.clients, args.seconds),
    }
    view = shutil.which("chromium") and open_view(served)
    theirs = None
    if (SCRIPTS / "optuna-dashboard").exists():
        theirs = rows["optuna-dashboard"] = peer(served.home / "optuna.log", args.trials, args.clients, args.seconds)

    print(f"{args.trials:,} trials, {args.clients} clients, {'no' if args.no_training else 'with'} real training\n")
    print("| Request | Answers | Median, ms | 95th percentile, ms | The peer's 95th percentile over this |")
    print("| --- " * 5 + "|")
    for name, times in rows.items():
        median, p95 = np.percentile(times, [50, 95])
        ratio = "" if theirs is None else f"{np.percentile(theirs, 95) / p95:.1f}"
        print(f"| {name} | {len(times)} | {median:.0f} | {p95:.0f} | {ratio} |")
    if view:
        text = "The study view shows its table after {:.2f} s, a plot after {:.2f} s, and Plotly's after {:.2f} s."
        print(f"\n{text.format(*view)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=8, help="of load for each row")
    parser.add_argument("--no-training", action="store_true", help="leave out the real study")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        served = Served(Path(folder, "home"))
        os.environ.clear()
        os.environ.update(served.environment)
        made_up.study("large", args.trials, "running", budget=100_000)
        writer = multiprocessing.get_context("spawn").Process(target=keep_adding, args=[args.trials], daemon=True)
        writer.start()
        with served.start():
            measure(served, args)
        writer.kill()


if __name__ == "__main__":
    main()

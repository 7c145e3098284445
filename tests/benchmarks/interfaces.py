"""Each feature through each interface, at one size and at ten times that. The network is tiny, so overheads show."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from subprocess import run

import numpy as np

from paceline.models.data.loading import load
from tests.api.served import Served, read_events
from tests.processes import paceline, tiny_spec

SECONDS = defaultdict(list)


def timed(label, work):
    start = time.perf_counter()
    work()
    SECONDS[label].append(time.perf_counter() - start)


def command(*arguments):
    return partial(paceline, *arguments, check=True)


def python(code):
    return partial(run, [sys.executable, "-c", f"import paceline.search as s; {code}"], check=True, capture_output=True)


def write_spec(folder, name, trials):
    spec = tiny_spec({"epochs": 2}, name=f"{name}-{trials}", budget={"trials": trials})
    (file := folder / f"{spec['name']}.json").write_text(json.dumps(spec))
    return file


def without_the_service(folder, trials, rows):
    name, images = f"cli-{trials}", folder / "images.npy"
    np.save(images, np.resize(load("digits")[0].x, (rows, 1, 8, 8)))
    timed("A study: `paceline run`", command("run", write_spec(folder, "cli", trials)))
    spec = write_spec(folder, "python", trials)
    timed("A study: Python", python(f"assert s.run({str(spec)!r}).state == 'finished'"))
    timed("`paceline run` of a finished study", command("run", folder / f"{name}.json"))
    timed("`paceline list`", command("list"))
    timed("`paceline show`", command("show", name))
    timed("`paceline rerun`", command("rerun", name, trials - 1))
    timed("`paceline predict`", command("predict", name, images))
    timed("Python: `load(name).trials`", python(f"s.load({name!r}).trials"))


def through_the_service(served, folder, trials):
    def post():
        accepted = served.client.post("/studies", content=write_spec(folder, "http", trials).read_bytes())
        with served.client.stream("GET", f"{accepted.headers['location']}/events") as stream:
            assert list(read_events(stream.iter_lines()))[-1][1]["state"] == "finished"

    def submit():
        with served.ray_job("submit", "--", "paceline", "run", write_spec(folder, "job", trials)) as job:
            output = job.communicate()[0]
        assert job.returncode == 0, output

    timed("A study: `ray job submit`", submit)
    timed("A study: `POST /studies`", post)
    for route in ("trials?format=csv", "plots/importance", "model"):
        url = f"/studies/http-{trials}/{route}"
        timed(f"`GET .../{route}`", lambda url=url: served.client.get(url).raise_for_status())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--rows", type=int, default=10_000, help="to predict")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        served = Served(folder / "home")
        os.environ.clear()
        os.environ.update(served.environment)
        for factor in (1, 10):
            without_the_service(folder, factor * args.trials, factor * args.rows)
        with served.start():
            for factor in (1, 10):
                through_the_service(served, folder, factor * args.trials)
    print(f"| Seconds | {args.trials} trials, {args.rows:,} rows | Ten times that |\n| --- | --- | --- |")
    for label, (usual, tenfold) in SECONDS.items():
        print(f"| {label} | {usual:.2f} | {tenfold:.2f} |")


if __name__ == "__main__":
    main()

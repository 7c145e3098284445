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
import pandas as pd

from paceline.models.data.loading import load
from tests.api.served import Served, read_events
from tests.processes import paceline, tiny_spec

SECONDS = defaultdict(list)
TABLE_SPEC = {"model": "auto", "params": {"epochs": 2}, "budget": {"trials": 4}}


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


def write_table(folder, rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.standard_normal((rows, 10)).round(4)).add_prefix("number")
    frame = frame.assign(**{f"kind{n}": random.choice([*"abcde", None], rows) for n in range(10)})
    frame.assign(label=frame.number0 + frame.number1 > 0).to_csv(file := folder / f"table-{rows}.csv", index=False)
    return file


def with_a_table(folder, rows):
    name = (file := write_table(folder, rows)).stem
    small = [f"--set={key}={json.dumps(value)}" for key, value in TABLE_SPEC.items()]
    timed("A table, 4 trials: `paceline run FILE`", command("run", file, "--label", "label", *small))
    spec = TABLE_SPEC | {"name": f"frame-{rows}", "data": {"label": "label"}}
    timed(
        "A table, 4 trials: Python, from a frame",
        python(f"import pandas; s.run({spec}, data=pandas.read_csv('{file}')).model"),
    )
    timed("`paceline predict --proba` of that table", command("predict", name, file, "--proba"))
    timed("`paceline export`", command("export", name, folder / name))
    timed("`paceline export --onnx`", command("export", name, folder / f"{name}-onnx", "--onnx"))
    timed("Python: `load_model(folder).predict`", python(f"s.load_model('{folder / name}').predict('{file}')"))


def with_a_function(folder, trials):
    (folder / "script.py").write_text("def objective(trial):\n    return trial.suggest_float('x', -1, 1) ** 2\n")
    spec = {"name": f"function-{trials}", "train": "script.py:objective", "budget": {"trials": trials}}
    (file := folder / "function.json").write_text(json.dumps(spec))
    timed("A training function: `paceline run`", command("run", file))
    timed("`paceline trials --csv`", command("trials", spec["name"], "--csv"))
    timed("`paceline compare`", command("compare", spec["name"], f"cli-{trials}"))
    timed("`paceline delete`", command("delete", spec["name"]))


def finish(served, content):
    accepted = served.client.post("/studies", content=content, timeout=120)
    with served.client.stream("GET", f"{accepted.headers['location']}/events") as stream:
        assert list(read_events(stream.iter_lines()))[-1][1]["state"] == "finished"


def table_through_the_service(served, folder, rows):
    def send(route):
        files = {"file": ("table.csv", (folder / f"table-{rows}.csv").read_bytes())}
        return served.client.post(route, files=files, timeout=120).raise_for_status()

    def study():
        data = {"path": send("/datasets").json()["path"], "label": "label"}
        finish(served, json.dumps(TABLE_SPEC | {"name": f"uploaded-{rows}", "data": data}))

    timed("A table, 4 trials: upload and `POST /studies`", study)
    timed("`POST .../predict` of that table", partial(send, f"/studies/uploaded-{rows}/predict"))


def through_the_service(served, folder, trials):
    def submit():
        with served.ray_job("submit", "--", "paceline", "run", write_spec(folder, "job", trials)) as job:
            output = job.communicate()[0]
        assert job.returncode == 0, output

    timed("A study: `ray job submit`", submit)
    timed("A study: `POST /studies`", partial(finish, served, write_spec(folder, "http", trials).read_bytes()))
    for route in ("trials?format=csv", "plots/importance", "model"):
        url = f"/studies/http-{trials}/{route}"
        timed(f"`GET .../{route}`", lambda url=url: served.client.get(url).raise_for_status())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--rows", type=int, default=10_000, help="to predict, and of a table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        served = Served(folder / "home")
        os.environ.clear()
        os.environ.update(served.environment)
        for factor in (1, 10):
            without_the_service(folder, factor * args.trials, factor * args.rows)
            with_a_table(folder, factor * args.rows)
            with_a_function(folder, factor * args.trials)
        with served.start():
            for factor in (1, 10):
                through_the_service(served, folder, factor * args.trials)
                table_through_the_service(served, folder, factor * args.rows)
    print(f"| Seconds | {args.trials} trials, {args.rows:,} rows | Ten times that |\n| --- | --- | --- |")
    for label, (usual, tenfold) in SECONDS.items():
        print(f"| {label} | {usual:.2f} | {tenfold:.2f} |")


if __name__ == "__main__":
    main()

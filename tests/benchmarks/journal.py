"""What a large study in the journal costs its neighbours: python -m tests.benchmarks.journal [--trials 20000]

The peer is Optuna's own journal storage, which replays the whole file to list its studies.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.processes import PACELINE, tiny_spec

FILL = "from tests.api import made_up; made_up.study('small', 5); made_up.study('large', {})"
DELETE = "from paceline.search.studies import Studies; Studies().get('large').delete()"
PEER = "import optuna.storages.journal as j; j.JournalStorage(j.JournalFileBackend({!r})).get_all_studies()"


def cost(*command):
    """Seconds, and the megabytes that the largest of its processes held at most."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1000:.0f} MB"


def measure(folder, trials):
    journal, spec = folder / "home" / "optuna.log", folder / "study.json"
    os.environ["PACELINE_HOME"] = str(journal.parent)
    spec.write_text(json.dumps(tiny_spec()))
    subprocess.run([sys.executable, "-c", FILL.format(trials)], check=True)
    return {
        "The file": f"{journal.stat().st_size / 1e6:.1f} MB",
        "The first `paceline list`": cost(*PACELINE, "list"),
        "A later one": cost(*PACELINE, "list"),
        "Optuna lists the studies": cost(sys.executable, "-c", PEER.format(str(journal))),
        "`paceline show` of a small study": cost(*PACELINE, "show", "small"),
        "`paceline run` of a tiny study": cost(*PACELINE, "run", spec),
        "Deleting the large study": cost(sys.executable, "-c", DELETE),
        "The file after that": f"{journal.stat().st_size / 1e6:.1f} MB",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=20_000)
    sizes, columns = (5, parser.parse_args().trials), []
    for trials in sizes:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), trials))
    print("| | Beside {:,} trials | Beside {:,} |\n| --- | --- | --- |".format(*sizes))
    for label in columns[0]:
        print(f"| {label} | {' | '.join(column[label] for column in columns)} |")


if __name__ == "__main__":
    main()

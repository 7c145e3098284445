"""Load time and peak memory of each format at two sizes: python -m tests.benchmarks.loading [--rows 600 6000]"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from paceline.models.data.loading import load
from paceline.models.data.source import Files
from tests.models.data import saving


def measure(warm_up, path, side):
    """Runs in a process of its own. A first, tiny load keeps the libraries' start-up out of both figures."""
    load(Files(path=warm_up, shape=(side, side)))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far, which includes the parent's
    before, start = psutil.Process().memory_info().rss, time.process_time()
    dataset, _ = load(Files(path=path, shape=(side, side)))
    seconds = time.process_time() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps([seconds, (peak - before) / 2**20, dataset.fingerprint]))


def images(rows, side):
    """A thousand images over and over, since encoding each anew would take longer than the benchmark."""
    x, y = saving.sample(1000, (side, side), classes=10)
    return np.resize(x, (rows, side, side)), np.resize(y, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[60_000, 600_000])
    parser.add_argument("--side", type=int, default=4)
    parser.add_argument("--formats", nargs="+", choices=saving.FORMATS, default=list(saving.FORMATS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure, args.side)

    small, large = args.rows
    print(f"| Format | CPU s, {small:,} | CPU s, {large:,} | Growth | MiB, {small:,} | MiB, {large:,} | Growth |")
    print("| --- " * 7 + "|")
    fingerprints = set()
    for name in args.formats:
        results = []
        for rows in args.rows:
            with tempfile.TemporaryDirectory() as folder:
                paths = [
                    str(saving.FORMATS[name](Path(folder, stem), *images(count, args.side)))
                    for stem, count in [("tiny", 30), ("data", rows)]
                ]
                command = [sys.executable, "-m", __spec__.name, "--side", str(args.side), "--measure", *paths]
                results.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
        (t1, m1, f1), (t2, m2, f2) = results
        fingerprints.add((f1, f2))
        print(
            f"| {name} | {t1:.2f} | {t2:.2f} | {t2 / t1:.1f}x | {m1:.0f} | {m2:.0f} | {m2 / max(m1, 0.1):.1f}x |",
            flush=True,
        )
    assert len(fingerprints) == 1, "the formats gave different arrays"


if __name__ == "__main__":
    main()

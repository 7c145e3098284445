"""Load time and peak memory of each format at two sizes: python -m tests.benchmarks.loading [--rows 600 6000]

With --mixed, of a CSV file with 40 columns of numbers, categories, booleans, dates, blanks and identifiers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from paceline.models.data.loading import load
from paceline.models.data.source import Files
from tests.models.data import saving

SECONDS, MIB = 10, 2048  # the aim for a million mixed rows


def measure(warm_up, path, side):
    """Runs in a process of its own. A first, tiny load keeps the libraries' start-up out of both figures."""
    shape = (side, side) if side else None
    load(Files(path=warm_up, shape=shape))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far, which includes the parent's
    before, start = psutil.Process().memory_info().rss, time.process_time()
    dataset, _ = load(Files(path=path, shape=shape))
    seconds = time.process_time() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps([seconds, (peak - before) / 2**20, dataset.fingerprint, peak / 2**20]))


def images(rows, side):
    """A thousand images over and over, since encoding each anew would take longer than the benchmark."""
    x, y = saving.sample(1000, (side, side), classes=10)
    return np.resize(x, (rows, side, side)), np.resize(y, rows)


def mixed(stem, rows):
    """A label, 24 columns of numbers (a third with blanks), 10 of categories, 3 booleans, 2 dates and a key."""
    random, path = np.random.default_rng(0), stem.with_suffix(".csv")
    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            count = min(100_000, rows - start)
            table = {"key": [f"K-{row:x}z" for row in range(start, start + count)]}
            for number in range(24):
                values = random.normal(100, 30, count).round(number % 4)
                table[f"number{number}"] = pa.array(values, mask=random.random(count) < 0.05 * (number % 3 == 0))
            for number, size in enumerate([2, 3, 3, 4, 5, 6, 8, 10, 12, 30]):
                table[f"kind{number}"] = random.choice(["", *(f"kind {own}" for own in range(size - 1))], count)
            table |= {f"flag{number}": random.random(count) < 0.3 for number in range(3)}
            table["day"] = np.datetime64("2020-01-01") + random.integers(1500, size=count)
            table["moment"] = np.datetime64("2020-01-01T00:00:00") + random.integers(10**8, size=count)
            table["label"] = random.choice(["no", "yes"], count)
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(pa.table(table), file, options)
    return path


def measured(save, sizes, side):
    """For each number of rows: CPU seconds, the rise in MiB, the fingerprint and the whole process's peak in MiB."""
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            paths = [str(save(Path(folder, stem), count)) for stem, count in [("tiny", 300), ("data", rows)]]
            command = [sys.executable, "-m", __spec__.name, "--side", str(side), "--measure", *paths]
            yield json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def check_mixed(sizes):
    for rows, (seconds, rise, _, peak) in zip(sizes, measured(mixed, sizes, 0), strict=True):
        print(f"{rows:,} rows: {seconds:.1f} CPU seconds, {rise:,.0f} MiB more, {peak:,.0f} MiB in all", flush=True)
    share = max(rows / 1e6, 1)
    assert seconds <= SECONDS * share and peak <= MIB * share, f"the aim is {SECONDS} s and {MIB} MiB a million rows"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2)
    parser.add_argument("--mixed", action="store_true")
    parser.add_argument("--side", type=int, default=4)
    parser.add_argument("--formats", nargs="+", choices=saving.FORMATS, default=list(saving.FORMATS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure, args.side)
    if args.mixed:
        return check_mixed(args.rows or [100_000, 1_000_000])

    small, large = args.rows or [60_000, 600_000]
    print(f"| Format | CPU s, {small:,} | CPU s, {large:,} | Growth | MiB, {small:,} | MiB, {large:,} | Growth |")
    print("| --- " * 7 + "|")
    fingerprints = set()
    for name in args.formats:

        def save(stem, rows, name=name):
            return saving.FORMATS[name](stem, *images(rows, args.side))

        (t1, m1, f1, _), (t2, m2, f2, _) = measured(save, [small, large], args.side)
        fingerprints.add((f1, f2))
        print(
            f"| {name} | {t1:.2f} | {t2:.2f} | {t2 / t1:.1f}x | {m1:.0f} | {m2:.0f} | {m2 / max(m1, 0.1):.1f}x |",
            flush=True,
        )
    assert len(fingerprints) == 1, "the formats gave different arrays"


if __name__ == "__main__":
    main()

"""A whole study of LeNet, start-up included, beside the same trials as a bare PyTorch loop on each of two cores."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, BATCH, TRIALS = 9600, 64, 8  # 150 steps an epoch


def loop(file, epochs, trials):
    import torch

    from tests.benchmarks.peers import trainer
    from tests.benchmarks.public_nets import lenet

    torch.set_num_threads(1)
    data = {name: torch.tensor(array) for name, array in np.load(file).items()}
    x, check = (data[name].div(255).contiguous(memory_format=torch.channels_last) for name in ("x_train", "x_val"))
    for _ in range(trials):
        net = lenet(10).to(memory_format=torch.channels_last)
        step, _ = trainer(net, 0.01, lambda1=0)
        for _ in range(epochs):
            for rows in torch.randperm(ROWS).split(BATCH):
                step(x[rows], data["y_train"][rows])
            with torch.no_grad():
                torch.nn.functional.cross_entropy(torch.cat([*map(net, check.split(256))]), data["y_val"]).item()


def main():
    from paceline.search.spec.study_spec import parse_spec
    from tests.benchmarks import peers, study

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs, random = parser.parse_args().epochs, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        arrays = {}
        for split, rows in (("train", ROWS), ("val", 1000), ("test", 100)):
            arrays[f"x_{split}"] = random.integers(256, size=(rows, 3, 32, 32), dtype=np.uint8)
            arrays[f"y_{split}"] = np.arange(rows) % 10
        np.savez(file := Path(folder, "images.npz"), **arrays)
        params = {"eta": {"low": 0.003, "high": 0.02}, "epochs": epochs, "batch_size": BATCH}
        spec = {"name": "lenet", "model": f"{Path(__file__).with_name('public_nets.py')}:lenet", "params": params}
        spec |= {"data": {"path": str(file)}, "confirm": "none", "pruner": "none", "scored_at": "last"}
        ours = study.timed("paceline", parse_spec(spec), TRIALS, "paceline", "run", "--json")[0]
        os.environ.update(peers.KEEP_MEMORY)
        start = time.perf_counter()
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.starmap(loop, [(file, epochs, TRIALS // 2)] * 2)
        theirs = time.perf_counter() - start
    print(f"paceline {ours:.0f} s, two bare loops {theirs:.0f} s: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()

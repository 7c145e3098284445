"""Whole studies beside stock Ray Tune (see `stock_tune`), each in a fresh process, timed from start to end."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from paceline.models.data.loading import load
from paceline.models.home import data_dir
from paceline.search.spec.parsing import read_spec
from tests.benchmarks.peers import HAS_BF16

ROOT = Path(__file__).parents[2]
UNPRUNED = ("confirm=none", "pruner=none", "scored_at=last", "baseline={}")
SERVERS = ("PACELINE_STORAGE", "PACELINE_STORE", "PACELINE_DEVICE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS")
OWN_PARAMS = {
    "eta": {"low": 0.003, "high": 0.1, "log": True},
    "lambda2": {"low": 1e-6, "high": 1e-3, "log": True},
    "dropout": {"low": 0, "high": 0.5},
}


@dataclass(frozen=True)
class Size:
    """On a GPU the peers get fewer trials, so that each side runs for minutes and its start-up weighs about alike."""

    target: float | None  # times the best stock Tune, in trials an hour; None for no peer
    epochs: int
    trials: int
    peer_trials: int | None = None
    graph_trials: int | None = None


@dataclass(frozen=True)
class Case:
    title: str
    preset: str
    changes: tuple[str, ...]
    sizes: dict[str, Size]  # by device


def own(name, title, cpu, gpu, **more):
    model = f"model={json.dumps(f'{ROOT}/examples/benchmark_nets.py:{name}')}"
    return Case(
        f"Your own {title}",
        "usps",
        (*UNPRUNED, model, f"params={json.dumps(OWN_PARAMS | more)}"),
        {"cpu": cpu, "gpu": gpu},
    )


CASES = {
    "digits": Case(
        "S-ResNet, 8 layers, digits",
        "digits",
        ("confirm=none", "pruner=asha", "scored_at=last"),
        {"cpu": Size(3, 12, 32)},
    ),
    "usps-short": Case("S-ResNet, 54 layers, USPS", "usps", UNPRUNED, {"cpu": Size(2, 2, 2)}),
    "mlp": own("mlp", "MLP", Size(2, 10, 32), Size(10, 20, 1024, 72, 72)),
    "mlp-width": own(
        "mlp", "MLP, width searched", Size(3, 10, 32), Size(10, 20, 1024, 72, 72), hidden={"low": 16, "high": 512}
    ),
    "cnn": own("cnn", "CNN", Size(3, 6, 16), Size(10, 20, 1024, 72, 72)),
    "transformer": own("transformer", "transformer", Size(2, 4, 10), Size(10, 20, 512, 72, 72)),
    "usps": Case("S-ResNet, 54 layers, USPS", "usps", UNPRUNED, {"gpu": Size(30, 25, 384, 24, 72)}),
    "usps-full": Case("The usps preset", "usps", (), {"gpu": Size(None, 100, 256)}),
    "dbn": Case("DBN, MNIST", "mnist-dbn", UNPRUNED, {"gpu": Size(10, 10, 256, 48, 48)}),
}


def timed(label, spec, trials, *command, inspect=lambda home: {}):
    """Runs a side with state of its own, and prints its row. Returns its seconds, its trials an hour and its JSON.

    The JSON gains what `inspect` finds in its home.
    """
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        file = Path(folder, "study.json")
        file.write_text(json.dumps(spec.model_dump(mode="json") | {"budget": {"trials": trials}}))
        environment = {name: value for name, value in os.environ.items() if name not in SERVERS} | {
            "PACELINE_HOME": folder,
            "PACELINE_DATA_DIR": str(data_dir()),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", *command, file], cwd=folder, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{label} failed:\n{done.stderr[-4000:]}")
        found = inspect(folder)
    result = found | json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))
    if failed := result.get("counts", {}).get("failed"):
        sys.exit(f"{label}: {failed} trials failed, so its rate would mean nothing")
    rate, epochs = 3600 * trials / seconds, result["epochs"]
    figures = f"{trials:7}{epochs:8}{seconds:9.1f}{rate:10.0f}{epochs / seconds:10.2f}{result['best']['value']:11.4f}"
    print(f"{label:38}{figures}", flush=True)
    return seconds, rate, result


def share_of_engine(spec, summary):
    from paceline.models.sresnet import SResNetParams
    from tests.benchmarks import engine

    params, (dataset, _) = SResNetParams(**spec.values({"eta": engine.ETA})), load(spec.data)
    alone, _ = engine.run(partial(engine.cohort, dataset.schema.input_shape, params), 1, 5, {})
    return summary["epochs"] * (dataset.train_size // params.batch_size) / summary["elapsed"] / alone


def sized(name, device, tiny):
    case = CASES[name]
    changes = [*case.changes, f"name={name}", f"resources.device={device}"]
    size = Size(next(iter(case.sizes.values())).target, 2, 2) if tiny else case.sizes[device]
    if tiny:
        changes += ["data=digits", *["params.depth=4"] * name.startswith(("digits", "usps"))]
    return read_spec(case.preset, [*changes, f"params.epochs={size.epochs}"])[0], size


def compare(name, device, options):
    """Returns how many times as fast as the best stock Tune paceline is, if the case has a peer."""
    spec, size = sized(name, device, options.tiny)
    load(spec.data)  # no side pays for the download
    print(f"\n{name}, on the {device.upper()}")
    print(f"{'':38}{'trials':>7}{'epochs':>8}{'seconds':>9}{'trials/h':>10}{'epochs/s':>10}{'best loss':>11}")

    def typical(*arguments):
        return sorted((timed(*arguments) for _ in range(options.repeats)), key=lambda run: run[0])[options.repeats // 2]

    seconds, ours, summary = typical("paceline", spec, size.trials, "paceline", "run", "--json")
    if size.target is None:
        print(f"From the start to the exported model: {seconds / 60:.1f} minutes")
        return None

    def best_peer(trials, settings):
        module, trials = "tests.benchmarks.stock_tune", trials or size.trials
        return max(typical(f"stock Tune, {label}", spec, trials, module, *flags)[1] for label, flags in settings)

    if device == "cpu":
        cores = [(f"{n} CPU a trial", [f"--cpus={n}"]) for n in options.cpus]
        halved = [(f"{label}, bf16", [*flags, "--bf16"]) for label, flags in cores if HAS_BF16]
        stock = best_peer(size.peer_trials, cores + halved)
    else:
        shares = [(f"1/{n} GPU", [f"--sharing={n}"]) for n in options.sharing]
        stock = best_peer(size.peer_trials, shares)
        graphed = best_peer(size.graph_trials, [(f"{n}, CUDA graph", [*flags, "--graph"]) for n, flags in shares])
        print(f"paceline is {ours / graphed:.2f}x stock Tune with a CUDA graph in each trial")
    print(f"paceline is {ours / stock:.2f}x stock Tune (target {size.target}x), on its {summary['engine']} engine")
    if name == "usps":
        print(f"Once its worker is up, it runs at {share_of_engine(spec, summary):.0%} of its engine (target 85%)")
    return ours / stock


def plot(ratios, machine, file):
    """The README's figure: each case's speed as a multiple of stock Tune's."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7, 0.9 + 0.36 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([CASES[name].title for name in ratios], list(ratios.values()), 0.6, color="#2563eb")
    axes.bar_label(bars, fmt="%.1fx", padding=4)
    axes.axvline(1, color="#ea580c", label="stock Ray Tune")
    axes.set(xlabel=f"Trials an hour, relative to stock Ray Tune ({machine})", xmargin=0.1)
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paceline"}):
        figure.savefig(file, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--cpu", action="store_true", help="leave the GPU out")
    parser.add_argument("--cpus", nargs="+", type=int, default=[1], help="cores a trial, for the peer; its best counts")
    parser.add_argument("--sharing", nargs="+", type=int, default=[4, 8, 12], help="likewise, trials on a GPU")
    parser.add_argument("--repeats", type=int, default=1, help="of each side; the median counts")
    parser.add_argument("--plot", type=Path, help="a file to draw the ratios into")
    parser.add_argument("--tiny", action="store_true", help="a smoke test")
    options = parser.parse_args()
    gpu = torch.cuda.is_available() and not options.cpu
    if lacking := [name for name in options.cases if not gpu and "cpu" not in CASES[name].sizes]:
        parser.error(f"{', '.join(lacking)}: needs a GPU")
    machine = f"{os.cpu_count()} CPU cores{f', {torch.cuda.get_device_name()}' if gpu else ''}"
    print(f"{machine}, torch {torch.__version__}")
    devices = {name: "gpu" if gpu and "gpu" in CASES[name].sizes else "cpu" for name in options.cases}
    ratios = {name: ratio for name, device in devices.items() if (ratio := compare(name, device, options))}
    if options.plot:
        plot(ratios, machine, options.plot)


if __name__ == "__main__":
    main()

"""The stages of `gpu`. Each takes the figures that it has so far, and yields (name, function) for every figure."""

import os
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
# The S-ResNet's kernels come first. The tests check each engine against the plain module under torch.optim.
PARITY = (
    "sresnet/test_engines.py",
    "training",
    "engines",
    "dbn",
    "custom",
)
TILES = {
    "convolution.PIXELS": (64, 256),
    "convolution.FILTER_ROWS": (32, 128),
    "convolution.CHUNK": (1024, 4096, 8192),
    "activation.ELEMENTS": (1024, 4096),
    "activation.TILES_PER_SUM": (2, 8, 16),
    "pooling.ELEMENTS": (2048,),
}


def parity(figures, folder, tiny):
    def tests(path):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", f"tests/models/{path}"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()[-1]

    for path in ("engines",) if tiny else PARITY:
        yield path, partial(tests, path)


def engines(shapes, figures, folder, tiny, compiled=False):
    from tests.benchmarks import engine

    def rate(make, processes, environment):
        steps, memory = engine.run(make, processes, 0.1 if tiny else 4, environment)
        return {"member_steps_per_second": steps, "peak_gib": memory}

    def ratio(shape):
        rates = {key: row["member_steps_per_second"] for key, row in figures.items() if key.startswith(f"{shape}, ")}
        ours = [rates.pop(key) for key in list(rates) if "paceline" in key]
        return max(ours) / max(rates.values())

    options = SimpleNamespace(slots=None, processes=1 if tiny else 12, compile=compiled and not tiny)
    for shape in shapes[:1] if tiny else shapes:
        for name, *method in engine.methods(*engine.network(shape, tiny), options):
            if len(shapes) == 1 or not name.startswith("eager"):  # graphs are several times faster
                yield f"{shape}, {name}", partial(rate, *method)
        yield f"{shape}: times the best peer", partial(ratio, shape)


def against_tune(cases, peers, figures, folder, tiny):
    """Twelve trials share the card on the peer's side, which is the best that was found for it."""
    import torch

    from tests.benchmarks import study

    def side(spec, trials, *command):
        seconds, rate, result = study.timed(spec.name, spec, trials, *command)
        row = {"trials": trials, "seconds": seconds, "trials_per_hour": rate, "best": result["best"]["value"]}
        return row | {key: result[key] for key in ("engine", "notes", "epochs", "elapsed") if key in result}

    def ratio(name, peer):
        return figures[f"{name}, paceline"]["trials_per_hour"] / figures[f"{name}, {peer}"]["trials_per_hour"]

    gpu = torch.cuda.is_available()
    for name in cases:
        spec, size = study.sized(name, "gpu" if gpu else "cpu", tiny)
        yield f"{name}, paceline", partial(side, spec, size.trials, "paceline", "run", "--json")
        stock = "tests.benchmarks.stock_tune", *[f"--sharing={2 if tiny else 12}"] * gpu
        sides = {"stock Tune": (size.peer_trials, stock), "Tune with graphs": (size.graph_trials, (*stock, "--graph"))}
        for peer in peers if gpu else ["stock Tune"]:
            trials, command = sides[peer]
            yield f"{name}, {peer}", partial(side, spec, trials or size.trials, *command)
            yield f"{name}: times {peer}", partial(ratio, name, peer)


def tiles(figures, folder, tiny):
    """The fused engine's rate on USPS, with one size at a time changed from the present ones."""
    import torch

    from paceline.models.engines.graphs import Graph
    from paceline.models.training import timing
    from tests.benchmarks import engine

    def rate(slots=None):
        cohort = engine.make_cohort(*engine.network("usps", tiny), slots)
        assert cohort.engine.name == "fused", "the fused engine failed its check"
        cohort.train_steps(Graph.REAL_STEPS)
        torch.cuda.synchronize()
        return cohort.slots / timing.step_seconds(cohort, 0.1 if tiny else 2)

    def changed(module, name, value):
        with patch.object(import_module(f"paceline.models.engines.fused.{module}"), name, value):
            return rate()

    if not torch.cuda.is_available():
        return
    yield "as they are", rate
    for size, values in list(TILES.items())[-1:] if tiny else TILES.items():
        for value in values:
            yield f"{size} = {value}", partial(changed, *size.split("."), value)
    for slots in () if tiny else (16, 64):
        yield f"K = {slots}", partial(rate, slots)


def papers(tables, figures, folder, tiny):
    """A table that runs out of time goes on from its checkpoints."""
    from paceline.models.home import data_dir
    from paceline.search.tools.reproduce import reproduce

    def table(paper, epochs, only):
        with patch.dict(os.environ, PACELINE_DATA_DIR=str(data_dir()), PACELINE_HOME=str(folder / "checkpoints")):
            return asdict(reproduce(paper, 1 if tiny else 8, epochs, only))

    for paper, epochs, only in [("usps", 1, ["resnet"])] if tiny else tables:
        yield paper, partial(table, paper, epochs, only)


def offline(stage, *data_sets):
    """The stage, which fails at once for want of data and never downloads it."""

    def checked(figures, folder, tiny):
        from paceline.models.home import data_dir

        for name in data_sets:
            if not (data_dir() / name).is_dir():
                sys.exit(f"this stage needs {name} in PACELINE_DATA_DIR")
        return stage(figures, folder, tiny)

    return checked


STAGES = {
    "parity": parity,
    "engine": partial(engines, ["usps"], compiled=True),
    "study": offline(partial(against_tune, ["usps"], ["stock Tune"]), "usps"),
    "tiles": tiles,
    "usps-table": offline(partial(papers, [("usps", None, [])]), "usps"),
    "mnist-tables": offline(partial(papers, [("mnist-dbn", None, []), ("mnist", 20, ["maxout"])]), "mnist"),
    "other-shapes": partial(engines, ["mnist", "colour", "odd", "wide"]),
    "study-graphs": offline(partial(against_tune, ["usps"], ["Tune with graphs"]), "usps"),
    "study-dbn": offline(partial(against_tune, ["dbn"], ["stock Tune"]), "mnist"),
    **{
        f"study-{name}": offline(partial(against_tune, [name], ["stock Tune"]), "usps")
        for name in ("mlp", "cnn", "transformer")
    },
}

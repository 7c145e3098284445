"""The wall time that paceline takes to reach stock Tune's best confirmed loss, with each side's defaults.

Both search the same ranges with the same budget of trials. Tune has OptunaSearch, and by default prunes nothing. Each
trial that became a side's best is then trained again under fresh seeds, off the clock and in the same way for both.
So is paceline's winner, which counts from the end of its run.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np

from paceline.models.device import prepare
from paceline.models.home import data_dir
from paceline.search.checks.problem import Problem
from paceline.search.spec.parsing import read_spec
from paceline.search.storage.trials import ranked
from paceline.search.studies import Studies
from paceline.search.worker.messages import Assignment
from paceline.search.worker.training import Training
from tests.benchmarks import study

SEEDS = 5
CNN = f"model={json.dumps(f'{study.ROOT}/examples/benchmark_nets.py:cnn')}", f"params={json.dumps(study.OWN_PARAMS)}"
CASES = {
    "digits": ("digits", []),
    "cnn": ("usps", [*CNN, "params.epochs=8", "baseline={}", "budget={trials: 24}"]),
    "telco": ("tables/telco.csv", ["data.label=Churn"]),
}


def pose(name):
    source, changes = CASES[name]
    if "/" in source:
        source = data_dir() / source
        changes = [*changes, f"data.path={json.dumps(str(source))}"]
    return Problem.of(*read_spec(source, [*changes, f"name={name}", "resources.device=cpu"]))


def confirmed(problem, searched):
    """The least that the mean validation loss over fresh seeds gets."""
    spec = problem.space.spec.model_copy(update={"scored_at": "last", "confirm": None})
    work = [Assignment(str(seed), "trial", spec.values(searched), 10**6 + seed) for seed in range(SEEDS)]
    curves = {one.key: [] for one in work}
    for report in Training(spec, problem.space.model, problem.dataset, prepare(False), None).finish(work):
        curves[report.key] += [row["val_loss"] for row in report.curve]
    return min(np.nan_to_num(np.mean(losses), nan=math.inf) for losses in zip(*curves.values(), strict=False))


def side(problem, label, spec, *command):
    """Its seconds, and for each new best trial the seconds since the start and the confirmed loss."""

    def inspect(home):
        if not (journal := Path(home, "optuna.log")).exists():
            return {}
        trials = ranked(Studies(str(journal)).get(spec.name).trials(), spec)
        return {"complete": [(trial.ended, trial.value, trial.params) for trial in trials]}

    start, best, steps = time.time(), math.inf, []
    seconds, _, result = study.timed(label, spec, spec.budget.trials, *command, inspect=inspect)
    for ended, loss, searched in sorted(result["complete"], key=lambda trial: trial[:2]):
        if loss < best:
            best = loss
            steps.append((ended - start, confirmed(problem, searched)))
    if result["best"].get("test_error"):  # paceline's own confirmation may have chosen another leader
        steps.append((seconds, confirmed(problem, result["best"]["params"])))
    return seconds, steps


def plot(results, file):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((3 * len(results), 2.9), layout="constrained")
    for axes, (name, sides) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for (label, (seconds, steps)), colour in zip(sides.items(), ("#2563eb", "#ea580c"), strict=True):
            axes.step(*zip(*steps, (seconds, steps[-1][1]), strict=True), where="post", label=label, color=colour)
        axes.set(title=name, xlabel="Seconds", xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Confirmed validation loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "paceline"}):
        figure.savefig(file, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--plot", type=Path, help="a file to draw loss against time into")
    options, results = parser.parse_args(), {}
    for name in options.cases:
        spec = (problem := pose(name)).space.spec
        ours = side(problem, f"{name}, paceline", spec, "paceline", "run", "--json")
        unpruned = spec.model_copy(update={"pruner": "none", "confirm": None})
        whole, steps = theirs = side(problem, f"{name}, stock Tune", unpruned, "tests.benchmarks.stock_tune")
        results[name] = {"paceline": ours, "stock Ray Tune": theirs}
        found, target = min(steps[-4:], key=lambda step: step[1])  # as paceline would, it confirms four leaders
        print(
            f"Tune has {target:.4f} after {found:.0f} of its {whole:.0f} s. paceline ends at {ours[1][-1][1]:.4f}",
            end="",
        )
        reached = next((seconds for seconds, loss in ours[1] if loss <= target), None)
        print(
            f", and has Tune's after {reached:.0f} s: {whole / reached:.1f}x" if reached else ", and never has Tune's"
        )
        print(json.dumps(results[name]), flush=True)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()

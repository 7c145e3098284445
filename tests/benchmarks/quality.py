"""Search quality on recorded curves (see `recording`): paceline's defaults beside stock Tune and Optuna."""

import argparse
import math
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import fmean

import numpy as np
import optuna

from tests.benchmarks import recording, replay

TRIALS = 64  # whose epochs the peers get
SHARES = np.arange(1, 17) / 16  # of those epochs, at which the defaults are looked at


def _plain_tpe(task, seed, slots):
    sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
    return replay.paceline(task, seed, slots, sampler=sampler, pruner="none", scored_at="last")


METHODS = {
    "defaults": replay.paceline,
    "defaults, no pruning": partial(replay.paceline, pruner="none"),
    "TPE, no pruning": _plain_tpe,
    "Tune": replay.stock_tune,
    "Tune, ASHA": partial(replay.stock_tune, grace=0),
    "Tune, ASHA from a quarter": partial(replay.stock_tune, grace=0.25),
    "Optuna, Hyperband": replay.optuna_hyperband,
}


def log_losses(method, name, slots, seed, shares=SHARES):
    """Of the confirmed winner, after each share of the epochs."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    task = replay.task(name)
    finishes = replay.within(METHODS[method](task, seed, slots), shares[-1] * TRIALS * task.epochs)
    return [math.log(task.confirmed(finishes, share * TRIALS * task.epochs, seed)) for share in shares]


def survival(name, pruner, guided, slots, seed):
    """The share of the best tenth that is not pruned, and the share of all epochs that is trained."""
    task = replay.task(name)
    first = () if guided else random.Random(seed).sample(task.settings, TRIALS)
    rounds = list(replay.paceline(task, seed, slots, TRIALS, first, pruner=pruner))
    started = {setting for _, settings, _ in rounds for setting in settings}
    best = sorted(started, key=lambda setting: task.best[setting, seed % task.best.shape[1]])[: TRIALS // 10]
    kept = {finish.setting for finish in replay.within(rounds, math.inf)}
    return fmean(setting in kept for setting in best), rounds[-1][0] / (TRIALS * task.epochs)


def report_survival(name, slots, seeds, pool):
    for pruner, guided in (("auto", False), ("auto", True), ("asha", False)):
        kept, epochs = np.mean([*pool.map(partial(survival, name, pruner, guided, slots), seeds)], 0)
        trials = "the sampler's" if guided else "random"
        print(f"  {pruner}, on {trials} trials: keeps {kept:.0%} of the best tenth, in {epochs:.0%} of the epochs")


def report_speed(name, slots, seeds, pool, methods):
    print(f"  {'confirmed loss after':28}{'1/4':>9}{'1/2':>9}{'all':>9}{'± se':>7}{'defaults get there in':>23}")
    ours = None
    for method in ["defaults", *methods]:
        runs = np.array([*pool.map(partial(log_losses, method, name, slots), seeds)])
        losses, error = np.exp(runs.mean(0)), runs[:, -1].std(ddof=1) / math.sqrt(len(seeds))
        ours = losses if ours is None else ours
        needed = f"{SHARES[ours <= losses[-1]][0]:.0%}" if ours.min() <= losses[-1] else "more"
        print(f"  {method:28}{losses[3]:9.4f}{losses[7]:9.4f}{losses[-1]:9.4f}{error:7.1%}{needed:>23}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(recording.TASKS), help="those, or taskset-0 to taskset-7")
    parser.add_argument("--slots", type=int, default=2, help="trials at once")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS)[2:6], help="beside the defaults")
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--first-seed", type=int, default=2000, help="the defaults were chosen on lower ones")
    options = parser.parse_args()
    recording.record([name for name in options.tasks if name in recording.TASKS])
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for name in options.tasks:
            print(f"\n{name}, {options.slots} trials at once")
            if name in recording.TASKS:
                report_survival(name, options.slots, seeds, pool)
            report_speed(name, options.slots, seeds, pool, options.methods)


if __name__ == "__main__":
    main()

"""Search quality on the learning curves of small S-ResNets: paceline's defaults, random search and stock Tune."""

import argparse
import itertools
import math
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import optuna
from scipy.stats import spearmanr

from paceline.search.sampling import algorithms
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import MAX_TRIALS, Budget, StudySpec
from paceline.search.stages.coordinator import Coordinator
from paceline.search.stages.searching import derive_seed
from tests.benchmarks import curves
from tests.benchmarks.curves import MODEL
from tests.benchmarks.peers import asha
from tests.benchmarks.simulated import simulated_training, study_in_memory

# Trials at once, random search's trials, and seeds. Ours are the default's, the `usps` preset's, or a quarter.
SETTINGS = {"laptop": (2, 256, 200), "gpu": (32, 1024, 48), "laptop-short": (2, 64, 200), "gpu-short": (32, 256, 100)}
RIVAL_SEEDS = 12  # for the methods that prune, which draw many more trials and take far longer
SURVIVAL_SEEDS = 24
METHODS = ["defaults", "plain-tpe", "tpe/asha/3/0.25", "tune", "tune-same-rungs"]
PRUNERS = ["tpe/asha/3/0.1", "tpe/asha/3/0.25", "tpe/hyperband/3/0.25", "tpe/median/3/0.25"]


@dataclass(frozen=True)
class Finish:
    """A trial that trained to its last epoch."""

    spent: int  # the study's epochs by then
    loss: float
    values: dict


def search(spec, task, slots, warm_start=(), sampler=None):
    """Yields the epochs spent and the trials that finished after each round of the real coordinator."""
    study = study_in_memory(spec)
    study.set("warm_start", list(warm_start))
    coordinator, training = Coordinator(study, Space(spec, MODEL), sampler), simulated_training(spec, slots, task)
    values = {}
    while not coordinator.done:
        request = training.request("worker")
        reply = coordinator.exchange(request)
        training.apply(reply)
        values |= {assignment.key: assignment.values for assignment in reply.assignments}
        ended = [report for report in request.reports if report.end == "complete"]
        yield coordinator.epochs, [Finish(coordinator.epochs, r.curve[-1]["val_loss"], values[r.key]) for r in ended]
        if not training.urgent:  # else it has just learnt its cohort's size, and asks again
            training.train_epoch()


def stock_tune(spec, task, slots, same_rungs=False):
    """The same for Tune's own searcher and scheduler, called as its controller calls them."""
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    epochs, numbers, running, spent = spec.params["epochs"], itertools.count(), {}, 0
    searcher = OptunaSearch(Space(spec, MODEL).distributions, metric="val_loss", mode="min", seed=spec.seed)
    rungs, goal = (
        algorithms.rungs(spec.model_copy(update={"pruner": "asha"}), epochs),
        {"metric": "val_loss", "mode": "min"},
    )
    scheduler = asha(rungs, **goal) if same_rungs else ASHAScheduler(max_t=epochs, **goal)
    while True:
        for number in itertools.islice(numbers, slots - len(running)):
            values = spec.values(searcher.suggest(str(number)))
            running[str(number)] = values, enumerate(task(values, derive_seed(spec.seed, f"trial/{number}")), 1)
            scheduler.on_trial_add(None, SimpleNamespace(trial_id=str(number)))
        spent, finishes = spent + slots, []
        for name, (values, curve) in list(running.items()):
            epoch, loss = next(curve)
            result = {"val_loss": loss, "training_iteration": epoch}
            verdict = scheduler.on_trial_result(None, SimpleNamespace(trial_id=name), result)
            if verdict == scheduler.STOP or epoch == epochs:
                searcher.on_trial_complete(name, result)
                del running[name]
                finishes += [Finish(spent, loss, values)] * (epoch == epochs)
            else:
                searcher.on_trial_result(name, result)
        yield spent, finishes


def random_search(spec, task, trials):
    draws, epochs = random.Random(spec.seed), spec.params["epochs"]
    points = [curves.from_unit(spec, [draws.random() for _ in curves.ranges(spec)]) for _ in range(trials)]
    return [Finish(n * epochs, task(values, draws.getrandbits(31))[-1], values) for n, values in enumerate(points, 1)]


def within(rounds, epochs):
    """The trials that finished before the study had spent more than this."""
    return [finish for _, some in itertools.takewhile(lambda turn: turn[0] <= epochs, rounds) for finish in some]


def best(finishes, epochs=math.inf):
    return min((finish for finish in finishes if finish.spent <= epochs), key=lambda finish: finish.loss)


def endless(spec, seed, **changes):
    return spec.model_copy(update={"seed": seed, "budget": Budget(trials=MAX_TRIALS), "baseline": {}} | changes)


def _with(factor, share, **changes):
    def run(spec, task, slots, warm_start=()):
        with patch.multiple(algorithms, FACTOR=factor, GRACE_SHARE=share):
            yield from search(spec.model_copy(update=changes), task, slots, warm_start)

    return run


def method(name):
    """`defaults`, `plain-tpe`, `tune`, `tune-same-rungs`, or `SAMPLER/PRUNER/FACTOR/GRACE_SHARE`."""
    if name == "plain-tpe":
        return lambda spec, task, slots: search(spec, task, slots, sampler=optuna.samplers.TPESampler(seed=spec.seed))
    if "/" not in name:
        return {"defaults": search, "tune": stock_tune, "tune-same-rungs": partial(stock_tune, same_rungs=True)}[name]
    sampler, pruner, factor, share = name.split("/")
    return _with(int(factor), float(share), sampler=sampler, pruner=pruner)


def _ratio(ours, theirs):
    """The geometric mean over the seeds that both have, with its standard error."""
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=False)]
    return f"{math.exp(fmean(logs)):.3f} ± {stdev(logs) / math.sqrt(len(logs)):.3f}"


def _finishes(name, spec, task, slots, epochs, seed):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return within(method(name)(endless(spec, seed), task, slots), epochs)


def compare(spec, task, setting, options, pool):
    (slots, trials, count), share = SETTINGS[setting], options.share
    whole, seeds = trials * spec.params["epochs"], range(options.first_seed, options.first_seed + count)
    randoms = [best(random_search(endless(spec, seed), task, trials)) for seed in seeds]
    print(f"\n{slots} trials at once. Random search's {trials} whole trials end at a loss of ", end="")
    print(f"{geometric_mean(finish.loss for finish in randoms):.4f}. Others get {share:.0%} of its {whole} epochs.")
    print(f"{'':24}{'loss / random':>15}{'without luck':>15}{'reached':>9}{'median share':>14}{'loss / first row':>18}")
    first = None
    for name in options.methods:
        own_seeds = seeds if name in ("defaults", "plain-tpe") else seeds[:RIVAL_SEEDS]
        runs = list(pool.map(partial(_finishes, name, spec, task, slots, share * whole), own_seeds))
        bests = [best(run) for run in runs]
        needed = [
            min((finish.spent / whole for finish in run if finish.loss <= rival.loss), default=math.inf)
            for run, rival in zip(runs, randoms, strict=False)
        ]
        losses = [finish.loss for finish in bests]
        first = first or losses
        luckless = _ratio(*([task.expected(finish.values) for finish in side] for side in (bests, randoms)))
        reached, usual = f"{sum(map(math.isfinite, needed))}/{len(runs)}", median(needed)
        print(f"{name:24}{_ratio(losses, [finish.loss for finish in randoms]):>15}{luckless:>15}{reached:>9}", end="")
        print(f"{f'{usual:.0%}' if usual <= share else 'more':>14}{_ratio(losses, first):>18}", flush=True)


def survival(spec, rows, names, seeds):
    """Recorded curves themselves meet the pruner, two at once: for each seed, a default budget's worth of them."""
    recorded, trials = {values["eta"]: curve for values, curve in rows}, StudySpec.model_fields["budget"].default.trials
    print(f"\n{trials} of the recorded trials meet the pruner.")
    print(f"{'':24}{'best kept':>10}{'top 5 kept':>12}{'loss / best':>13}{'epochs':>8}")
    for name in names:
        top, regret, spent = [], [], []
        for seed in seeds:
            order, drawn = zip(*random.Random(seed).sample(rows, trials), strict=True)
            short = endless(spec, seed, budget=Budget(trials=trials))
            rounds = list(method(name)(short, lambda values, seed: recorded[values["eta"]], 2, order))
            kept = [finish.loss for finish in within(rounds, math.inf)]
            finals = np.sort([curve[-1] for curve in drawn])[:5]
            top.append([np.isclose(kept, final, rtol=1e-6).any() for final in finals])
            regret.append(min(kept) / finals[0])
            spent.append(rounds[-1][0] / (trials * spec.params["epochs"]))
        shares = np.mean(top, 0)
        print(f"{name:24}{shares[0]:10.0%}{shares.mean():12.0%}{geometric_mean(regret):13.3f}{fmean(spent):8.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=curves.TASKS, default=list(curves.TASKS))
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=["laptop", "gpu"])
    parser.add_argument("--methods", nargs="+", default=METHODS, help=method.__doc__)
    parser.add_argument("--pruners", nargs="*", default=PRUNERS, help="methods to check for losing the winners")
    parser.add_argument("--first-seed", type=int, default=2000, help="the defaults were chosen on lower ones")
    parser.add_argument("--share", type=float, default=0.25, help="of random search's epochs")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "paceline-curves")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for name in options.tasks:
        spec, rows = curves.task_spec(name), curves.record(name, options.cache)
        task = curves.Interpolated(spec, rows)
        print(f"\n{name}: the interpolation explains {task.explained:.0%} of the final log loss's variance, held out.")
        print(f"The best recorded loss is {min(curve[-1] for _, curve in rows):.4f}.")
        by_epoch = np.array([curve for _, curve in rows]).T
        agreement = (spearmanr(losses, by_epoch[-1], nan_policy="omit").statistic for losses in by_epoch)
        print("Each epoch's rank correlation with the last:", *(f"{value:.2f}" for value in agreement))
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            for setting in options.settings:
                compare(spec, task, setting, options, pool)
        if options.pruners:
            survival(spec, rows, options.pruners, range(options.first_seed, options.first_seed + SURVIVAL_SEEDS))


if __name__ == "__main__":
    main()

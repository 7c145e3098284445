"""The Optuna sampler and pruner that a spec names, and the rungs at which the pruner looks."""

import warnings

from optuna import pruners, samplers
from optuna.exceptions import ExperimentalWarning

from paceline.search.sampling.guided import AUTO_RUNGS, ForecastPruner, Guide, GuidedSampler
from paceline.search.spec.study_spec import StudySpec

# For Optuna's pruners:
FACTOR = 3  # each rung lies this many times later than the last, and keeps one trial in this many
GRACE_SHARE = 0.25  # of the epochs, unless the spec gives `grace`. Earlier losses say next to nothing of the last


def make_sampler(guide: Guide, existing: int) -> samplers.BaseSampler:
    """`existing` trials shift the seed, or a resumed study would draw its first points again."""
    spec = guide.space.spec
    seed = (spec.seed + 7919 * existing) % 2**31
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        match spec.sampler:
            case "tpe" if len(spec.objective) == 1:
                return GuidedSampler(guide, seed)
            case "tpe":
                return samplers.TPESampler(seed=seed, constant_liar=True)
            case "gp":
                return samplers.GPSampler(seed=seed, warn_independent_sampling=False)
            case "cmaes":
                return samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False)
            case "qmc":  # keeps its place in the sequence in the study
                fallback = samplers.RandomSampler(seed)
                return samplers.QMCSampler(
                    seed=spec.seed, scramble=True, independent_sampler=fallback, warn_independent_sampling=False
                )
            case "random":
                return samplers.RandomSampler(seed)
            case "grid":  # unlike GridSampler, it knows of conditions and of enqueued trials
                return samplers.BruteForceSampler(seed)
            case "nsga2":
                population = min(max((spec.budget.trials or 400) // 8, 4), 50)
                return samplers.NSGAIISampler(seed=seed, population_size=population)


def make_pruner(guide: Guide) -> pruners.BasePruner:
    spec, epochs = guide.space.spec, guide.space.epochs
    first = _grace(spec, epochs)
    match spec.pruner:
        case "auto":
            return ForecastPruner(guide)
        case "asha" if spec.train:  # a function numbers its own steps, and these find out how
            return pruners.SuccessiveHalvingPruner(reduction_factor=FACTOR)
        case "hyperband" if spec.train:
            return pruners.HyperbandPruner(reduction_factor=FACTOR)
        case "asha":
            return pruners.SuccessiveHalvingPruner(min_resource=first, reduction_factor=FACTOR)
        case "hyperband":
            return pruners.HyperbandPruner(min_resource=first, max_resource=epochs, reduction_factor=FACTOR)
        case "median":
            return pruners.MedianPruner(n_startup_trials=3)
        case "none":
            return pruners.NopPruner()


def rungs(spec: StudySpec, epochs: int) -> frozenset[int]:
    """The epochs after which a trial of that many can be pruned. None lies where little is left to save."""
    if spec.pruner == "none" or len(spec.objective) > 1:
        return frozenset()
    if spec.pruner == "auto":
        # The forecast is of validation scores, and knows nothing of which constraints a trial is going to meet.
        if spec.objective[0] in ("parameters", "train_loss") or spec.constraints.keys() - {"parameters"}:
            return frozenset()
        first = spec.grace or 2
        later = (round(share * epochs) for share in AUTO_RUNGS)
        return frozenset(epoch for epoch in (spec.grace or 0, *later) if first <= epoch < epochs)
    first = _grace(spec, epochs)
    last = (0.75 if spec.pruner == "hyperband" else 0.5) * epochs  # a bracket of Hyperband's may start at a later rung
    later = (first * FACTOR**rung for rung in range(1, epochs.bit_length()))
    return frozenset({first, *(epoch for epoch in later if epoch <= last)})


def _grace(spec: StudySpec, epochs: int) -> int:
    return spec.grace or max(1, round(GRACE_SHARE * epochs))

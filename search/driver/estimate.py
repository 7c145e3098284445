"""How long a study takes, given how fast its networks train."""

import math
from dataclasses import dataclass

from paceline.search.cluster.placement import Placement
from paceline.search.sampling import algorithms
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import MAX_TRIALS
from paceline.search.stages.clock import MOST_RESERVED

# The share of trials that pass a rung. ASHA lets more than a third through, since later trials tend to be better.
SURVIVAL = {"auto": 0.6, "asha": 0.45, "hyperband": 0.7, "median": 0.6, "none": 1.0}
LONG_SECONDS = 1800  # a study on CPUs that takes longer says so as it starts


@dataclass(frozen=True)
class Pace:
    """Seconds that a worker spends on one network."""

    epoch: float
    heads: float = 0.0  # on choosing among its heads
    pretraining: float = 0.0  # once, for all networks that train on the same rows


@dataclass(frozen=True)
class Estimate:
    """In seconds."""

    search: float
    confirmation: float  # with the refit
    bounded: bool  # false if only a target ends the search, which then takes that long at most

    @property
    def total(self) -> float:
        return self.search + self.confirmation


def estimate(space: Space, pace: Pace, workers: int, trials_done: int = 0, searched: float = 0.0) -> Estimate:
    """Of what is left after `trials_done` trials, which took `searched` seconds."""
    spec, workers = space.spec, max(workers, 1)
    trials = max(space.most_trials - trials_done, 0)
    trial = _epochs_of_a_trial(space) * pace.epoch * spec.folds
    search = _shared(trials, workers) * trial + pace.pretraining * spec.folds
    if spec.budget.time is not None:  # the trials in flight run to their end
        search = min(search, max(spec.budget.time - searched, 0) + trial / 2)
    confirmation = 0.0
    if confirm := spec.confirm:
        network = space.usual_epochs * pace.epoch + pace.heads
        leaders = min(confirm.top, trials + trials_done)
        networks = _shared(leaders * confirm.seeds, workers) * spec.folds + _shared(confirm.seeds, workers)
        confirmation = networks * network + pace.pretraining
        if spec.budget.time is not None and confirm.racing:
            search = min(
                search, max(spec.budget.time - searched - min(confirmation, MOST_RESERVED * spec.budget.time), trial)
            )
            confirmation = min(confirmation, max(spec.budget.time - searched - search, 2 * network))
    return Estimate(search, confirmation, bool(spec.budget.trials or spec.budget.time or space.size < MAX_TRIALS))


def warning(space: Space, placement: Placement, estimated: Estimate) -> str | None:
    if placement.gpu or estimated.total < LONG_SECONDS or not estimated.bounded:
        return None
    cores, spec = max(placement.present, 1) * placement.threads, space.spec
    lower = ["budget.trials" if spec.budget.trials else "budget.time", "params.epochs"]
    lower += ["confirm.top", "confirm.seeds"] * (estimated.confirmation > estimated.total / 10)
    return (
        f"on {cores} CPU core{'s' * (cores > 1)} this study takes about {in_words(estimated.total)}. To shorten it, "
        f"use a GPU or a smaller network, or lower {', '.join(lower[:-1])} or {lower[-1]} under a new name"
    )


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def _epochs_of_a_trial(space: Space) -> float:
    spec = space.spec
    rungs = algorithms.rungs(spec, space.epochs)
    epochs, alive = 0.0, 1.0
    for rung in sorted(rung for rung in rungs if rung < space.usual_epochs):
        epochs, alive = epochs + alive * (1 - SURVIVAL[spec.pruner]) * rung, alive * SURVIVAL[spec.pruner]
    return epochs + alive * space.usual_epochs


def _shared(networks: int, workers: int) -> int:
    """The most that one worker gets."""
    return math.ceil(networks / workers)

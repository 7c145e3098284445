"""Learning-rate schedules."""

import numpy as np

from paceline.models.params import Params

FINAL_ETA = 5e-5  # where the paper's annealing ends
WARM_UP = 0.05  # share of the cosine schedule


def learning_rates(params: Params, epoch: int, steps: int) -> np.ndarray:
    """η for each of the `steps` steps of an epoch, counted from 0. Past its end, a schedule keeps its last value."""
    done = np.minimum((epoch + (np.arange(steps) + 0.5) / steps) / params.epochs, 1)
    if params.schedule == "cosine":
        return params.eta * np.minimum(done / WARM_UP, 0.5 + 0.5 * np.cos(np.pi * done))
    if params.schedule == "paper":
        annealed = np.clip((done - 1) / params.annealed + 1, 0, 1)
        return params.eta * min(FINAL_ETA / params.eta, 1) ** annealed
    return np.full(steps, params.eta)

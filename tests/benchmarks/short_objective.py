"""An Optuna objective of four parameters that takes 50 ms."""

import math
import os
import time

SECONDS = 0.05


def loss(lr, dropout, layers, optimizer):
    if os.environ.get("OBJECTIVE_WAITS"):
        time.sleep(SECONDS)
    else:
        end = time.thread_time() + SECONDS
        while time.thread_time() < end:
            sum(range(2000))
    return (math.log10(lr) + 2.5) ** 2 + (dropout - 0.3) ** 2 + abs(layers - 3) / 4 + (optimizer != "adam")


def suggested(trial):
    return {
        "lr": trial.suggest_float("lr", 1e-5, 1, log=True),
        "dropout": trial.suggest_float("dropout", 0, 0.8),
        "layers": trial.suggest_int("layers", 1, 8),
        "optimizer": trial.suggest_categorical("optimizer", ["adam", "sgd", "rmsprop"]),
    }


def objective(trial):
    return loss(**suggested(trial))

"""Stored studies that look like real ones, made without training."""

import math
import random

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from paceline.search.storage.status import DriverProcess, Status
from tests.search import written

RANGES = written.RANGES | {
    "p_h": FloatDistribution(0.5, 1),
    "lambda1": FloatDistribution(1e-7, 1e-4, log=True),
    "lambda2": FloatDistribution(1e-5, 1e-2, log=True),
}
EPOCHS, RUNGS = 27, (3, 9)


def study(name, trials, state="finished", studies=None, budget=None, reason=None):
    params = {key: {"low": d.low, "high": d.high, "log": d.log} for key, d in RANGES.items()} | {"epochs": EPOCHS}
    made = written.admit(name, studies, params=params, budget={"trials": budget or trials})
    for number in range(trials):
        add_trial(made, number)
    if state == "finished":
        crown(made)
    beat(made, trials, state, reason)
    return made


def add_trial(made, number):
    draw = random.Random(number)
    units = {name: draw.random() for name in RANGES}
    params = {
        name: d.low * (d.high / d.low) ** units[name] if d.log else d.low + (d.high - d.low) * units[name]
        for name, d in RANGES.items()
    }
    flaw = 4 * (units["eta"] - 0.6) ** 2 + (units["lambda2"] - 0.4) ** 2 + 0.2 * units["p_s"] + 0.1 * draw.random()
    epochs = EPOCHS if flaw < 0.3 or number < 3 else RUNGS[flaw < 0.6]
    losses = [(0.02 + 0.2 * flaw + 2 * math.exp(-e / (2 + flaw))) * draw.uniform(1, 1.1) for e in range(1, epochs + 1)]
    curve = {"train_loss": [0.8 * x for x in losses], "val_loss": losses, "val_error": [x / 4 for x in losses]}
    trial = optuna.create_trial(
        state=TrialState.COMPLETE if epochs == EPOCHS else TrialState.PRUNED,
        value=losses[-1],
        params=params,
        distributions=RANGES,
        intermediate_values={rung: losses[rung - 1] for rung in RUNGS if rung <= epochs},
        user_attrs={"seed": number, "outcome": {"curve": curve}},
    )
    made.storage.create_new_trial(made.study_id, trial)


def beat(made, trials, state="running", reason=None):
    budget = made.spec.budget.trials
    figures = {"elapsed": trials / 5, "epochs": 12 * trials, "progress": trials / budget, "engine": "simd"}
    live = {"phase": "search", "rate": 60, "workers": 1, "time_left": (budget - trials) / 5}
    status = Status(state="running", driver=DriverProcess.this_process("token"), **figures, **live)
    made.set_status(status if state == "running" else status.ended(state, reason))


def crown(made, classes=tuple(range(10))):
    complete = sorted((t for t in made.trials() if t.state == "complete"), key=lambda trial: trial.value)
    leaders = [{"number": t.number, "mean": 1.1 * t.value, "sd": 0.004, "seeds": 5} for t in complete[:2]]
    size = len(classes)
    confusion = [[36 if i == j else int((3 * i + j) % 11 == 0) for j in range(size)] for i in range(size)]
    test_error = {"mean": 0.0231, "sd": 0.0012, "seeds": 5, "ensemble": 0.02}
    best = {
        "confirmed": leaders[0],
        "head": "softmax",
        "heads": {},
        "leaders": leaders,
        "runner_up": leaders[1] | {"within_noise": True},
        "test_error": test_error | {"classes": list(classes), "confusion": confusion},
    }
    made.set("result", {"trials": len(made.trials()), "winner": complete[0].number, "model": "model", "best": best})
    made.model_store.put("weights.safetensors", b"weights")


def table(rows=150):
    """A CSV with a row number, blanks, a category, a date, a quantity, and a class that follows the size and town."""
    draw, lines = random.Random(0), ["id,size,town,day,cost,outcome"]
    for row in range(rows):
        size, town = round(draw.gauss(0, 1), 3), ("Ayr", "Bath", "Cork")[row % 3]
        day, outcome = f"2024-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}", size + (town == "Ayr") > 0.3
        cost = round(100 + 20 * size + draw.random(), 2)
        lines.append(f"{row},{size if row % 17 else ''},{town},{day},{cost},{'ill' if outcome else '=well'}")
    return "\n".join(lines) + "\n"

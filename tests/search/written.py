"""Studies written straight into Optuna's storage, as a driver would leave them."""

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from paceline.search.spec.study_spec import parse_spec
from paceline.search.storage.status import DriverProcess, Status
from paceline.search.studies import Studies

RANGES = {"eta": FloatDistribution(0.01, 0.5, log=True), "p_s": FloatDistribution(0, 1)}
_STATES = {"complete": TrialState.COMPLETE, "failed": TrialState.FAIL}


def admit(name="demo", studies=None, **fields):
    params = {"eta": {"low": 0.01, "high": 0.5, "log": True}, "p_s": {"low": 0, "high": 1}, "depth": 4}
    return (studies or Studies()).admit(parse_spec({"name": name, "data": "digits", "params": params} | fields))


def set_state(study, state, reason=None):
    driver = DriverProcess.this_process("token") if state == "running" else None
    study.set_status(Status(state=state, reason=reason, driver=driver))


def start(study, **params):
    """Returns the trial's number. A parameter outside RANGES becomes a choice."""
    storage = study.storage
    trial_id = storage.create_new_trial(study.study_id)
    number = storage.get_trial_number_from_id(trial_id)
    for name, value in (params or {"eta": 0.01 * (1 + number % 50), "p_s": number * 0.37 % 1}).items():
        domain = RANGES.get(name) or CategoricalDistribution([value])
        storage.set_trial_param(trial_id, name, domain.to_internal_repr(value), domain)
    storage.set_trial_user_attr(trial_id, "seed", 1000 + number)
    return number


def end(study, number, state="complete", losses=(0.9, 0.5, 0.3), reason=None, **curves):
    trial_id = study.storage.get_trial_id_from_study_id_trial_number(study.study_id, number)
    curve = {"val_loss": list(losses), "val_error": [loss and loss / 10 for loss in losses]} | curves
    outcome = {"curve": curve if losses else {}, "diverged": state == "diverged", "reason": reason}
    study.storage.set_trial_user_attr(trial_id, "outcome", outcome)
    values = [curve[name][-1] for name in study.spec.objective] if state == "complete" else None
    study.storage.set_trial_state_values(trial_id, _STATES.get(state, TrialState.PRUNED), values)


def add(study, state="complete", losses=(0.9, 0.5, 0.3), **outcome):
    number = start(study)
    end(study, number, state, losses, **outcome)
    return number


def add_many(study, rows, ranges=RANGES):
    """Complete trials, one write each, from pairs of parameters and validation losses."""
    for params, losses in rows:
        trial = optuna.create_trial(
            params=params,
            distributions={name: ranges[name] for name in params},
            value=losses[-1],
            user_attrs={"seed": 0, "outcome": {"curve": {"val_loss": losses}}},
        )
        study.storage.create_new_trial(study.study_id, trial)


def crown(study, winner, test_error, model="model"):
    spread = {"mean": 0.1, "sd": None, "seeds": 1}
    best = {"confirmed": spread, "head": "softmax", "heads": {}, "leaders": [], "runner_up": None}
    best["test_error"] = spread | {"ensemble": 0.1} | test_error
    study.set("result", {"trials": len(study.trials()), "winner": winner, "model": model, "best": best})

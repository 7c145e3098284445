"""An unchanged Optuna objective."""

import math
import statistics

import optuna
import psutil
import pytest

from paceline.search.errors import StudyFailed
from tests.processes import alive
from tests.search.own.local import Local, write

BRANCHES = """
    import math, optuna

    def train(trial):
        if trial.suggest_categorical("kind", ["bowl", "flat"]) == "bowl":
            x, y = trial.suggest_float("x", -4, 4), trial.suggest_float("y", 1e-4, 1, log=True)
            loss = (x - 1) ** 2 + (math.log10(y) + 2) ** 2
        else:
            most = trial.suggest_int("most", 1, 9)
            loss = 6 + trial.suggest_int("some", 0, most)
        for step in range(0, 1600, 100):
            trial.report(loss + 100 / (step + 100), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss
"""


def test_conditions_are_learnt_and_the_search_beats_random(tmp_path):
    write(tmp_path, BRANCHES)
    ours = Local(tmp_path, trials=60)
    blind = Local(tmp_path, trials=60, name="blind", algorithms=[optuna.samplers.RandomSampler(0)])
    assert {frozenset(trial.params) for trial in ours.trials} == {
        frozenset({"kind", "x", "y"}),
        frozenset({"kind", "most", "some"}),
    }
    assert all(trial.params.get("some", 0) <= trial.params.get("most", 0) for trial in ours.trials)
    late = [statistics.median(trial.value for trial in run.trials[30:]) for run in (ours, blind)]
    assert late[0] < late[1] / 2 and ours.result.best["value"] < 0.2
    assert ours.states.count("pruned") > 20
    assert sum(question[0] == "suggest" for question in ours.questions) < 40  # of 180: the rest were drawn ahead

    best = ours.result.best["number"]
    assert [*ours.frozen[best].intermediate_values] == [*range(0, 1600, 100)]
    assert ours.result.study.best_trial.number == best
    assert ours.frozen[best].value == ours.trials[best].value < ours.frozen[best].intermediate_values[1500]


@pytest.mark.parametrize(
    ("sampler", "pruner"),
    [("random", "median"), ("qmc", "asha"), ("cmaes", "hyperband"), ("nsga2", "median")],
)
def test_optunas_samplers_and_pruners_take_any_step_numbering(tmp_path, sampler, pruner):
    write(tmp_path, BRANCHES)
    spec = {"sampler": sampler, "pruner": pruner, "enqueue": [{"kind": "flat", "most": 9, "some": 9}], "grace": 3}
    run = Local(tmp_path, trials=20, **spec)
    assert set(run.states) == {"complete", "pruned"}
    assert run.trials[0].value == 15 and min(trial.epochs for trial in run.trials) >= 3


def test_grid_ends_when_every_branch_is_tried(tmp_path):
    write(
        tmp_path,
        """
        import collections
        def train(trial):
            layers = trial.suggest_categorical("layers", [(8,), (8, 4)])
            kind = trial.suggest_categorical("kind", [collections.deque, set]) if len(layers) > 1 else list
            assert isinstance(layers, tuple) and kind([1])
            return sum(layers) + trial.suggest_int("n", 0, 1)
        """,
    )
    run = Local(tmp_path, trials=50, sampler="grid")
    assert run.states == ["complete"] * 6 and len({str(trial.params) for trial in run.trials}) == 6
    assert {trial.params.get("kind") for trial in run.trials} == {None, "deque", "set"}


def test_trial_knows_its_number_its_study_and_its_attributes(tmp_path):
    write(
        tmp_path,
        """
        import numpy as np, optuna
        def train(trial):
            assert isinstance(trial, optuna.Trial) and trial.study.study_name == "own"
            x = trial.suggest_float("x", 0, 1)
            assert trial.suggest_float("x", 0, 1) == x == trial.params["x"]
            trial.report(-1, 0)
            trial.set_user_attr("seed", "draft")
            trial.set_user_attr("seed", trial.number)
            trial.set_user_attr("size", np.float32(10 * trial.number))
            trial.set_user_attr("model", object())
            done = trial.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
            assert [one.user_attrs["seed"] for one in done] == list(range(trial.number))
            if done:
                trial.set_user_attr("best", trial.study.best_trial.number)
            trial.set_constraint("odd", trial.number % 2)
            if trial.number == 4:
                trial.study.stop()
            return trial.number
        """,
    )
    run = Local(tmp_path, trials=9, maximize=["value"], constraints={"size": {"max": 25}})
    assert [trial.value for trial in run.trials] == [0, 1, 2, 3, 4]
    assert [trial.feasible for trial in run.trials] == [True, False, True, False, False]
    assert run.trials[4].attrs == {"seed": 4, "size": 40, "model": "<object object>", "best": 2}
    assert run.trials[4].seed > 4 and run.result.best["number"] == 2
    assert list(run.result.trials["size"]) == [0, 10, 20, 30, 40]


def test_trials_are_stored_in_a_database_as_in_a_journal(tmp_path, monkeypatch):
    write(tmp_path, BRANCHES)
    journal = Local(tmp_path, trials=12)
    monkeypatch.setenv("PACELINE_STORAGE", f"sqlite:///{tmp_path}/studies.db")
    stored = [
        [(t.state, t.params, t.rungs, t.curve) for t in run.trials] for run in (journal, Local(tmp_path, trials=12))
    ]
    assert stored[0] == stored[1]


def test_several_values_give_a_pareto_front(tmp_path):
    write(tmp_path, "def train(trial):\n x = trial.suggest_float('x', 0, 1)\n return x, min(x, 0.5)")
    run = Local(tmp_path, trials=14, objective=["cost", "gain"], maximize=["gain"])
    front = {trial["number"] for trial in run.result.summary["pareto"]}
    assert 1 < len(front) < 14 and front == {trial.number for trial in run.result.study.best_trials}


def test_each_fault_ends_only_its_own_trial(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_STALL_SECONDS", "1")
    monkeypatch.setattr("paceline.search.worker.own.training.FIRST", 0.5)
    write(
        tmp_path,
        """
        import ctypes, os, pathlib, sys, time
        def train(trial):
            print("began", trial.number)
            trial.suggest_float("x", 0, 1)
            trial.suggest_categorical("c", [1, 2] if trial.number != 7 else [3, 4])
            match trial.number:
                case 1: raise KeyError("planted")
                case 2: ctypes.string_at(0)
                case 3: sys.exit(3)
                case 4: return float("nan")
                case 5: return "high"
                case 6: time.sleep(1000)
                case 8:
                    trial.report(1, 0)
                    return
                case 9 if not (once := pathlib.Path(__file__).with_name("once")).exists():
                    once.touch()
                    os.kill(os.getpid(), 9)
            return {"value": 1, "other": 2}
        """,
    )
    run = Local(tmp_path, trials=10)
    assert run.states == ["complete", *["failed"] * 3, "diverged", *["failed"] * 4, "complete"]
    reasons = [trial.reason for trial in run.trials]
    assert reasons[1] == "KeyError: 'planted' (script.py, line 8)"
    assert "SIGSEGV" in reasons[2] and "script.py, line 9, in train" in reasons[2]
    assert "SystemExit: 3" in reasons[3] and "'high'" in reasons[5]
    assert "stalled" in reasons[6] and "line 13" in reasons[6]
    assert "dynamic value space" in reasons[7] and "gave no number for value" in reasons[8]
    assert run.trials[2].params.keys() == {"x", "c"} and run.trials[9].metrics == {"value": 1, "other": 2}
    assert run.files(0) == {"output.txt": b"began 0\n"} and b"Traceback" in run.files(1)["output.txt"]


def test_function_that_always_fails_ends_the_study_with_the_cause(tmp_path):
    write(tmp_path, "def train(trial):\n return 1, 2")
    with pytest.raises(StudyFailed, match=r"first 5 trials all failed.*returned 2 values, and `objective` names 1"):
        Local(tmp_path, trials=20)


def test_time_limit_ends_a_trial_that_never_reports_and_what_it_started(tmp_path):
    write(
        tmp_path,
        """
        import itertools, subprocess, time, optuna
        def train(trial):
            if trial.number == 0:
                print(subprocess.Popen(["sleep", "100"]).pid)
                while True: pass
            for step in itertools.count() if trial.number == 1 else ():
                time.sleep(0.05)
                trial.report(1, step)
                if trial.should_prune(): raise optuna.TrialPruned
            return 1
        """,
    )
    run = Local(tmp_path, budget={"trials": 3, "trial_time": 0.3})
    assert run.states == ["pruned", "pruned", "complete"]
    assert {trial.reason for trial in run.trials[:2]} == {"it ran past budget.trial_time, 0.3 seconds"}
    pid = int(run.files(0)["output.txt"])
    assert not (psutil.pid_exists(pid) and alive(psutil.Process(pid)))


def test_resumed_trial_keeps_its_number_and_parameters(tmp_path):
    write(
        tmp_path,
        """
        import pathlib, time
        def train(trial):
            x = trial.suggest_float("x", 0, 1)
            trial.report(x + 1, 0)
            while trial.number == 2 and not pathlib.Path(__file__).with_name("go").exists():
                time.sleep(0.01)
            return x + trial.suggest_int("n", 0, 5)
        """,
    )
    first = Local(tmp_path, until=lambda c: 2 in c.search.ledger.running and c.search.ledger.running[2].curve)
    assert first.states == ["complete", "complete", "waiting"]
    (tmp_path / "go").touch()
    second = Local(tmp_path)
    assert second.states == ["complete"] * 4 and second.trials[:2] == first.trials[:2]
    assert second.trials[2].params["x"] == first.trials[2].params["x"]
    assert second.trials[2].value == sum(second.trials[2].params.values())


def test_leaders_are_confirmed_under_fresh_seeds_of_every_library(tmp_path):
    write(
        tmp_path,
        """
        import random, numpy as np
        def train(trial):
            import torch
            draws = random.random(), np.random.rand(), torch.rand(1).item()
            print(*draws)
            n = trial.suggest_int("n", 0, 1000)
            if any(one.params == trial.params and one.value for one in trial.study.trials):
                raise RuntimeError("a repeat")
            return torch.tensor(n + sum(draws))
        """,
    )
    run = Local(tmp_path, confirm={"top": 2, "seeds": 3, "racing": False})
    winner, selection = run.coordinator.choice
    assert winner.params["n"] == min(trial.params["n"] for trial in run.trials)
    outputs = [run.files(f"{winner.number}-{seed}", "confirmations")["output.txt"] for seed in range(3)]
    draws = [[*map(float, output.split())] for output in [*outputs, run.files(winner.number)["output.txt"]]]
    assert len({draw for row in draws for draw in row}) == 12
    assert math.isclose(selection.confirmed.mean, winner.params["n"] + sum(map(sum, draws[:3])) / 3, rel_tol=1e-6)
    other = selection.runner_up.number
    assert run.files(f"{other}-0", "confirmations")["output.txt"] == outputs[0]  # the leaders meet the same seeds

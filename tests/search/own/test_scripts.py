"""Scripts as people publish them, and the check before the search."""

import pytest

from paceline.models.errors import InputError
from paceline.search.spec.own_space import installed
from tests.search.own.local import Local, checked, write


def test_script_without_a_guard_never_runs_its_own_search_or_touches_its_storage(tmp_path):
    write(tmp_path, "SHIFT = 10", "src/tools/constants.py")
    write(tmp_path, "from tools.constants import SHIFT", "src/models.py")
    write(
        tmp_path,
        """
        from __future__ import annotations
        import argparse, pathlib, optuna
        from optuna import create_study
        from models import SHIFT

        parser = argparse.ArgumentParser()
        parser.add_argument("--scale", type=int, default=1)
        args = parser.parse_args()
        optuna.delete_study(study_name="mine", storage="sqlite:///mine.db")
        study = create_study(study_name="mine", storage="sqlite:///mine.db")
        study.optimize(lambda trial: pathlib.Path("searched").touch(), n_trials=1)
        print(study.best_params)

        def train(trial: Undefined):
            inner = create_study()
            inner.optimize(lambda _: SHIFT * args.scale, n_trials=1)
            return inner.best_value

        study.optimize(train, n_trials=1)
        pathlib.Path("ended").touch()
        """,
        "src/my-script.py",
    )
    run = Local(tmp_path, trials=1, train="src/my-script.py:train --scale 3")
    assert run.trials[0].value == 30
    assert {path.name for path in tmp_path.iterdir()} == {"src", "home"}


@pytest.mark.parametrize(
    ("function", "main"),
    [
        ("def train(trial): return len(rows)", "rows = [1, 2]; optuna.create_study().optimize(train)"),
        ("def train(trial, rows): return len(rows)", "optuna.create_study().optimize(lambda t: train(t, [1, 2]))"),
        ("def main():\n def train(trial): return 2\n optuna.create_study().optimize(func=train)", "main()"),
        ("def train(trial, n=1): return n", "optuna.create_study().optimize(partial(train, n=2))"),
        ("N = 1\ndef train(trial): return N", "N = 2; optuna.create_study().optimize(train)"),
        (
            "class train:\n def __init__(self, n): self.n = n\n def __call__(self, trial): return self.n",
            "optuna.create_study().optimize(train(2))",
        ),
        ("def train(trial): return 2", "raise SystemExit('the main block is run only where it is needed')"),
    ],
    ids=["global", "argument", "nested", "default", "rebound", "instance", "needless"],
)
def test_function_gets_what_the_main_block_would_give_it(tmp_path, function, main):
    write(tmp_path, f"import optuna\nfrom functools import partial\n{function}\nif __name__ == '__main__':\n {main}")
    assert Local(tmp_path, trials=1).trials[0].value == 2


def test_tune_script_without_a_guard_starts_no_ray_and_keeps_its_parameters_and_its_stop(tmp_path):
    write(
        tmp_path,
        """
        import ray
        from ray import tune
        ray.init(num_cpus=1)
        def train(config, rows):
            while True:
                assert not ray.is_initialized()
                tune.report({"loss": len(rows)})
        settings = tune.RunConfig(stop={"training_iteration": 3})
        tune.Tuner(tune.with_parameters(train, rows=[1, 2]), run_config=settings).fit()
        """,
    )
    problem = checked(tmp_path, params={"x": 1}, objective="loss")
    assert problem.notes == ["a trial is complete at training_iteration 3; `stop` changes that"]
    run = Local(tmp_path, params={"x": 1}, objective="loss", stop=problem.function.stop)
    assert [trial.curve for trial in run.trials] == [{"loss": [2, 2, 2]}]


def test_stop_that_only_running_would_tell_is_named(tmp_path):
    write(tmp_path, "def train(config): pass\ndef main(args): RunConfig(stop={'epoch': args.epochs})")
    assert "own `stop` cannot be read" in checked(tmp_path, params={"x": 1}).notes[0]


OPTION = "parser.add_argument('-n', '--max-epochs', default=7); RunConfig(stop={'epoch': args.max_epochs})"


@pytest.mark.parametrize(
    ("loop", "search", "stop"),
    [
        ("while True: tune.report({})", "RunConfig(stop=Plateau())", {"training_iteration": 100}),
        ("for _ in itertools.count(): report({})", "pass", {"training_iteration": 100}),
        ("while True: tune.report({'done': config})", "pass", {}),
        ("while True: tune.report({}); break", "pass", {}),
        ("for _ in range(500): tune.report({})", "pass", {}),
        ("while True: tune.report({})", OPTION, {"epoch": 7}),
    ],
)
def test_function_that_nothing_would_end_is_given_an_end(tmp_path, loop, search, stop):
    write(tmp_path, f"def train(config):\n {loop}\ndef main(): {search}")
    assert checked(tmp_path, params={"x": 1}).function.stop == stop


def test_relative_paths_read_the_project_and_write_the_trials_own_files(tmp_path):
    project = tmp_path / "project"
    for name, text in {"data/rows.txt": "1", "../above.txt": "2", "best.txt": "old", "log.txt": "a"}.items():
        write(project, text, name)
    write(
        project,
        """
        import os, pathlib
        FIRST = int(open("data/rows.txt").read())
        def train(trial):
            assert open("best.txt").read() == "old" and not os.path.exists("plots")
            pathlib.Path("best.txt").write_text(f"new {trial.number}")
            with open("log.txt", "a") as log:
                log.write("b")
            os.mkdir("plots")
            os.system("echo drawn > plots/curve.txt; echo from a child")
            pathlib.Path(__file__).write_text("an edit while the study runs")
            return FIRST + int(open("data/rows.txt").read()) + int(open("../above.txt").read())
        """,
    )
    run = Local(project, trials=2)
    assert [trial.value for trial in run.trials] == [4, 4]
    files = {"best.txt": b"new 1", "log.txt": b"ab", "plots/curve.txt": b"drawn\n", "output.txt": b"from a child\n"}
    assert run.files(1) == files
    assert ((project / "best.txt").read_text(), (project / "log.txt").read_text()) == ("old", "a")


def test_installed_function_runs_by_its_entry_points_name(tmp_path, monkeypatch):
    write(tmp_path, "def score(trial): return 3", "site/lab.py")
    write(tmp_path, "Name: lab\nVersion: 1", "site/lab-1.dist-info/METADATA")
    write(tmp_path, "[paceline.train]\nlab-score = lab:score", "site/lab-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert installed() == ["lab-score"] and checked(tmp_path, train="lab-score").function.root is None
    with pytest.raises(InputError, match="did you mean lab-score"):
        checked(tmp_path, train="lab-scor")


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("", {"train": "script.py"}, "name the function too"),
        ("", {"train": "other.py:train"}, "there is no file"),
        ("def trian(trial): pass", {}, "has no 'train'; did you mean trian"),
        ("\nimport absent", {}, r"ModuleNotFoundError: No module named 'absent' \(script.py, line 2\)"),
        ("import os; os.abort()", {}, "cannot load script.py:train: it crashed"),
        ("def train(config): pass", {}, "takes a config, so give its values and ranges"),
        ("def train(trial, rows): pass", {}, "must take one argument"),
        (
            "import argparse; p = argparse.ArgumentParser(); p.add_argument('rows'); p.parse_args()",
            {},
            "Give the script's arguments after the function",
        ),
        (
            "import optuna\ndef train(trial): pass\noptuna.create_study(direction='maximize')",
            {"objective": "accuracy"},
            r"add `maximize: \[accuracy\]`",
        ),
    ],
)
def test_bad_script_is_refused_with_the_cause(tmp_path, source, changes, message):
    write(tmp_path, source)
    with pytest.raises(InputError, match=message):
        checked(tmp_path, **changes)


@pytest.mark.parametrize(
    ("source", "params", "stop"),
    [
        ("# until done", {"x": 1}, {"training_iteration": 100}),
        ("", {"epochs": 7}, {"training_iteration": 7}),
        ("result = {'done': True}", {"epochs": 7}, {}),
        ("def main(quick): RunConfig(stop={'loss': 2 if quick else 50})", {"x": 1}, {"loss": 50}),
        ("N = 9\nLIMIT = {'epoch': N}\ndef main(): RunConfig(stop=LIMIT)", {"x": 1}, {"epoch": 9}),
        ("n = 9\ndef main(n): ASHAScheduler(max_t=n)", {"epochs": 7}, {"training_iteration": 7}),
        ("def main(): ASHAScheduler(max_t=30)", {"epochs": 7}, {"training_iteration": 30}),
    ],
)
def test_class_that_nothing_would_end_is_given_an_end(tmp_path, source, params, stop):
    write(tmp_path, f"class Trainable:\n def setup(self, config): pass\nclass train(Trainable): pass\n{source}")
    assert checked(tmp_path, params=params).function.stop == stop

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

from paceline.api.cli.commands import main
from paceline.models.data.loading import load
from tests.processes import ONE_WORKER, Run, assert_mirrored, mlflow_client, tiny_spec, until
from tests.search.simulation import Simulation, spec_of


def output(capsys, *arguments, status=0):
    assert main(list(map(str, arguments))) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["show", "sim"], ["run", "digits", "--set", "params.eta={low: 1, high: 0}"]]
)
def test_help_list_show_and_a_bad_spec_import_neither_torch_nor_ray(arguments):
    Simulation(spec_of()).run()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "paceline", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if "run" in arguments else 0)
    assert "paceline.api.cli.commands" in imported and not imported & {"torch", "ray", "mlflow"}
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "digit"], "did you mean digits?"),
        (["run", "digits", "--set", "params.etta=1"], "params.etta: unknown key; did you mean eta?"),
        (["run", "digits", "--set", "budget"], "expected a.b=value"),
        (["run", "digits", "--set", "data={path: missing.csv}"], "missing.csv"),
        (["run", "digits", "--set", "warm_start=sin"], "warm_start: no study is named 'sin'; did you mean sim?"),
        (["run", "digits", "--set", "name=sim"], "budget.trials"),
        (["show", "sin"], "did you mean sim?"),
        (["rerun", "sim", "20"], "has no trial 20"),
        (["predict", "sim", "x.npy"], "has no model"),
    ],
)
def test_bad_input_exits_with_2_names_the_cause_and_stores_nothing(capsys, arguments, message):
    Simulation(spec_of(budget={"trials": 33 if "name=sim" in arguments else 20})).run()
    assert message in output(capsys, *arguments, status=2)
    assert [study["name"] for study in json.loads(output(capsys, "list", "--json"))] == ["sim"]


@pytest.mark.cluster
def test_study_from_start_to_predictions_and_then_extended(tmp_path, capsys):
    with Run(tiny_spec(pruner="none"), tmp_path) as run:
        until(run.training)
        sockets = [c for process in run.family() for c in psutil.net_connections() if c.pid == process.pid]
        addresses = {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == psutil.CONN_LISTEN}
        assert addresses == {"127.0.0.1"}
        summary = run.result()
        until(lambda: not run.family(), 30)
    assert (summary["state"], summary["counts"]["complete"], summary["test_reads"]) == ("finished", 4, 1)
    assert summary["engine"] in ("simd", "fused") and summary["versions"]["ray"]
    assert json.loads(output(capsys, "show", "tiny", "--json")) == summary
    reported = summary["best"]["test_error"]
    assert f"{100 * reported['mean']:.2f}% ± {100 * reported['sd']:.2f}% over 2 " in output(capsys, "show", "tiny")
    assert_mirrored(run.study)

    test = load("digits")[1]()
    np.save(tmp_path / "test.npy", test.x)
    labels = np.array(output(capsys, "predict", "tiny", tmp_path / "test.npy").split(), int)
    assert np.mean(labels != test.y) == reported["ensemble"]
    assert mlflow_client().get_model_version("tiny", "1").run_id == summary["mlflow"]["run_id"]
    assert f"val_loss {run.study.trials()[1].value:.4g}" in output(capsys, "rerun", "tiny", 1).splitlines()[-1]

    before = run.study.trials()
    with Run(tiny_spec(pruner="none", budget={"trials": 7}), tmp_path) as longer:
        extended = longer.result()
    assert longer.study.trials()[:4] == before and extended["counts"]["complete"] == 7
    models = [(one["best"]["number"], one["best"].get("ensemble", {}).get("trials")) for one in (summary, extended)]
    assert extended["test_reads"] == 1 + (models[0] != models[1])
    assert_mirrored(longer.study)


@pytest.mark.cluster
def test_two_studies_run_side_by_side_on_users_tables(tmp_path, capsys):
    rows = np.random.default_rng(0).uniform(0, 1, (400, 2)).round(3)
    colours, prices = np.where(rows[:, 0] > 0.5, "red", "blue"), 50_000 + 1000 * rows[:, 1]
    for name, column in (("colour", colours), ("price", prices)):
        lines = [f"{a};{b};{value}".replace(".", ",") for (a, b), value in zip(rows, column, strict=True)]
        (tmp_path / f"{name}.csv").write_text("\n".join([f"a;b;{name}", *lines]))
    (tmp_path / "new.csv").write_text("b,a\n0.2,0.9\n0.8,0.1\n")

    def spec(name, task):
        params = {"hidden1": 16, "hidden2": 16, "fine_tuning": "backprop", "optimizer": "adamw", "batch_size": 16}
        data = {"path": f"{name}.csv", "label": name, "task": task}
        changes = {"params": params | {"eta": [0.02, 0.03]}, "resources": ONE_WORKER}
        return tiny_spec(name=name, model="dbn", data=data, confirm={"top": 1, "seeds": 1}) | changes

    with Run(spec("colour", "classification"), tmp_path) as one, Run(spec("price", "regression"), tmp_path) as other:
        assert one.result()["best"]["test_error"]["classes"] == ["blue", "red"]
        assert other.result()["best"]["test_error"]["mean"] < 50
    assert output(capsys, "predict", "colour", tmp_path / "new.csv").split() == ["red", "blue"]
    shares = pd.read_csv(io.StringIO(output(capsys, "predict", "colour", tmp_path / "new.csv", "--proba")))
    assert list(shares.idxmax(axis=1)) == ["red", "blue"] and list(shares.sum(axis=1)) == pytest.approx([1, 1])
    predicted = output(capsys, "predict", "price", tmp_path / "new.csv").split()
    assert list(map(float, predicted)) == pytest.approx([50_200, 50_800], abs=80)
    assert_mirrored(one.study)
    assert_mirrored(other.study)

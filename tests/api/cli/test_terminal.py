import csv
import io
from pathlib import Path

import numpy as np
import pytest

from paceline.api.cli.commands import main
from paceline.models.data.loading import load as load_data
from paceline.search import load
from tests.search.simulation import Simulation, spec_of


def printed(capsys, *arguments, status=0):
    assert main([*map(str, arguments)]) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


@pytest.fixture
def finished(home):
    (Path(__file__).parents[2] / "stored" / "format-1").copy(home)
    return load("finished")


def test_trials_are_listed_with_the_best_marked_and_as_csv(capsys):
    study = Simulation(spec_of()).run()
    lines = printed(capsys, "trials", "sim").splitlines()
    assert len(lines) == 21 and [int(line.split()[0]) for line in lines if line.endswith("best")] == [
        study.summary["best"]["number"]
    ]
    rows = csv.DictReader(io.StringIO(printed(capsys, "trials", "sim", "--csv")))
    assert [float(row["params.eta"]) for row in rows] == [trial.params["eta"] for trial in study.trials]


def test_compare_sets_studies_side_by_side_and_delete_takes_only_the_named_one(finished, capsys):
    Simulation(spec_of()).run()
    rows = {line[:16].strip(): line[16:].split() for line in printed(capsys, "compare", "finished", "sim").splitlines()}
    assert rows["Test error"] == [f"{100 * finished.best['test_error']['ensemble']:.2f}%", "-"]
    printed(capsys, "delete", "finished")
    assert "no study is named" in printed(capsys, "show", "finished", status=2)
    assert "sim" in printed(capsys, "list")


def test_export_predicts_without_its_study_and_overwrites_nothing(finished, capsys, tmp_path):
    np.save(tmp_path / "x.npy", load_data("digits")[1]().x)
    expected = printed(capsys, "predict", "finished", tmp_path / "x.npy")
    printed(capsys, "export", "finished", tmp_path / "out")
    assert "not an empty folder" in printed(capsys, "export", "finished", tmp_path / "out", status=2)
    printed(capsys, "delete", "finished")
    assert printed(capsys, "predict", tmp_path / "out", tmp_path / "x.npy") == expected
    readme = (tmp_path / "out" / "README.md").read_text()
    assert (
        f"trial {finished.best['number']}" in readme and f"{100 * finished.best['test_error']['mean']:.2f}%" in readme
    )


def test_rerun_takes_the_winner_as_best(finished, capsys):
    assert printed(capsys, "rerun", "finished", "best") == printed(capsys, "rerun", "finished", finished.best["number"])
    assert "or best" in printed(capsys, "rerun", "finished", "worst", status=2)

import json
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from sklearn.datasets import load_digits, load_wine

from paceline.search import load
from paceline.search.spec.parsing import read_content
from tests.processes import ONE_WORKER, paceline
from tests.search.own.local import Local

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("database")


def test_guide_quotes_the_example_as_it_is():
    quoted = re.findall(r"```(python|yaml)\n(.*?)```", (ROOT / "docs" / "own-model.md").read_text(), re.DOTALL)
    files = {"python": "nets.py", "yaml": "study.yaml"}
    assert {language for language, _ in quoted} == files.keys()
    for language, block in quoted:
        if not block.startswith("params:"):  # a few lines to add to any spec
            assert block in (ROOT / "examples" / files[language]).read_text()


@pytest.mark.cluster
def test_guides_study_runs_and_its_winner_predicts_without_the_source(tmp_path):
    project = (ROOT / "examples").copy(tmp_path / "project")
    changes = "budget.trials=4", "params.epochs=4", "confirm={top: 1, seeds: 2}", "objective=top2", "maximize=[top2]"
    options = [f"--set={change}" for change in (*changes, f"resources={ONE_WORKER}")]
    study = json.loads(paceline("run", "project/study.yaml", "--json", *options, cwd=tmp_path).stdout)
    assert (study["state"], study["counts"]["failed"]) == ("finished", 0)
    assert "stacked" in study["engine"]
    assert study["best"]["value"] > 0.9

    shutil.rmtree(project)
    digits = load_digits()
    np.savez(tmp_path / "images.npz", x=digits.images[:200].astype(np.uint8))
    labels = paceline("predict", "own-model", "images.npz", cwd=tmp_path).stdout.split()
    assert np.mean(np.array(labels, int) == digits.target[:200]) > 0.85


@pytest.mark.parametrize("name", ["optuna", "tune"])
def test_own_training_guide_quotes_the_spec_as_it_is(name):
    assert (ROOT / "examples" / f"{name}.yaml").read_text() in (ROOT / "docs" / "own-training.md").read_text()


@pytest.mark.cluster
def test_optuna_script_runs_unchanged_and_a_trial_of_it_runs_again(tmp_path):
    changes = "--set=budget.trials=6", "--set=confirm={top: 2, seeds: 2}", "--set=resources.workers=1"
    study = json.loads(paceline("run", ROOT / "examples" / "optuna.yaml", "--json", *changes, cwd=tmp_path).stdout)
    assert (study["state"], study["counts"]["failed"], study["has_model"]) == ("finished", 0, False)
    assert study["best"]["confirmed"]["mean"] > 0.9 and study["best"]["test_error"] is None
    assert load("optuna").summary["mlflow"]["caught_up"] and load("optuna").plot("curves").data
    again = paceline("rerun", "optuna", study["best"]["number"]).stdout.splitlines()
    assert len(again) == 16 and f"accuracy {study['best']['value']:.4g} " in again[-1]


def test_tune_script_runs_unchanged():
    content, folder = read_content(ROOT / "examples" / "tune.yaml", ["budget.trials=3", "confirm=none"])
    run = Local(folder, **content)
    assert run.result.best["value"] > 0.8 and "checkpoint/state.pt" in run.files(0)


@pytest.mark.cluster
def test_notebook_runs_in_a_kernel_and_its_model_loads_in_a_later_process(tmp_path):
    book = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    NotebookClient(book, timeout=360, resources={"metadata": {"path": tmp_path}}).execute()
    _, _, network, plot, _, _, function, _ = (cell.get("outputs") for cell in book.cells)
    for outputs, name in ((network, "wine"), (function, "neighbours")):
        bar, table = (output.data["text/html"] for output in outputs)  # and nothing else was printed
        assert f"{name}: 100% finished" in bar and "<progress" in bar and f"{name}: finished</td>" in table
    assert "application/vnd.plotly.v1+json" in plot[-1].data

    wine, result = load_wine(as_frame=True), load("wine")
    assert np.mean(result.model.predict(wine.data) == wine.target) > 0.9
    assert load("neighbours").best["value"] > 0.95

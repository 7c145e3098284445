import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.processes import paceline

ROOT = Path(__file__).parents[1]


def test_guide_quotes_the_example_as_it_is():
    quoted = re.findall(r"```(python|yaml)\n(.*?)```", (ROOT / "docs" / "own-model.md").read_text(), re.DOTALL)
    files = {"python": "nets.py", "yaml": "study.yaml"}
    assert {language for language, _ in quoted} == files.keys()
    for language, block in quoted:
        assert block in (ROOT / "examples" / files[language]).read_text()


@pytest.mark.cluster
def test_guides_study_runs_and_its_winner_predicts_without_the_source(tmp_path):
    project = (ROOT / "examples").copy(tmp_path / "project")
    changes = "budget.trials=4", "params.epochs=4", "confirm={top: 1, seeds: 2}", "objective=top2", "maximize=[top2]"
    options = [f"--set={change}" for change in (*changes, "resources.workers=1")]
    study = json.loads(paceline("run", "project/study.yaml", "--json", *options, cwd=tmp_path).stdout)
    assert (study["state"], study["counts"]["failed"]) == ("finished", 0)
    assert "stacked" in study["engine"]
    assert study["best"]["value"] > 0.9

    shutil.rmtree(project)
    digits = load_digits()
    np.savez(tmp_path / "images.npz", x=digits.images[:200].astype(np.uint8))
    labels = paceline("predict", "own-model", "images.npz", cwd=tmp_path).stdout.split()
    assert np.mean(np.array(labels, int) == digits.target[:200]) > 0.85

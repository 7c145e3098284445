"""The last step of a study: the winner meets the test split, once, and is exported."""

from pathlib import Path
from typing import Any

import numpy as np

from paceline.models import checksums
from paceline.models.data.dataset import Schema, Split
from paceline.models.model import Model
from paceline.search.checks.problem import Problem
from paceline.search.errors import StudyFailed
from paceline.search.storage.record import TestError, finite
from paceline.search.storage.scratch import scratch_folder
from paceline.search.storage.trials import Trial
from paceline.search.studies import Study
from paceline.search.trees import map_leaves
from paceline.search.worker.messages import Assignment


def test_and_export(
    study: Study, problem: Problem, winner: Trial, head: str, members: list[Assignment], name: str
) -> TestError:
    """Returns the test figures. They come from the exported model itself, on a CPU, as users will run it."""
    store, space = study.store, problem.space
    contents = [(store / "refits").get(member.key) for member in members]
    if not members:
        raise StudyFailed(f"the winner, trial {winner.number}, diverged in every refit; lower the range of eta")
    if not all(map(checksums.intact, contents)):
        raise StudyFailed(f"the refitted weights in {store.root} are damaged or missing. Run the study again to go on")
    with scratch_folder() as folder:
        values = [space.spec.values(winner.params), *(member.values for member in members)]
        problem.call(_export, space.model, values, problem.dataset.schema, head, contents, folder)
        (store / name).upload(folder)
        study.set("test_reads", study.record().test_reads + 1)  # first, so that no read goes uncounted
        report = problem.call(_evaluate, folder, problem.read_test(), space.spec.objective[0], problem.dataset.y)
    if None in map_leaves([report.get("objective", {}).get(key, 0) for key in ("mean", "ensemble")], float, finite):
        del report["objective"]  # such as an AUC, where the test split has one class
    return TestError(**map_leaves(report, float, finite))


def _export(
    model: Model[Any], values: list[dict[str, Any]], schema: Schema, head: str, contents: list[bytes], folder: Path
) -> None:
    from paceline.models.predictor import Predictor

    members = [member for content in contents if (member := checksums.loads(content))]
    winner, *own = (model.params(**settings) for settings in values)
    Predictor(model, winner, schema, head, members, own).save(folder)


def _evaluate(folder: Path, test: Split, objective: str, known: np.ndarray) -> dict[str, Any]:
    from paceline.models.predictor import Predictor

    return Predictor.load(folder).evaluate(test, objective, known)

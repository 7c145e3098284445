"""The last step of a study: the winner meets the test split, once, and is exported."""

import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import load

from paceline.models.predictor import Predictor
from paceline.search.messages import StudyFailed
from paceline.search.problem import Problem
from paceline.search.studies import Study
from paceline.search.trees import map_leaves
from paceline.search.trials import Trial, finite


def test_and_export(study: Study, problem: Problem, winner: Trial, head: str, keys: list[str]) -> dict[str, Any]:
    """Returns the test figures. They come from the exported model itself, on a CPU, as users will run it."""
    store, space = study.store, problem.space
    contents = [(store / "refits").get(key) for key in keys]
    if not keys:
        raise StudyFailed(f"the winner, trial {winner.number}, diverged in every refit; lower the range of eta")
    if None in contents:
        raise StudyFailed(f"the refitted weights are missing from {store.root}; is PACELINE_STORE set as before?")
    members = [load(content) for content in contents if content]
    predictor = Predictor(space.model, space.params(winner.params), problem.dataset.schema, head, members)
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        predictor.save(Path(folder))
        (store / f"model-{winner.number}").upload(Path(folder))
    study.set("test_reads", study.attrs().get("test_reads", 0) + 1)  # first, so that no read goes uncounted
    return map_leaves(predictor.evaluate(problem.read_test()), float, finite)

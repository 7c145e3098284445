"""Objects in place of names."""

import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch

from paceline.models.errors import InputError
from paceline.search import run
from paceline.search.checks.given import with_objects
from paceline.search.checks.problem import Problem
from paceline.search.spec.study_spec import parse_spec

CELL = """
import numpy as np, pandas as pd, torch
rows, table, weights, SCALE = np.arange(9), pd.DataFrame({"a": ["x", "y"]}), torch.ones(3), 2
unused = object()
class Helper:
    def size(self):
        return len(table) * weights.sum()
def objective(trial):
    return SCALE * sum(row for row in rows) + Helper().size()
"""


def fingerprint(cell, folder):
    exec(compile(cell, f"cell-{len(cell)}", "exec"), scope := {"__name__": "__main__"})
    return with_objects({"name": "a"}, folder, None, None, scope["objective"])[1].function.fingerprint


def test_function_is_the_same_in_a_new_kernel_until_its_code_or_its_data_changes(tmp_path):
    first = fingerprint(CELL, tmp_path)
    assert fingerprint(f"# a comment\n\n{CELL}", tmp_path) == first
    edits = [("(9)", "(8)"), ('"y"', '"z"'), ("ones", "zeros"), (", 2\n", ", 3\n"), ("len(table) *", "len(table) +")]
    assert len({first, *(fingerprint(CELL.replace(*edit), tmp_path) for edit in edits)}) == 6


def test_frame_pair_and_dataset_give_the_same_rows(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    y = (x[:, 0] > 0).astype(int)
    forms = (
        pd.DataFrame(x, columns=[*"abc"]).assign(y=y),
        (x, y),
        torch.utils.data.TensorDataset(*map(torch.tensor, (x, y))),
    )
    for data in forms:
        spec, given = with_objects({"name": "a", "data": {"validation": 0.2}}, tmp_path, None, data, None)
        problem = Problem.of(spec, tmp_path, given=given)
        assert (problem.space.spec.model, len(problem.dataset.y), len(problem.read_test().y)) == ("mlp", 170, 30)
    with pytest.raises(InputError, match=r"pass it, as in run\(spec, data=frame\)"):
        run(problem.space.spec)


def test_name_in_main_stands_for_that_object_or_is_refused(tmp_path, monkeypatch):
    def build(input_shape, num_classes):
        return torch.nn.Linear(input_shape[0], num_classes)

    monkeypatch.setattr(sys.modules["__main__"], "Net", build, raising=False)
    spec = parse_spec({"name": "a", "model": "__main__:Net", "data": "digits"})
    named, given = with_objects(spec, tmp_path, None, None, None)
    assert named.model == given.model.name and named.model_fields_set == spec.model_fields_set
    with pytest.raises(InputError, match="pass the object"):
        run({"name": "a", "model": "__main__:Other", "data": "digits"})
    with pytest.raises(InputError, match=r"pass it, as in run\(spec, train=other\)"):
        run({"name": "a", "train": "__main__:other"})


def test_function_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to another process.*lock"):
        run({"name": "a"}, train=lambda trial: lock.locked())

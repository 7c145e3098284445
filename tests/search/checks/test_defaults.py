import numpy as np
import pandas as pd
import pytest
from PIL import Image

from paceline.models.errors import InputError
from paceline.search.checks.defaults import complete
from paceline.search.driver.running import check
from paceline.search.errors import Conflict
from paceline.search.spec.parsing import read_spec
from paceline.search.spec.study_spec import Range, parse_spec
from paceline.search.studies import Studies


def table(folder, rows=200, name="my visits (2).csv"):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.random(rows), "kind": random.choice(["a", "b"], rows)})
    frame.assign(cost=random.random(rows), ward=np.arange(rows) % 4).to_csv(folder / name, index=False)
    return folder / name


def searched(spec):
    return {name for name, domain in spec.params.items() if isinstance(domain, Range | list)}


def test_bare_table_gets_a_name_a_task_the_mlp_its_ranges_and_folds(tmp_path):
    spec = check(*read_spec(table(tmp_path), ["params.depth=[1, 2]", "params.eta=0.01"], "cost")).space.spec
    assert (spec.name, spec.model, spec.data.task, spec.folds) == ("my-visits-2", "mlp", "regression", 5)
    assert (spec.params["depth"], spec.params["eta"]) == ([1, 2], 0.01) and "lambda2" in searched(spec)


@pytest.mark.parametrize(
    ("rows", "more"), [(3000, []), (200, ["folds=1"]), (200, ["data.validation=0.3"]), (200, ["data.group=ward"])]
)
def test_table_that_is_large_or_says_how_to_split_it_gets_no_folds(tmp_path, rows, more):
    assert complete(*read_spec(table(tmp_path, rows), more, "kind"))[0].folds == 1


def test_named_mlp_searches_default_ranges_only_if_the_spec_searches_nothing(tmp_path):
    base = {"name": "a", "model": "mlp", "data": {"path": table(tmp_path).name, "label": "kind"}}
    assert "eta" in searched(complete(parse_spec(base | {"params": {"epochs": 3}}), tmp_path)[0])
    assert searched(complete(parse_spec(base | {"params": {"depth": [1, 2]}}), tmp_path)[0]) == {"depth"}


def test_images_keep_the_papers_network_unless_they_come_bare(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((60, 1, 8, 8)), y=np.arange(60) % 2)
    spec = complete(parse_spec({"name": "a", "data": {"path": "a.npz"}}), tmp_path)[0]
    assert (spec.model, spec.params, spec.folds) == ("sresnet", {}, 1)
    bare = complete(*read_spec(tmp_path / "a.npz"))[0]
    assert bare.model == "sresnet" and {"eta", "p_s"} <= searched(bare)


def test_same_command_resumes_and_extends_the_completed_study(tmp_path):
    file = table(tmp_path)
    stored = Studies().admit(check(*read_spec(file, [], "cost")).space.spec).spec
    assert check(*read_spec(file, [], "cost")).space.spec == stored
    wider = check(*read_spec(file, ["params.p_h={low: 0.1, high: 1}", "budget.trials=99"], "cost")).space.spec
    assert Studies().admit(wider).spec.params == stored.params | {"p_h": Range(low=0.1, high=1)}
    with pytest.raises(Conflict, match="cannot be lowered"):
        check(*read_spec(file, ["params.p_h={low: 0.1, high: 1}"], "cost"))


def test_spec_under_any_file_name_is_still_a_spec(tmp_path):
    (tmp_path / "study.txt").write_text("data: digits")
    assert read_spec(tmp_path / "study.txt")[0].data == "digits"


def test_table_with_a_validation_file_of_its_own_gets_no_folds(tmp_path):
    (folder := tmp_path / "data").mkdir()
    table(folder, 200, "train.csv")
    table(folder, 50, "validation.csv")
    assert complete(*read_spec(folder, [], "kind"))[0].folds == 1


def test_network_for_images_refuses_a_table_and_names_the_remedy(tmp_path):
    with pytest.raises(InputError, match="use model: mlp"):
        check(*read_spec(table(tmp_path), ["model=sresnet"], "kind"))


@pytest.mark.parametrize(("size", "shape"), [((200, 150), (3, 64, 64)), ((40, 30), (3, 30, 40))])
def test_bare_folder_of_large_photos_is_scaled_down(tmp_path, size, shape):
    for number in range(12):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (20 * number, 0, 9)).save(folder / f"{number}.png")
    problem = check(*read_spec(tmp_path / "photos"))
    assert (problem.space.spec.model, problem.dataset.schema.input_shape) == ("sresnet", shape)

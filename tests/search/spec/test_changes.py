"""Widening a range, by whichever way the spec comes in."""

import pytest

from paceline.search import InputError, run
from paceline.search.checks.defaults import complete
from paceline.search.spec.study_spec import parse_spec
from paceline.search.studies import Studies

NET = "import torch\ndef build(input_shape, num_classes, gain=None):\n return torch.nn.Linear(64, num_classes)"


def spec_of(model, name, low, high):
    return parse_spec({"name": "a", "model": model, "data": "digits", "params": {name: {"low": low, "high": high}}})


@pytest.mark.parametrize(("model", "name"), [("sresnet", "width"), ("lab", "gain")])
def test_range_of_whole_numbers_is_not_widened_to_fractions(tmp_path, monkeypatch, model, name):
    (about := tmp_path / "lab-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: lab\nVersion: 1")
    (about / "entry_points.txt").write_text("[paceline.models]\nlab = lab_of_gains:build")
    (tmp_path / "lab_of_gains.py").write_text(NET)
    monkeypatch.syspath_prepend(tmp_path)
    stored, wider = Studies().admit(spec_of(model, name, 2, 4)).spec, spec_of(model, name, 1.5, 4)
    for way_in in (run, lambda spec: Studies().admit(complete(spec, tmp_path)[0])):
        with pytest.raises(InputError, match=f"params.{name}: .*whole"):
            way_in(wider)
    assert Studies().get("a").spec == stored


def test_range_of_fractions_may_be_widened_to_whole_ends():
    Studies().admit(spec_of("sresnet", "p_s", 0.2, 0.8))
    assert Studies().admit(spec_of("sresnet", "p_s", 0, 1)).spec.params["p_s"].high == 1

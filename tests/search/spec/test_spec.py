import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from paceline.models import registry
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError
from paceline.search.checks import preflight
from paceline.search.spec.changes import continued, extends, from_storage
from paceline.search.spec.parsing import PRESETS, parse_text, read_spec
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import SpecError, StudySpec, parse_spec


def space_of(text):
    spec = parse_spec({"name": "s", "data": "digits"} | parse_text(text))
    return Space(spec, registry.find(spec.model))


@pytest.mark.parametrize("preset", ["digits", "usps", "mnist", "mnist-dbn"])
def test_preset_is_valid_and_survives_json(preset):
    spec, _ = read_spec(preset)
    space = Space(spec, registry.find(spec.model))
    assert {"p_h", "lambda1", "lambda2", "eta"} <= space.distributions.keys()
    assert space.restrict(spec.baseline) == spec.baseline
    assert StudySpec.model_validate(json.loads(spec.model_dump_json())) == spec


def test_usps_baseline_is_the_papers_setting():
    assert read_spec("usps")[0].baseline == {"p_s": 0.8, "p_h": 0.7, "lambda1": 1e-5, "lambda2": 1e-3, "eta": 0.1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budgte: {trials: 3}", "budgte: unknown key; did you mean budget?"),
        ("budget: {trails: 3}", "budget.trails: unknown key; did you mean trials?"),
        ("params: {lamda1: 0.1}", "params.lamda1: unknown key; did you mean lambda1?"),
        ("params: {eta: {low: 0.1, hihg: 1}}", "params.eta.hihg: unknown key; did you mean high?"),
        ("params: {eta: {low: 0, high: 1, log: true}}", "params.eta: a log range needs low > 0, got 0"),
        ("params: {eta: {low: 2, high: 1}}", "params.eta: low (2) is above high (1)"),
        ("params: {eta: .nan}", "params.eta: expected a finite number"),
        ("params: {eta: []}", "params.eta: list should have at least 1 item"),
        ("params: {p_s: {low: 0, high: 1.5}}", "params.p_s: input should be less than or equal to 1, got 1.5"),
        ("params: {depth: {low: 4, high: 8}}", "params.depth: blocks have two layers"),
        ("params: {width: {low: 4.5, high: 8}}", "params.width: takes whole numbers"),
        ("params: {activation: [maxout, tanh]}", "params.activation: input should be 'maxout' or 'relu'"),
        ("params: {augment_strength: {low: 0, high: 1}}", "params.augment_strength: is searched only while augment"),
        ("params: {eta: {choices: [1], when: {p_s: 1}}, p_s: {choices: [1], when: {eta: 1}}}", "in a circle"),
        ("objective: val_los", "objective: unknown metric 'val_los'; did you mean val_loss?"),
        ("model: sresnt", "did you mean sresnet?"),
        ("data: cifar", "data: input should be 'digits', 'usps' or 'mnist'"),
        ("name: ../up", "name: use up to 63 letters"),
        ("budget: {trials: 100001}", "budget.trials: input should be less than or equal to 100000"),
        ("budget: {time: soon}", "budget.time: expected seconds"),
        ("{sampler: grid, params: {eta: {low: 0.1, high: 1}}}", "params.eta: a grid needs a list"),
        ("{params: {eta: [0.1]}, enqueue: [{eta: 5}]}", "enqueue.0.eta: 5 lies outside params.eta"),
        ("seed: 1\nseed: 2", "seed: is given twice"),
        ("a: [1", "is not valid YAML"),
        ("a: !!python/object/apply:os.getpid []", "is not valid YAML"),
        ("a: " + "[" * 5000, "may nest 16 levels"),
        ("a: &a [1]\nb: [" + "*a, " * 100 + "]", "24 aliases"),
    ],
)
def test_bad_spec_is_refused_with_its_field_and_cause(text, message):
    with pytest.raises(InputError) as raised:
        space_of(text)
    assert message in str(raised.value)


def test_ranges_follow_the_parameters_type():
    space = space_of(
        "params: {p_s: {low: 0, high: 1}, lambda1: {low: 1e-7, high: 1E-4, log: true},"
        " depth: {low: 4, high: 9, step: 2}, eta: {low: 0.1, high: 0.1}, activation: [relu, maxout]}"
    )
    assert space.distributions == {
        "p_s": FloatDistribution(0, 1),
        "lambda1": FloatDistribution(1e-7, 1e-4, log=True),
        "depth": IntDistribution(4, 8, step=2),
        "eta": FloatDistribution(0.1, 0.1),
        "activation": CategoricalDistribution(["relu", "maxout"]),
    }


def test_network_past_the_size_limit_is_refused_without_being_built():
    with pytest.raises(SpecError, match="the limit is 200,000,000"):
        preflight.check(space_of("params: {width: [8, 1024], depth: 1000}"), Schema((1, 8, 8), (0, 1)))


def test_overrides_reach_into_sections_and_replace_ranges():
    spec, _ = read_spec("digits", ["params.eta=1e-2", "budget.time=10m", "confirm=none", "name=007"])
    assert (spec.params["eta"], spec.budget.time, spec.budget.trials) == (0.01, 600, 32)
    assert (spec.confirm, spec.name) == (None, "007")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.YAML", "\r\ndata: digits\r\n"), ("a.JSON", '{\n\t"data": "digits"}')])
def test_file_as_saved_on_windows_gives_the_same_spec_named_after_it(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_spec(tmp_path / name) == (StudySpec(name="a", data="digits"), tmp_path)


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["low", "high", "step", "log", "choices", "when", "eta", "depth"]), inner)
    ),
)


@given(st.sampled_from(sorted(StudySpec.model_fields)), ANY)
def test_any_value_in_any_field_is_accepted_or_refused_by_name(field, value):
    try:
        spec = parse_spec(parse_text(PRESETS["digits"].read_text()) | {field: value})
        Space(spec, registry.find(spec.model))
    except InputError as error:
        assert field in str(error)


def test_built_in_metrics_know_their_direction_but_a_stored_study_keeps_its_own():
    spec = parse_spec({"name": "a", "data": "digits", "objective": ["val_mae", "val_auc"]})
    assert [*map(spec.sign, spec.objective)] == [1, -1]
    stored = from_storage(spec.model_dump() | {"maximize": []})
    assert continued(stored, spec).sign("val_auc") == 1 and not extends(stored, spec)

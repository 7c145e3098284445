"""Spaces as people write them: finite ones, choices of lists, and settings that cannot be built."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import FloatDistribution, IntDistribution

from paceline.models.errors import Unbuildable
from paceline.search.errors import Conflict
from paceline.search.spec import domains
from paceline.search.spec.changes import continued
from paceline.search.spec.study_spec import SpecError
from paceline.search.studies import Studies
from tests.search.simulation import Simulation, bowl, spec_of

NETS = """
from torch import nn

def net(input_shape, num_classes, dim=16, heads=2, dropout=0.1, layers=(32,), options: dict | None = None):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))
"""
SAMPLERS = ["tpe", "random", "qmc", "cmaes", "nsga2", "grid"]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return lambda params, **changes: spec_of(params, model=f"{tmp_path}/nets.py:net", **changes)


def divisible(assignment, epoch):
    if assignment.values["dim"] % assignment.values["heads"]:
        raise Unbuildable("heads must divide dim")
    return bowl(assignment, epoch)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_finite_space_is_used_up_without_a_repeat_across_a_restart(sampler):
    params = {"eta": [0.01, 0.1], "p_s": {"low": 0, "high": 0.3, "step": 0.1}, "augment": [False, True]}
    spec = spec_of(params | {"augment_strength": [0.5, 1.0]}, sampler=sampler, budget={"trials": 100})
    Simulation(spec).run(steps=5)
    trials = Simulation(spec).run().trials
    points = {(t.params["eta"], round(t.params["p_s"], 9), t.params.get("augment_strength")) for t in trials}
    assert len(trials) == len(points) == 2 * 4 * 3


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_every_whole_number_of_a_log_range_is_tried_whatever_is_enqueued_or_reordered(sampler):
    params, first = {"width": {"low": 1, "high": 8, "log": True}, "p_s": [0.5, 1]}, {"width": 2, "p_s": 1}
    more = {"sampler": sampler, "budget": {"trials": 99}, "baseline": first, "enqueue": [first]}
    Simulation(spec_of(params, **more)).run(steps=3)
    stored = Studies().admit(spec_of(dict(reversed(params.items())), **more)).spec
    spec = continued(stored, spec_of(dict(reversed(params.items())), **more))
    assert len({tuple(sorted(trial.params.items())) for trial in Simulation(spec).run().trials}) == 16


def test_a_new_parameter_is_a_change_even_if_it_is_null(own):
    Simulation(own({"dim": [12, 16]}))
    with pytest.raises(Conflict, match=r"params\.options"):
        Simulation(own({"dim": [12, 16], "options": None}))


def test_choice_may_be_a_list_or_a_mapping(own):
    layers, options = [[32], [64, 32]], [{"act": "relu"}, {"act": "gelu", "sizes": [1, 2]}]
    spec = own({"layers": layers, "options": options}, enqueue=[{"layers": [64, 32]}], baseline={"layers": [32]})
    Simulation(spec, slots=1).run(steps=2)
    simulation = Simulation(spec).run()
    tried = [spec.values(trial.params) for trial in simulation.trials]
    assert [values["layers"] for values in tried[:2]] == layers
    assert sorted(repr((v["layers"], v["options"])) for v in tried) == sorted(
        map(repr, itertools.product(layers, options))
    )
    assert simulation.summary["best"]["params"]["layers"] in layers


def test_fixed_list_is_a_choice_of_one_and_the_error_says_so(own):
    assert Simulation(own({"layers": [[64, 32]]})).run().given[0].values["layers"] == [64, 32]
    with pytest.raises(SpecError, match=r"write a fixed list as \[\[64, 32\]\]"):
        Simulation(own({"layers": [64, 32]}, name="flat"))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_impossible_pair_is_listed_and_costs_no_budget(own, sampler):
    spec = own({"dim": [12, 16], "heads": [2, 3]}, sampler=sampler, pruner="none", budget={"trials": 4})
    summary = Simulation(spec, divisible).run().summary
    assert (summary["counts"]["complete"], summary["counts"]["skipped"]) == (3, 1)
    assert summary["skipped"] == [{"params": {"dim": 16, "heads": 3}, "reason": "heads must divide dim"}]


@pytest.mark.parametrize(
    ("more", "chances"), [({"eta": {"low": 0.01, "high": 1}}, 1), ({"dropout": {"low": 0, "high": 1}}, 3)]
)
def test_impossible_pair_is_not_tried_again_with_other_settings(own, more, chances):
    spec = own({"dim": [12, 16], "heads": [2, 3]} | more, sampler="random", budget={"trials": 40})
    simulation = Simulation(spec, divisible, slots=1).run()
    assert simulation.summary["counts"]["skipped"] == chances and len(simulation.trials) == 40 + chances


@pytest.mark.parametrize("sampler", ["tpe", "cmaes"])
def test_winner_at_an_edge_is_named_and_wider_ranges_keep_the_trials(sampler):
    def study(low, trials, **more):
        eta = {"low": low, "high": 1, "log": True} | more
        return spec_of({"eta": eta, "p_s": {"low": 0, "high": 1}}, sampler=sampler, budget={"trials": trials})

    narrow = Simulation(study(0.2, 40)).run()
    before = narrow.trials
    assert narrow.summary["edges"] == {"eta": "low"} or sampler == "cmaes"  # which keeps away from the ends
    wide = Simulation(study(0.001, 100)).run()
    assert wide.trials[:40] == before and wide.summary["edges"] == {} and wide.summary["best"]["params"]["eta"] < 0.1
    for other in (study(0.01, 100), study(0.0001, 100, log=False)):
        with pytest.raises(Conflict, match=r"params\.eta"):
            Simulation(other)


@given(st.floats(0, 1), st.integers(1, 50), st.integers(0, 50), st.booleans(), st.booleans())
def test_any_share_gives_a_value_of_the_range_whose_own_share_gives_it_again(share, low, span, whole, log):
    domain = (IntDistribution if whole else FloatDistribution)(low, low + span, log=log)
    value = domains.value_at(domain, share)
    assert domains.contains(domain, value)
    assert domains.value_at(domain, domains.share_of(domain, value)) == pytest.approx(value)

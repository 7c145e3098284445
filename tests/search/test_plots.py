import json

import numpy as np
import optuna
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution

from paceline.models.errors import InputError
from paceline.search import plots
from paceline.search.studies import Studies
from tests.search import written


def traces(study, kind):
    return {trace.name: trace for trace in plots.figure(study, kind).data}


def test_an_empty_study_has_no_plots():
    study = written.admit()
    assert [plots.figure(study, kind) for kind in plots.KINDS] == [None] * len(plots.KINDS)


def test_an_unknown_kind_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="did you mean history"):
        plots.figure(written.admit(), "histroy")


def test_only_complete_trials_set_records():
    study = written.admit()
    for state, loss in [("complete", 0.5), ("pruned", 0.1), ("diverged", None), ("complete", 0.7), ("complete", 0.2)]:
        written.add(study, state, [0.9, loss])
    drawn = traces(study, "history")
    assert (drawn["best so far"].x, drawn["best so far"].y) == ((0, 4, 4), (0.5, 0.2, 0.2))
    assert (drawn["pruned"].x, drawn["complete"].x) == ((1,), (0, 3, 4))


def test_records_rise_when_more_is_better():
    study = written.admit(maximize=["val_loss"])
    for value in (0.5, 0.2, 0.7):
        written.add(study, losses=[value])
    assert traces(study, "history")["best so far"].y == (0.5, 0.7, 0.7)
    assert list(traces(study, "curves")) == ["trial 2", "trial 0", "trial 1"]


def test_importance_learns_from_pruned_trials():
    study, random = written.admit(), np.random.default_rng(0)
    for p_s, eta in random.uniform(0.01, 0.5, (60, 2)).tolist():
        written.end(study, written.start(study, eta=eta, p_s=p_s), "pruned", [p_s])
    [bars] = plots.figure(study, "importance").data
    assert bars.y[0] == "p_s" and bars.x[0] > 0.7


def searched(score, seed, trials=24):
    """The importance plot of a search over five parameters, which crowds them all around its best trials."""
    study, random = written.admit(f"seed-{seed}"), np.random.default_rng(seed)
    ranges = {name: FloatDistribution(0, 1) for name in ("lambda1", "lambda2", "p_s", "p_h", "eta")}
    search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6))
    for _ in range(trials):
        search.tell(trial := search.ask(ranges), score(trial.params) + 0.05 * random.normal())
    written.add_many(study, [(trial.params, [trial.value]) for trial in search.trials], ranges)
    drawn = plots.drawing(study, "importance")
    return drawn["data"][0], drawn["layout"]["annotations"][0]["text"]


@pytest.mark.parametrize("seed", range(5))
def test_importance_names_the_one_parameter_that_matters_at_24_trials(seed):
    bars, verdict = searched(lambda params: 4 * (params["eta"] - 0.6) ** 2, seed)
    assert (bars["y"][0], verdict) == ("eta", "Only eta has a clear effect")
    assert 0 < bars["error_x"]["arrayminus"][0] < bars["x"][0] and max(bars["x"][1:]) < 0.1


@pytest.mark.parametrize(("seed", "trials"), [(0, 24), (1, 24), (2, 24), (3, 3)])
def test_importance_says_so_when_the_trials_cannot_tell(seed, trials):
    assert searched(lambda params: 0, seed, trials)[1] == f"These {trials} trials cannot tell what matters"


def test_importance_compares_trials_at_equal_epochs_however_far_the_pruner_let_them_go():
    study, random = written.admit(), np.random.default_rng(0)
    for number, (eta, p_s) in enumerate(random.uniform(0.01, 0.5, (24, 2)).tolist()):
        rungs = {epoch: 1 / (eta * epoch) for epoch in (2, 3, 6)[: 1 + number % 3]}
        state = optuna.trial.TrialState.PRUNED
        given = {"params": {"eta": eta, "p_s": p_s}, "distributions": written.RANGES, "intermediate_values": rungs}
        study.storage.create_new_trial(study.study_id, optuna.create_trial(state=state, **given))
    [bars] = plots.figure(study, "importance").data
    assert bars.y[0] == "eta" and bars.x[0] > 0.9


def test_importance_finds_a_choice_and_takes_no_order_from_equal_scores():
    study = written.admit()
    ranges = {"kind": CategoricalDistribution(["a", "b", None]), "drift": FloatDistribution(0, 1)}
    rows = [({"kind": ["a", "b", None][n % 3], "drift": n / 30}, [float(n % 3 == 1)]) for n in range(30)]
    written.add_many(study, rows, ranges)
    assert plots.figure(study, "importance").layout.annotations[0].text == "Only kind has a clear effect"


def test_trials_that_all_diverged_give_no_plot():
    study = written.admit()
    for _ in range(8):
        written.add(study, "diverged", [None])
    assert [plots.figure(study, kind) for kind in plots.KINDS] == [None] * len(plots.KINDS)


def test_slices_show_each_parameter_on_its_own_scale_and_where_trials_diverged():
    study = written.admit()
    for eta, state, loss in [(0.02, "complete", 0.2), (0.1, "pruned", 0.6), (0.4, "diverged", None)]:
        written.end(study, written.start(study, eta=eta, p_s=eta), state, [loss])
    drawn = plots.figure(study, "slices")
    assert [(axis.title.text, axis.type) for axis in drawn.select_xaxes()] == [("eta", "log"), ("p_s", "linear")]
    points = {trace.name: (*trace.x, *trace.y, *trace.customdata) for trace in drawn.data if trace.xaxis == "x"}
    assert points == {"complete": (0.02, 0.2, 0), "pruned": (0.1, 0.6, 1), "diverged": (0.4, 0.6, 2)}


@pytest.mark.parametrize(("task", "ticks"), [("classification", ".2~%"), ("regression", None)])
def test_error_rates_are_shown_in_percent(task, ticks):
    study = written.admit(objective="val_error")
    study.set("origin", {"task": task})
    written.add(study), written.add(study)
    assert {plots.figure(study, kind).layout.yaxis.tickformat for kind in ("history", "curves", "slices")} == {ticks}
    assert plots.figure(study, "parallel").layout.xaxis.ticktext[0] == "val_error" + ", %" * bool(ticks)


def test_a_huge_loss_is_left_out_and_the_axis_says_so():
    study = written.admit()
    for loss in (0.3, 2.7e28, 0.5):
        written.add(study, losses=[loss])
    for kind in ("history", "curves", "slices"):
        drawn = plots.figure(study, kind)
        assert {y for trace in drawn.data for y in trace.y} - {None} == {0.3, 0.5}
        assert drawn.layout.yaxis.title.text == "val_loss (huge values left out)"
    assert "e+28" not in plots.figure(study, "parallel").to_json()


def test_fixed_parameters_give_no_importance_or_coordinates():
    study = written.admit(params={})
    written.add_many(study, [({}, [0.3]), ({}, [0.2])])
    assert plots.figure(study, "importance") is None and plots.figure(study, "parallel") is None


def test_parallel_coordinates_show_every_objective_and_skip_a_baseline_out_of_range():
    study = written.admit(objective=["val_loss", "parameters"])
    written.add(study, parameters=[7] * 3)
    written.end(study, written.start(study, eta=0.1, p_s=5.0), parameters=[8] * 3)
    written.end(study, written.start(study, eta=0.1), parameters=[9] * 3)
    assert plots.figure(study, "parallel").layout.xaxis.ticktext == ("val_loss", "parameters", "eta", "p_s")


def test_users_text_stays_text():
    hostile = '<a href="//x">y</a>'
    study = written.admit()
    ranges = {"kind": CategoricalDistribution([hostile, "plain", None])}
    written.add_many(study, [({"kind": kind}, [loss]) for loss, kind in enumerate(ranges["kind"].choices)], ranges)
    written.crown(study, 0, {"classes": [hostile, "2024-01-01"], "confusion": [[5, 1], [0, 7]]})
    for kind in ("parallel", "slices", "confusion"):
        text = str(json.loads(plots.figure(study, kind).to_json()))
        assert "&lt;a href" in text and "<a href" not in text
    assert plots.figure(study, "confusion").data[0].text == (["5", "1"], ["", "7"])


def test_a_large_study_is_sampled_and_keeps_its_best():
    study, random = written.admit(), np.random.default_rng(0)
    ranges = {name: FloatDistribution(0, 1) for name in "abc"}
    rows = [(dict(zip("abc", row, strict=True)), [2.0, row[0]]) for row in random.random((3000, 3)).tolist()]
    written.add_many(study, rows, ranges)
    best = min(range(3000), key=lambda number: rows[number][1][-1])
    counts = np.eye(300, dtype=int)
    counts[298, 299] = 4
    written.crown(study, best, {"classes": list(range(300)), "confusion": counts.tolist()})
    figures = {kind: plots.figure(study, kind) for kind in plots.KINDS}
    assert all(len(drawn.to_json()) < 100_000 for drawn in figures.values())
    assert best in figures["history"].data[-1].x and figures["curves"].data[1].name == f"trial {best}"
    assert figures["importance"].data[0].y[0] == "a"
    assert figures["confusion"].layout.xaxis.ticktext[-2:] == ("298", "299")


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["complete", "pruned", "diverged", "failed", "running"]),
            st.sampled_from([{"eta": 0.1}, {"eta": 0.2, "p_s": 0.0}, {"p_s": 1.0, "augment": True}]),
            st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=3),
        ),
        max_size=6,
    )
)
def test_any_mix_of_trials_gives_strict_json(tmp_path_factory, rows):
    study = written.admit(studies=Studies(str(tmp_path_factory.mktemp("plots") / "optuna.log")))
    for state, params, losses in rows:
        number = written.start(study, **params)
        if state != "running":
            written.end(study, number, state, [*losses, None] if state == "diverged" else losses)
    figures = {kind: plots.figure(study, kind) for kind in plots.KINDS}
    assert (figures["history"] is not None) == any(state in ("complete", "pruned") for state, _, _ in rows)
    for drawn in filter(None, figures.values()):
        json.loads(drawn.to_json(), parse_constant=pytest.fail)

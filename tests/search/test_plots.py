import json

import numpy as np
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
    assert [plots.figure(study, kind) for kind in plots.KINDS] == [None] * 5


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
    assert bars.y[0] == "p_s" and bars.x[0] > 0.7 and sum(bars.x) == pytest.approx(1)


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
    for kind in ("parallel", "confusion"):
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

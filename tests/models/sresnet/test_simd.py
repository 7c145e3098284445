import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.models.sresnet import SResNetParams
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.selection import Selector
from tests.models.sresnet.lockstep import (
    CASES,
    FLOAT32,
    MODEL,
    Alone,
    Case,
    check_lockstep,
    check_one_step,
    digits,
    distance,
    make_engine,
    plain_loss,
    step_together,
)


@pytest.mark.parametrize("name", ["maxout", "relu-colour-odd", "wide-regression"])
def test_lockstep_equals_training_alone(name):
    check_lockstep("simd", CASES[name], "cpu", FLOAT32)


def test_adamw_step_equals_the_plain_modules():
    """Only one: where a gradient is really zero Adam steps on the rounding, which then spreads to other weights."""
    check_one_step("simd", CASES["adamw"], "cpu", FLOAT32)


def test_step_equals_the_plain_modules_on_images_of_several_bands_and_blocks():
    check_one_step("simd", Case((1, 16, 16), {"batch_size": 40}), "cpu", FLOAT32)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(st.integers(1, 4), st.integers(4, 9), st.integers(4, 9)),
    st.fixed_dictionaries(
        {
            "depth": st.sampled_from([4, 6, 10]),
            "width": st.integers(1, 14),
            "filter_size": st.sampled_from([1, 3, 5, 11]),
            "dense": st.integers(1, 9),
            "activation": st.sampled_from(["maxout", "relu"]),
            "batch_size": st.integers(8, 35),
            "p_s": st.sampled_from([0, 0.5, 1]),
            "p_h": st.sampled_from([0.6, 1]),
        }
    ),
)
def test_gradients_equal_the_plain_modules_for_any_shape(input_shape, shape):
    """All of them as one vector, since in so small a network a single tensor's can be pure rounding."""
    case = Case(input_shape, shape)
    member, engine = Alone(case, 0), make_engine("simd", case, 1, "cpu")
    engine.load(0, member.params, member.start)
    step_together(engine, {0: member}, 1, "cpu", FLOAT32)
    states = engine.state(0), member.module.state_dict()
    moved = [
        torch.cat([(state[name] - member.start[name]).flatten() for name, _ in member.module.named_parameters()])
        for state in states
    ]
    assert distance(*moved) < FLOAT32


def test_result_is_the_same_for_any_number_of_threads():
    case, states, before = Case((3, 8, 8), {"batch_size": 50}), [], torch.get_num_threads()
    for threads in (3, 7, 1):
        torch.set_num_threads(threads)
        member, engine = Alone(case, 0), make_engine("simd", case, 1, "cpu")
        engine.load(0, member.params, member.start)
        assert torch.get_num_threads() == threads
        step_together(engine, {0: member}, 1, "cpu", FLOAT32)
        states.append(engine.state(0))
    torch.set_num_threads(before)
    assert all(torch.equal(state[name], states[0][name]) for state in states for name in state)


def test_it_converges_and_the_plain_module_scores_its_weights_alike():
    member = Member(SResNetParams(depth=8, epochs=8, batch_size=60, schedule="cosine"), 0)
    cohort = Cohort(MODEL, member, digits("cpu"), 1)
    assert cohort.engine.name == "simd"
    slot = cohort.add(member)
    metrics = [cohort.train_epoch()[slot] for _ in range(member.params.epochs)][-1]
    assert metrics["val_error"] < 0.03
    assert plain_loss(cohort, slot) == pytest.approx(metrics["val_loss"], rel=1e-4)


def test_two_close_samples_are_normalised_as_by_the_plain_module():
    case = Case(shape={"batch_size": 2, "p_s": 1, "p_h": 1, "depth": 4})
    member, engine = Alone(case, 0), make_engine("simd", case, 1, "cpu")
    member.start["dense.linear.weight"] *= 30
    member.module.load_state_dict(member.start)
    x, *rest = member.batch()
    member.batch = lambda: (x[:1] + 1e-3 * x, *rest)
    engine.load(0, member.params, member.start)
    step_together(engine, {0: member}, 1, "cpu", 2e-3)


def test_without_numbas_compiler_the_reference_engine_runs_and_says_why(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    selector, member = Selector(MODEL, digits("cpu")), Member(Case().params(0), 0)
    assert selector.cohort(member, 1).engine.name == "reference"
    assert selector.select(member).notes == ("the simd engine is not used: NUMBA_DISABLE_JIT is set",)

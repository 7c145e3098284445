import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.models.params import Params
from paceline.models.training.schedule import learning_rates


def whole_run(params, steps):
    return np.concatenate([learning_rates(params, epoch, steps) for epoch in range(params.epochs)])


def test_the_papers_schedule_holds_then_falls_geometrically_to_its_floor():
    rates = whole_run(Params(schedule="paper", epochs=100, annealed=0.2, eta=0.1), 50)
    assert (rates[:4000] == 0.1).all()
    assert rates[4001:] / rates[4000:-1] == pytest.approx((5e-5 / 0.1) ** (1 / 1000))
    assert rates[-1] == pytest.approx(5e-5, rel=0.01)


def test_cosine_warms_up_then_falls_to_zero():
    rates = whole_run(Params(schedule="cosine", epochs=20, eta=0.2), 50)
    assert rates.argmax() in (49, 50) and rates.max() == pytest.approx(0.2, rel=0.01)
    assert rates[0] < 0.003 and rates[500] == pytest.approx(0.1, rel=0.01) and rates[-1] < 1e-6


@given(st.sampled_from(["cosine", "paper", "constant"]), st.floats(1e-6, 10), st.integers(1, 9), st.integers(1, 9))
def test_rates_stay_within_eta_and_never_rise_past_the_end(schedule, eta, epochs, steps):
    params = Params(schedule=schedule, eta=eta, epochs=epochs)
    rates = whole_run(params, steps)
    assert len(rates) == epochs * steps and (rates > 0).all() and (rates <= eta).all()
    assert (learning_rates(params, 2 * epochs - 1, steps) <= rates[-1]).all()

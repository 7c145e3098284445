import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.models import masks
from paceline.models.custom import dropout
from paceline.models.engines.simd import draws

KEYS = st.integers(-(2**31), 2**31 - 1).map(lambda key: torch.tensor(key, dtype=torch.int32))


def numbers(count):
    return torch.arange(count, dtype=torch.int32)


def assert_uncorrelated(rows):
    """Correlations between rows, as z-scores, must look standard normal."""
    scores = torch.corrcoef(rows) * rows.shape[1] ** 0.5
    scores = scores[tuple(torch.triu_indices(len(rows), len(rows), 1))]
    assert scores.abs().max() < 5.5
    assert scores.std() == pytest.approx(1, abs=0.05) and scores.mean().abs() < 0.08


@given(KEYS, st.floats(0.01, 0.99))
def test_the_share_kept_is_the_keep_probability(key, keep):
    mask = masks.keep_mask(key, (128, 400), torch.tensor(keep))
    assert set(mask.unique().tolist()) == {0, 1}
    assert abs(mask.mean() - keep) < 5 * (keep * (1 - keep) / mask.numel()) ** 0.5


def test_probabilities_0_and_1_hold_even_for_the_extreme_draws():
    extremes = torch.tensor([-(2**31), 2**31 - 1], dtype=torch.int32).float()
    assert (extremes < masks.threshold(torch.tensor(1.0))).all()
    assert not (extremes < masks.threshold(torch.tensor(0.0))).any()


def test_uniform_values_fill_the_unit_interval_evenly():
    values = masks.uniform(masks.derive(numbers(4), 0), (500, 100))
    assert values.min() >= 0 and values.max() < 1
    counts = values.histc(200, 0, 1)
    assert 140 < ((counts - 1000) ** 2 / 1000).sum() < 270  # chi-square with 199 degrees of freedom


@pytest.mark.parametrize("varied", ["seed", "step", "layer"])
def test_masks_are_independent_across(varied):
    at = {name: numbers(80) * (name == varied) for name in ("seed", "step", "layer")}
    keys = masks.derive(masks.derive(at["seed"], at["step"]), at["layer"] + masks.AUGMENTATION)
    assert_uncorrelated(masks.keep_mask(keys, (64, 100), torch.full((80,), 0.7)).flatten(1))


def test_samples_and_elements_of_one_mask_are_independent():
    key, keep = torch.tensor(0, dtype=torch.int32), torch.tensor(0.5)
    assert_uncorrelated(masks.keep_mask(key, (128, 3072), keep))
    mask = masks.keep_mask(key, (3072, 256), keep)
    assert_uncorrelated(mask.T)
    corners = (mask[::2, ::2] + mask[1::2, ::2] + mask[::2, 1::2] + mask[1::2, 1::2]) % 2  # fixed in an additive hash
    assert corners.mean() == pytest.approx(0.5, abs=0.005)


def test_no_two_steps_or_seeds_share_a_key():
    assert len(masks.derive(torch.tensor(3, dtype=torch.int32), numbers(200_000)).unique()) == 200_000
    assert len(masks.derive(numbers(200_000), 3).unique()) == 200_000


@given(st.lists(KEYS, min_size=1, max_size=4), st.lists(st.integers(1, 5), max_size=3).map(tuple))
def test_a_members_mask_ignores_its_neighbours(keys, shape):
    stacked, keep = torch.stack(keys), torch.linspace(0.2, 0.8, len(keys))
    together = masks.keep_mask(stacked, shape, keep)
    assert torch.equal(stacked, torch.stack(keys)) and together.shape == (len(keys), *shape)
    for key, probability, mask in zip(keys, keep, together, strict=True):
        assert torch.equal(masks.keep_mask(key, shape, probability), mask)


@given(st.integers(-(2**31), 2**31 - 1), st.integers(0, 500), st.integers(1, 40), st.integers(1, 70), st.floats(0, 1))
def test_kernel_draws_the_same_masks(key, number, samples, count, rate):
    keys, rates = torch.tensor([key, key // 3], dtype=torch.int32), torch.tensor([rate, 0.3])
    for own in (slice(None), 0):
        arguments = keys[own], number, (samples, count), rates[own]
        assert torch.equal(draws.draw(*arguments), dropout.draw(*arguments))

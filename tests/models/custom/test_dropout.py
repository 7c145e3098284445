import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from paceline.models.custom.dropout import Masked, keyed

KEY = torch.tensor(7, dtype=torch.int32)


def keep_all(number, shape, rate):
    return torch.ones(shape)


@given(st.floats(0, 0.9), st.integers(-(2**31), 2**31 - 1))
def test_dropout_drops_at_its_rate_and_layers_are_independent(rate, key):
    with Masked(keyed(torch.tensor(key, dtype=torch.int32))):
        first, second = (functional.dropout(torch.ones(200, 200), rate) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.015)
    assert first.max() == pytest.approx(1 / (1 - rate), rel=1e-5)
    assert (first * second > 0).float().mean() == pytest.approx((1 - rate) ** 2, abs=0.015)


def test_rate_one_drops_everything():
    with Masked(keyed(KEY)):
        assert functional.dropout(torch.ones(9, 9), 1).count_nonzero() == 0


@pytest.mark.parametrize(("layer", "axes"), [(nn.Dropout1d, 1), (nn.Dropout2d, 2), (nn.Dropout3d, 3)])
def test_channel_dropout_drops_whole_channels(layer, axes):
    with Masked(keyed(KEY)):
        channels = layer(0.5)(torch.ones(20, 20, *[3] * axes)).flatten(2)
    assert (channels == channels[..., :1]).all()
    assert 0 < channels[0].mean() < 2 and 0 < channels[:, 0].mean() < 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(3, 5, dtype=torch.bool).tril(-1)},  # its first query sees nothing
        {"attn_mask": torch.arange(15.0).view(3, 5) / 9},
        {"enable_gqa": True},
    ],
)
def test_attention_that_keeps_everything_equals_torchs(options):
    generator, heads = torch.Generator().manual_seed(0), 2 if "enable_gqa" in options else 4
    shapes = (2, 4, 3, 6), (2, heads, 5, 6), (2, heads, 5, 7)
    inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    with Masked(keep_all):
        ours = functional.scaled_dot_product_attention(*inputs, dropout_p=0.5, **options)
    theirs = functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (ours, theirs)))


@pytest.mark.parametrize("need_weights", [True, False])
def test_multi_head_attention_takes_its_mask_from_the_key(need_weights):
    torch.manual_seed(0)
    layer, x, padding = nn.MultiheadAttention(8, 2, 0.5), torch.randn(5, 3, 8), torch.eye(3, 5, dtype=torch.bool)

    def run(source):
        with Masked(source):
            return layer(x, x, x, padding, need_weights)[0]

    assert torch.equal(run(keyed(KEY)), run(keyed(KEY)))
    assert not torch.allclose(run(keyed(KEY)), run(keyed(KEY + 1)))
    torch.testing.assert_close(run(keep_all), layer.eval()(x, x, x, padding, need_weights)[0])

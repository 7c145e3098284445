import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.sresnet import SResNetModel, SResNetParams
from paceline.models.sresnet.network import SResNet, initial_state
from tests.benchmarks.peers import PeerNet

MODEL, GIB = SResNetModel(), 2**30
USPS = SResNetParams(), Schema((1, 16, 16), tuple(range(10)))
MNIST = SResNetParams(filter_size=5, dense=128), Schema((1, 28, 28), tuple(range(10)))


def count(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize(("params", "schema", "expected"), [(*USPS, 169_394), (*MNIST, 529_874)])
def test_the_papers_networks_have_their_parameter_counts(params, schema, expected):
    peer = PeerNet(schema.input_shape, filter_size=params.filter_size, dense=params.dense)
    assert count(MODEL.build(params, schema)) == MODEL.size(params, schema) == count(peer) == expected


def written_out(net, params, x, key):
    """The paper's equations in stock operators, for autograd to differentiate."""

    def mask(number, shape, keep):
        return masks.keep_mask(masks.derive(key, number), shape, torch.tensor(keep)).double()

    def layer(module, h):
        weight, norm = module.linear.weight, module.norm
        z = functional.conv2d(h, weight, padding="same") if h.dim() == 4 else h @ weight.T
        z = functional.batch_norm(z, None, None, norm.weight, norm.bias, training=True)
        return z.unflatten(1, (2, -1)).max(1).values if params.activation == "maxout" else z.relu()

    h, number = layer(net.layers[0], x), 1
    for group, blocks in enumerate(params.groups):
        if group:
            h, x = functional.max_pool2d(h, 2), functional.max_pool2d(x, 2)
        for _ in range(blocks):
            dropout = mask(number, h.movedim(1, -1).shape, params.p_h).movedim(-1, 1) / params.p_h
            shortcut = mask(number + 1, (len(x), 1, 1, 1), params.p_s) * x.repeat(1, params.width, 1, 1)
            h = layer(net.layers[number + 1], layer(net.layers[number], h) * dropout) + h + shortcut[:, : params.width]
            number += 2
    h = layer(net.dense, h.movedim(1, -1).flatten(1))
    return net.output(h * mask(number, h.shape, params.p_h) / params.p_h)


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, 3), st.integers(4, 9), st.integers(4, 9)),
    st.builds(
        SResNetParams,
        depth=st.sampled_from([4, 8, 10]),
        width=st.sampled_from([1, 5, 12]),
        filter_size=st.sampled_from([1, 3, 5]),
        dense=st.integers(1, 6),
        activation=st.sampled_from(["maxout", "relu"]),
        p_s=st.sampled_from([0, 0.6, 1]),
        p_h=st.sampled_from([0.5, 1]),
    ),
)
def test_outputs_and_gradients_are_those_of_the_papers_equations(input_shape, params):
    torch.manual_seed(0)
    schema, key = Schema(input_shape, (0, 1, 2)), torch.tensor(5, dtype=torch.int32)
    net, x, weights = SResNet(params, schema).double(), torch.randn(8, *input_shape).double(), torch.randn(8, 3)
    results = [
        (outputs, *torch.autograd.grad((outputs * weights).sum(), list(net.parameters())))
        for outputs in (net(x, key), written_out(net, params, x, key))
    ]
    torch.testing.assert_close(*results)
    assert count(net) == MODEL.size(params, schema)


def test_initial_state_is_a_new_modules_and_depends_on_the_seed_alone():
    generator = torch.get_rng_state()
    state, again, other = (initial_state(*USPS, seed) for seed in (1, 1, 2))
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(state, again, rtol=0, atol=0)
    built = SResNet(*USPS).state_dict()
    assert list(built) == list(state)
    for name, tensor in built.items():
        if tensor.dim() > 1:
            assert state[name].std() == pytest.approx(tensor[0].numel() ** -0.5, rel=0.2)
            assert not torch.equal(state[name], other[name])
        else:
            assert torch.equal(state[name], tensor) and state[name].data_ptr() != again[name].data_ptr()


@pytest.mark.parametrize(("params", "schema", "expected"), [(*USPS, 32), (*MNIST, 8)])
def test_an_h100_gets_the_smallest_cohort_that_keeps_it_busy(params, schema, expected):
    assert MODEL.demand(params, schema).slots(132, 78 * GIB) == expected
    assert MODEL.slots(params, schema, torch.device("cpu")) == 1


def test_a_cohort_shrinks_to_fit_free_memory():
    assert 32 * MODEL.demand(*USPS).member_bytes() < 4 * GIB
    assert [MODEL.demand(*USPS).slots(132, free) for free in (0, GIB)] == [1, 6]

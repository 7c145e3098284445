"""A module on the SIMD kernels against the same module in plain PyTorch, in float64."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from paceline.models.custom import dropout
from paceline.models.custom.lanes import InLanes
from paceline.models.engines.simd import convolution
from tests.benchmarks import public_nets

KEY = torch.tensor(5, dtype=torch.int32)


def run(module, x, mode):
    x = x.clone().requires_grad_()
    with mode:
        outputs = module(x).flatten(1)
    outputs.backward(torch.linspace(-1, 2, outputs.numel(), dtype=x.dtype).view_as(outputs).sin())
    gradients = torch.cat([weight.grad.flatten() for weight in module.parameters() if weight.requires_grad])
    return outputs, x.grad, gradients, *module.buffers()


def assert_as_plain(module, shape, tolerance=2e-5):
    """Returns the calls that were left to PyTorch."""
    x, uncovered = torch.randn(shape), set()
    expected = run(copy.deepcopy(module).double(), x.double(), dropout.Masked(dropout.keyed(KEY)))
    for ours, theirs in zip(run(module, x, InLanes(KEY, uncovered)), expected, strict=True):
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm() + 1e-6
    return uncovered


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 35),
    pair(1, 14),
    pair(1, 11),
    pair(1, 5),
    st.integers(1, 3),
    pair(0, 3),
    st.booleans(),
    st.booleans(),
)
def test_convolution_of_any_shape(samples, channels, image, size, stride, padding, bias, depthwise):
    assume(all(side + 2 * pad >= reach for side, pad, reach in zip(image, padding, size, strict=True)))
    torch.manual_seed(0)
    inputs, maps = channels[0], channels[not depthwise]
    layer = nn.Conv2d(inputs, maps, size, stride, padding, groups=inputs if depthwise else 1, bias=bias)
    assert not assert_as_plain(layer, (samples, inputs, *image))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 50), pair(1, 14), pair(3, 21), pair(0, 2))
def test_winograd_convolution_of_any_shape(samples, channels, image, padding):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "TRANSFORM", -1000)
        assert_as_plain(nn.Conv2d(*channels, 3, padding=padding), (samples, channels[0], *image))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(pair(4, 9), pair(1, 4), st.integers(1, 4), pair(0, 2), st.booleans(), st.sampled_from([None, False, True]))
def test_pooling_of_any_shape(image, size, stride, padding, ceil, counts_padding):
    assume(all(2 * pad <= reach for pad, reach in zip(padding, size, strict=True)))
    torch.manual_seed(0)
    window = size, stride, padding
    if counts_padding is None:
        pool = nn.MaxPool2d(*window, ceil_mode=ceil)
    else:
        pool = nn.AvgPool2d(*window, ceil, counts_padding)
    assert not assert_as_plain(nn.Sequential(nn.Conv2d(1, 2, 1), pool), (3, 1, *image))


class After(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.norm, self.last, self.call = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.LazyConv2d(2, 1), call

    def forward(self, x):
        return self.last(self.call(self, self.first(x)))


def aliased(net, h):
    h.view(len(h), -1)[:, :5].mul_(3)
    return h.relu()


def changed_in_place(net, h):
    before, same = h * 2, h
    h += h.tanh().clone()
    F.leaky_relu(h, 0.3, inplace=True)
    return same + before


def peeked(h):
    with torch.no_grad():
        size = h.relu().mean() + h.mean()
    return h.flatten(2).view(h.shape) * size


CALLS = {
    "norm": (lambda net, h: net.norm(h), set()),
    "frozen norm": (lambda net, h: net.norm.eval()(h), set()),
    "norm, relu, pool": (lambda net, h: F.max_pool2d(net.norm(h).relu_(), 2), set()),
    "norm, overlapping pool": (lambda net, h: F.max_pool2d(net.norm(h), 3, 2, 1), set()),
    "norm, sparse pool": (lambda net, h: F.max_pool2d(net.norm.eval()(h).relu(), 1, 3), set()),
    "norm, silu, pool": (lambda net, h: F.max_pool2d(F.silu(net.norm(h), inplace=True), 2), set()),
    "norm, sum, relu": (lambda net, h: F.max_pool2d((h + net.norm(h)).relu(), 2), set()),
    "norm, sum": (lambda net, h: net.norm(h).add_(h) + h, set()),
    "norm, large silu": (lambda net, h: F.silu(net.norm(h) + 60 * h), set()),
    "norm, used twice": (lambda net, h: (z := net.norm(h)).relu() * z + z, set()),
    "norm, first read without gradients": (lambda net, h: peeked(net.norm(h)), set()),
    "relu, pool": (lambda net, h: F.max_pool2d(h.relu(), 2), set()),
    "bare norm": (lambda net, h: F.batch_norm(h, None, None, training=True, eps=0.1), set()),
    "tied maxima": (lambda net, h: F.max_pool2d(h.relu() + 0 * h, 3, 2, 1), set()),
    "average": (lambda net, h: F.adaptive_avg_pool2d(F.avg_pool2d(h, (3, 2), 1, (1, 0)), (3, 2)), set()),
    "dropout": (lambda net, h: F.dropout2d(F.dropout(F.dropout(h, 0), 0.3), 0.4), set()),
    "gated": (lambda net, h: torch.cat([F.gelu(h), h * F.adaptive_avg_pool2d(h, 1).sigmoid()], 1), set()),
    "gated by rows": (lambda net, h: h * h.mean((2, 3))[..., None, None] * torch.ones_like(h[:, :1]), {"__getitem__"}),
    "permuted": (lambda net, h: h.permute(0, 2, 3, 1).softmax(3).permute(0, 3, 1, 2).view(h.shape), {"permute"}),
    "in place": (changed_in_place, set()),
    "aliased": (aliased, set()),
    "other": (lambda net, h: F.max_pool2d(F.group_norm(h, 2), 4, ceil_mode=True) + h.mean(), {"group_norm"}),
}


@pytest.mark.parametrize(("call", "uncovered"), CALLS.values(), ids=CALLS)
def test_calls_between_convolutions(call, uncovered):
    torch.manual_seed(0)
    (module := After(call))(torch.randn(2, 2, 8, 7))
    module.norm.weight.data, module.norm.bias.data = torch.tensor([[1.5, -0.7, 0.2, -2], [0.3, -0.2, 0, 1]])
    module.norm.requires_grad_("norm" in call.__code__.co_names)
    assert assert_as_plain(module, (19, 2, 8, 7)) == uncovered


def test_norm_whose_scale_is_zero_passes_the_first_of_each_window_to_the_pool():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1))
    module[1].weight.data = torch.tensor([0, 1, -1, 0.0])
    assert not assert_as_plain(module, (19, 2, 8, 7))


@pytest.mark.parametrize("name", public_nets.CASES)
def test_published_networks_run_wholly_on_the_kernels(name):
    """Rounding changes a few winners of rectifiers and maxima, and with them whole gradients."""
    torch.manual_seed(0)
    assert not assert_as_plain(getattr(public_nets, name)(10), (9, *public_nets.CASES[name]), 2e-2)

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.models.tape import Tape, one_operator


@one_operator
def doubled(x):
    return torch.from_numpy(x.numpy() * 2)


def gradient(x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(leaf[1:].sin().T.cumsum(0).sum(), leaf)[0]


def total_from_python(x):
    total = torch.tensor(0.0)
    total += x.sum()
    return x + total / 50


def through_a_view(x):
    copy = x.clone()
    copy[1:, ::2].mul_(-0.5).t_()
    return copy


FAITHFUL = [
    lambda x: x.T.flip(0),
    lambda x: x @ x.T / 4,
    lambda x: torch.cat([x[2:], x[:2].exp()]),
    lambda x: x.sort(1).values - x.max(0).indices,
    lambda x: x[x[0].argsort()],
    lambda x: x.clone().t_().unsqueeze_(0)[0],
    lambda x: torch.add(x, 1, out=torch.empty_like(x)),
    lambda x: torch.vmap(lambda row: row * row[0])(x),
    lambda x: x.double().mean(0).expand(4, 4).float(),
    lambda x: doubled(x.T),
    gradient,
    total_from_python,
    through_a_view,
]
KEPT = []
UNFAITHFUL = {
    "a number": lambda x: x * x[0, 0].item(),
    "a branch": lambda x: -x if x[0, 0] > 0 else x + 1,
    "a mask": lambda x: x + x[x > 0].mean(),
    "a count": lambda x: x - len((x > 0.1).nonzero()) / 8,
    "another type": lambda x: x + ((x + 1).view(torch.int32) & 1),
    "sparse": lambda x: x.to_sparse() @ x,
    "a tensor that outlives it": lambda x: (KEPT.append(x + 1), KEPT[-1] * KEPT.pop(0))[1],
}


def outcome(changes, run):
    """The state after six steps, and how many of them ran their Python."""
    state, calls = torch.linspace(-1, 1.3, 16).view(4, 4), []
    KEPT[:] = [torch.ones(4, 4)]

    def step():
        calls.append(x := state)
        for change in changes:
            x = change(x)
        state.copy_(x.sin())

    for _ in range(6):
        run(step)
    return state, len(calls)


@given(st.lists(st.sampled_from(FAITHFUL), min_size=1, max_size=8))
def test_replays_equal_real_steps_to_the_bit(changes):
    state, calls = outcome(changes, Tape().run)
    assert calls == 2 and torch.equal(state, outcome(changes, lambda step: step())[0])


@pytest.mark.parametrize("change", UNFAITHFUL.values(), ids=UNFAITHFUL)
def test_step_that_a_replay_would_get_wrong_is_always_taken_for_real(change):
    state, calls = outcome([change], Tape().run)
    assert calls == 6 and torch.equal(state, outcome([change], lambda step: step())[0])


def test_recording_does_not_import_the_compiler():
    code = """
import sys, torch
from paceline.models.tape import Tape
tape, x = Tape(), torch.zeros(1)
for _ in range(3): tape.run(lambda: x.add_(1))
print(bool(tape.replay), x.item(), "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True 3.0 False\n"

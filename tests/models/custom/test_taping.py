"""Which networks a tape replays, and that it changes no result."""

from pathlib import Path

import pytest
import torch

from paceline.models import registry
from paceline.models.data.dataset import Schema
from paceline.models.training.cohort import Cohort
from tests.benchmarks import public_nets
from tests.models.custom.test_engines import (
    EXAMPLES,
    ORDINARY,
    SMALL,
    assert_as_alone,
    make_data,
    member,
    selected,
    with_forward,
)


def assert_replayed_exactly(model, data, slots, **values):
    """Through a change of members, too."""
    cohorts = [Cohort(model, member(model, 1, **values), data, slots) for _ in range(2)]
    cohorts[1].taped = False
    for cohort in cohorts:
        for seed in range(slots):
            cohort.add(member(model, seed, **values))
        cohort.train_epoch()
        cohort.remove(0)
        cohort.add(member(model, 7, **values))
    assert [cohorts[0].train_epoch() for _ in range(2)] == [cohorts[1].train_epoch() for _ in range(2)]
    assert cohorts[0]._tape.replay and not cohorts[1]._tape.replay
    for slot in range(slots):
        torch.testing.assert_close(*(cohort.engine.state(slot) for cohort in cohorts), atol=0, rtol=0)


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("name", SMALL)
def test_examples(name, slots):
    model = registry.find(f"benchmark_nets.py:{name}", EXAMPLES)
    assert_replayed_exactly(model, make_data(), slots, **SMALL[name], augment=True, optimizer="adamw", eta=0.01)


@pytest.mark.parametrize("name", ["five_by_five", "small_norm", "separable", "Dense"])
def test_published_networks(name):
    model = registry.find(f"public_nets.py:{name}", Path(public_nets.__file__).parent)
    assert_replayed_exactly(model, make_data(Schema(public_nets.CASES[name], (0, 1, 2))), 1)


@pytest.mark.parametrize(("name", "values"), [("sresnet", {"depth": 4}), ("mlp", {"eta_prefix": "layers.0"})])
def test_built_in_models(name, values):
    assert_replayed_exactly(registry.find(name), make_data(Schema((1, 8, 8), (0, 1, 2))), 2, **values)


CONSTRUCTS = ORDINARY | {
    "lstm": ("h = self.a(h.view(-1, 4, 2))[0].flatten(1)", "self.a = nn.LSTM(2, 1, 2, True, True, 0.0, True)"),
    "gru": ("h = self.a(h.view(-1, 4, 2))[0].flatten(1)", "self.a = nn.GRU(2, 2, batch_first=True)"),
    "conv1d": ("h = self.a(h[:, None]).flatten(1)", "self.a = nn.Sequential(nn.Conv1d(1, 2, 1), nn.MaxPool1d(2))"),
    "embedding": ("h = h + self.a(h.argmax(1))", "self.a = nn.Embedding(8, 8)"),
    "counter in a buffer": (
        "self.a.add_(int(self.training)); h = h / self.a.sqrt()",
        "self.register_buffer('a', torch.ones(()))",
    ),
    "spectral norm": ("h = self.a(h)", "self.a = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))"),
}


@pytest.mark.parametrize("case", CONSTRUCTS)
def test_ordinary_constructs(tmp_path, case):
    assert_replayed_exactly(with_forward(tmp_path, *CONSTRUCTS[case]), make_data(), 1)


EFFECTS = {
    "print": ("print(end='')", "pass"),
    "sleep": ("time.sleep(0)", "global time; import time"),
    "sleep by its own name": ("sleep(0)", "global sleep; from time import sleep"),
    "branch not taken": ("len(h) > 100 and os.getpid()", "global os; import os"),
    "file": ("self.a.exists()", "import pathlib; self.a = pathlib.Path()"),
    "global counter": ("global N; N += 1", "global N; N = 0"),
    "global list": ("SEEN.append(len(h))", "global SEEN; SEEN = []"),
    "closure": ("self.a(len(h))", "seen = []; self.a = lambda n: seen.append(n)"),
    "iterator": ("next(self.a)", "import itertools; self.a = itertools.repeat(1)"),
    "gradient read in Python": ("h.requires_grad and h.register_hook(lambda g: g.tolist() and None)", "pass"),
    "hook in the backward pass": ("h.requires_grad and h.register_hook(lambda grad: print(end=''))", "pass"),
}


@pytest.mark.parametrize("case", EFFECTS)
def test_python_with_an_effect_runs_at_every_step_and_is_still_stacked(tmp_path, case):
    model = with_forward(tmp_path, *EFFECTS[case])
    cohort, notes = selected(model, member(model, 1), make_data())
    assert (cohort.engine.name, cohort.taped, notes) == ("stacked", False, "")


def test_helper_object_that_counts_the_steps_is_each_members_own(tmp_path):
    body = "self.a.steps += self.training; h = h * min(1, self.a.steps / 4 + 0.1)"
    model = with_forward(tmp_path, body, "import types; self.a = types.SimpleNamespace(steps=0)")
    cohort, notes = selected(model, member(model, 1), make_data())
    assert "its forward pass changes a" in notes and not cohort.taped
    for seed in (1, 2):
        cohort.add(member(model, seed))
    cohort.train_epoch()
    assert_as_alone(cohort, 1)


def test_check_notices_a_replay_that_misses_work_done_in_numpy(tmp_path):
    body = "h.requires_grad and h.register_hook(lambda grad: torch.from_numpy(numpy.asarray(grad) / 2))"
    model = with_forward(tmp_path, f"h = self.a(h[:, None])[:, 0]; {body}", "self.a = nn.Conv1d(1, 1, 1)")
    cohort, notes = selected(model, member(model, 1), make_data(), 1)
    assert "failed its check" in notes and not cohort.taped

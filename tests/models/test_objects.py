"""Networks that are defined as in a notebook: in cells, whose source is in `linecache` alone."""

import linecache
import pickle
import sys
from types import ModuleType

import pytest
import torch

from paceline.models import registry
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError

TABLE = Schema((4,), ("a", "b", "c"))
FIRST = """
import torch, numpy as np
import torch.nn.functional as F
from torch import nn
x = open(__import__("os").devnull)  # which cannot be pickled, and which only a local name resembles
x.close()
SIZES, OFFSET, SCALE = {"hidden": (5,)}, torch.tensor([1.5, -float("inf"), 0, 2]).exp(), np.arange(3)
act = lambda x: F.gelu(x)
class Block(nn.Linear):
    def forward(self, x):
        return act(super().forward(x))
"""
NET = """
class Net(nn.Module):
    def __init__(self, num_classes, hidden: int = SIZES["hidden"][0]):
        super().__init__()
        self.layers = nn.Sequential(Block(4, hidden), nn.Linear(hidden, num_classes))
    def forward(self, x):
        return self.layers(x + OFFSET) * torch.tensor(SCALE)
"""
CASES = {
    "class": (NET + "model = Net", False),
    "lambda": (NET + "model = lambda num_classes: Net(num_classes, 7)", False),
    "closure": (
        NET + "def make(n):\n    def build(num_classes): return Net(num_classes, n)\n    return build\nmodel = make(2)",
        False,
    ),
    "patched": (NET + "Net.forward = lambda self, x: 2 * self.layers(x)\nmodel = Net", True),
    "partial": (NET + "import functools\nmodel = functools.partial(Net, hidden=2)", True),
}


@pytest.fixture
def cells(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))

    def run(*sources):
        for source in sources:
            name = f"<cell-{len(linecache.cache)}>"
            linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
            exec(compile(source, name, "exec"), vars(main))
        return main

    return run


@pytest.mark.parametrize(("cell", "pickled"), CASES.values(), ids=CASES)
def test_network_from_cells_is_the_same_network_once_they_are_gone(cells, tmp_path, cell, pickled):
    main = cells(FIRST, cell)
    original, x = main.model(num_classes=3), torch.randn(2, 4)
    expected = original(x)
    sent = pickle.dumps(registry.of_object(main.model))
    vars(main).clear()
    name = pickle.loads(sent).export(tmp_path)
    model = registry.find(name, tmp_path)
    module = model.build(model.params(), TABLE)
    module.load_state_dict(original.state_dict())
    assert torch.equal(module(x), expected)
    assert ("cloudpickle" in (tmp_path / name.partition(":")[0]).read_text()) == pickled


def test_running_the_cells_again_keeps_the_fingerprint_and_another_constant_does_not(cells):
    first = registry.of_object(cells(FIRST, NET).Net).fingerprint
    assert registry.of_object(cells(FIRST, "# again\n" + NET).Net).fingerprint == first
    assert registry.of_object(cells("SCALE = np.ones(3)").Net).fingerprint != first


def test_built_network_and_the_name_of_main_are_refused():
    with pytest.raises(InputError, match="a class or a function that builds"):
        registry.of_object(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match="pass the object"):
        registry.find("__main__:Net")

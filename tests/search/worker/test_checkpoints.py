import json

import torch
from safetensors.torch import load, save

from paceline.search.worker.checkpoints import Checkpoint

STATES = [{"w": torch.full([2], fold + 0.5), "optimizer/velocity/w": torch.ones(2)} for fold in range(12)]


def test_every_fold_comes_back_in_order_and_the_first_keeps_the_modules_names():
    content = Checkpoint(STATES, [{"val_loss": 1.5}], {"eta": 0.1}).pack()
    found = Checkpoint.unpack(content)
    torch.testing.assert_close(found.states, STATES)
    assert (found.curve, found.params) == ([{"val_loss": 1.5}], {"eta": 0.1})
    assert load(content)["w"].tolist() == [0.5, 0.5]


def test_any_damaged_byte_is_noticed():
    content = Checkpoint(STATES[:1], [{"val_loss": 1.5}]).pack()
    for at in range(len(content)):
        assert Checkpoint.unpack(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]) is None


def test_trainables_checkpoint_of_format_1_opens():
    about = {"epoch": 3, "params": {"eta": 0.1}, "metrics": {"val_loss": 1.5}}
    found = Checkpoint.unpack(save(STATES[0], {"member": json.dumps(about)}))
    torch.testing.assert_close(found.states, STATES[:1])
    assert (len(found.curve), found.curve[-1], found.params) == (3, about["metrics"], about["params"])

from pathlib import Path

import pytest
import torch

from paceline.models import registry
from paceline.models.engine import OPTIMIZER
from paceline.models.training.cohort import Member
from paceline.models.training.selection import Selector
from paceline.models.training.subsets import DeviceData
from tests.models import trained

NETS = Path(__file__).parents[3] / "examples" / "benchmark_nets.py"
MODELS = {
    "sresnet": {"depth": 4, "width": 4, "dense": 8},
    "dbn": {"hidden1": 16, "hidden2": 16, "pretrain_epochs": 1},
    f"{NETS}:cnn": {"width": 4, "optimizer": "adamw", "eta": 0.01},
    f"{NETS}:mlp": {"hidden": 16},
}


def cohorts(name, device):
    """Two members on each engine that the model has."""
    model = registry.find(name)
    params = model.params(**{"batch_size": 128, "schedule": "constant"} | MODELS[name])
    selector = Selector(model, DeviceData(trained.digits(), model.scaling, torch.device(device)))
    for option in selector.options(Member(params, 0)):
        cohort = selector.cohort(Member(params, 0), 2, option)
        for seed in range(2):
            cohort.add(Member(params, seed))
        yield cohort


@pytest.mark.parametrize("name", MODELS, ids=lambda name: name[-7:])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])])
def test_every_engine_scores_the_same_mean_weights_and_then_trains_on_as_if_it_had_not(name, device):
    scores = []
    for looked, left in zip(cohorts(name, device), cohorts(name, device), strict=True):
        metrics, _ = looked.train_epoch([1]), left.train_epoch()
        assert "averaged/val_loss" not in metrics[0] and metrics[1]["averaged/val_loss"] != metrics[1]["val_loss"]
        scores.append(metrics[1]["averaged/val_loss"])
        if device == "cpu":
            assert looked.train_epoch() == left.train_epoch()
            torch.testing.assert_close(looked.engine.state(0), left.engine.state(0), rtol=0, atol=0)
        else:
            assert looked.train_epoch()[0] == pytest.approx(left.train_epoch()[0], rel=0.05, abs=0.03)
    assert scores == pytest.approx([scores[-1]] * len(scores), rel=0.02)


def test_mean_weights_are_the_mean_over_the_steps_with_statistics_of_their_own():
    stepped, cohort = (next(cohorts(f"{NETS}:cnn", "cpu")) for _ in range(2))
    stepped.plan_epoch()
    states = [stepped.take_step() or stepped.engine.state(0) for _ in range(stepped.steps)]
    cohort.train_epoch([0])
    with cohort.mean_weights():
        state = {name: tensor for name, tensor in cohort.engine.state(0).items() if not name.startswith(OPTIMIZER)}
    torch.testing.assert_close(state["0.weight"], torch.stack([one["0.weight"] for one in states]).mean(0))
    module, subset = cohort.model.build(cohort.members[0].params, cohort.data.schema), cohort.subset(0)
    module.load_state_dict(state)
    maps = module[0](subset.inputs.apply(cohort.data.x[subset.train].float()))
    torch.testing.assert_close(state["1.running_var"], maps.var((0, 2, 3)), rtol=0.05, atol=0)

import pytest
import torch

from paceline.models.engine import Batch
from paceline.models.engines.stack import Stack, _update, _update_kernel, with_prefix
from paceline.models.params import Params

MEMBERS = [
    Params(eta=0.01, momentum=0.9, lambda1=1e-2, lambda2=0.1, eta_prefix="fil", eta_factor=0.1),
    Params(eta=0.003, momentum=0.0, lambda1=0.0, lambda2=0.5, eta_prefix="fil", eta_factor=3),
]


def weights():
    return {"bias": torch.randn(5), "filter": torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)}


def torch_optimizer(name, params, own):
    decay = params.lambda2 if name == "adamw" else 2 * params.lambda2
    groups = [
        {"params": [own["filter"]], "weight_decay": decay, "lr": params.eta * params.eta_factor},
        {"params": [own["bias"]], "weight_decay": 0},
    ]
    if name != "sgd":
        return (torch.optim.AdamW if name == "adamw" else torch.optim.Adam)(
            groups, params.eta, (params.momentum, 0.999)
        )
    return torch.optim.SGD(groups, params.eta, params.momentum)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.triton])])
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_updates_equal_torch_optim_across_a_reload(name, device):
    device = torch.device(device)
    assert _update_kernel(device) is not _update
    torch.manual_seed(0)
    stack, alone = Stack(weights(), name, 2, device), [weights(), weights()]
    optimizers = [torch_optimizer(name, params, own) for params, own in zip(MEMBERS, alone, strict=True)]
    stack.moments["velocity"].fill_(torch.nan)  # what a diverged member leaves
    for slot, params in enumerate(MEMBERS):
        stack.load(slot, params, alone[slot])
    for step in range(8):
        if step == 4:
            states, stack = [stack.state(0), stack.state(1)], Stack(weights(), name, 2, device)
            for slot, params in enumerate(MEMBERS):
                stack.load(slot, params, states[slot])
        for slot, params in enumerate(MEMBERS):
            for key, grad in weights().items():
                stack.views(stack.grads)[key][slot] = grad
                alone[slot][key].grad = grad + (key == "filter") * params.lambda1 * alone[slot][key].sign()
            optimizers[slot].step()
        stack.update(
            Batch(
                None,
                None,
                torch.tensor([p.eta for p in MEMBERS], device=device),
                torch.tensor([step, step], device=device),
                None,
            )
        )
    for slot, own in enumerate(alone):
        torch.testing.assert_close({key: stack.state(slot)[key] for key in own}, own, rtol=0, atol=4e-6)


def test_prefix_that_names_a_submodule_takes_no_other():
    names = ["layer1.weight", "layer10.weight", "head.weight"]
    assert with_prefix(names, "layer1") == with_prefix(names, "layer1.") == names[:1]
    assert with_prefix(names, "layer") == names[:2]

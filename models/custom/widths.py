"""Whether a user's network trains unchanged inside a wider one (see `padding`)."""

import torch
from torch import Tensor, nn

from paceline.models.custom import dropout
from paceline.models.engines.padding import resized, shapes_of
from paceline.models.engines.reference import trainable
from paceline.models.torch_internals import load_state


def fits_inside(narrow: nn.Module, wide: nn.Module, x: Tensor) -> bool:
    """Tries it with random weights: outputs and gradients must be equal, and the padding's 0. Both are spent."""
    generator, key = torch.Generator().manual_seed(0), torch.tensor(1, dtype=torch.int32)
    own, wider = shapes_of(narrow.state_dict()), shapes_of(wide.state_dict())
    if own.keys() != wider.keys() or not all(_within(own[name], wider[name]) for name in own):
        return False
    for weight in trainable(narrow).values():  # one that starts at 0 could hide a difference
        weight.data.normal_(0, weight[0].numel() ** -0.5 if weight.dim() else 1, generator=generator)
    load_state(wide, resized(narrow.state_dict(), wider))
    results = []
    for module in (narrow, wide):
        with torch.enable_grad(), dropout.Masked(dropout.keyed(key)):
            outputs = module.train()(x)
        weights = trainable(module)
        grads = torch.autograd.grad(outputs.sin().sum(), [*weights.values()], materialize_grads=True)
        results.append([outputs, module.eval()(x), *resized(dict(zip(weights, grads, strict=True)), wider).values()])
    tolerance = 1e-4 * max(tensor.abs().max().item() for tensor in results[0])
    return all((one - other).abs().max() <= tolerance for one, other in zip(*results, strict=True))


def _within(shape: torch.Size, other: torch.Size) -> bool:
    return len(shape) == len(other) and all(size <= room for size, room in zip(shape, other, strict=True))

"""`Model.loss` for K members at once, with its gradient, for engines whose backward pass is written out."""

import torch
from torch import Tensor
from torch.nn import functional


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """Unlike torch's own, it never waits for the device."""
    return (labels[..., None] == torch.arange(classes, device=labels.device)).float()


def loss_and_gradient(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's mean loss [K], and its gradient by the outputs [K, rows, outputs]."""
    if y.is_floating_point():
        miss = outputs - y
        return miss.square().mean((1, 2)), miss * (2 / miss[0].numel())
    if y.dim() > 2:
        losses = functional.binary_cross_entropy_with_logits(outputs, y.float(), reduction="none")
        return losses.mean((1, 2)), (outputs.sigmoid() - y) / y[0].numel()
    logs = outputs.log_softmax(2)
    return -logs.gather(2, y[..., None]).mean((1, 2)), (logs.exp() - one_hot(y, logs.shape[2])) / logs.shape[1]

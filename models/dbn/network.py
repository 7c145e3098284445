"""The plain module. It defines the network: the batched engine must agree with it."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.models import masks
from paceline.models.data.dataset import Schema
from paceline.models.dbn import DBNParams

# No-Prop fits one-hot targets by least squares. Times this, its outputs are the logits that Gaussian errors of
# variance 0.1 imply, so that it has a log-loss to set beside the other fine-tunings'.
LMS_PRECISION = 10.0


def output_gain(params: DBNParams, schema: Schema) -> float:
    """A squared error's curvature grows with the last layer's width. This keeps one range of η stable at any width."""
    gain = min(1, 4 / params.hidden2**0.5)
    if schema.regression:
        return gain
    return gain * LMS_PRECISION if params.fine_tuning == "noprop" else 1


def dropout_mask(key: Tensor, layer: int, shape: tuple[int, ...], keep: Tensor) -> Tensor:
    """Equation 8's mask on a layer's inputs, scaled up so that evaluation needs no scaling."""
    return masks.keep_mask(masks.derive(key, layer), shape, keep).div_(keep[..., None, None])


def lms_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Widrow and Hoff's rule, which No-Prop trains by: half the squared distance from the one-hot targets."""
    one_hot = labels[:, None] == torch.arange(outputs.shape[1], device=labels.device)
    return (outputs / LMS_PRECISION - one_hot.float()).square().sum(1).mean() / 2


class DBN(nn.Module):
    def __init__(self, params: DBNParams, schema: Schema) -> None:
        super().__init__()
        self.keep, self.gain = params.keep(schema), output_gain(params, schema)
        self.lms = params.fine_tuning == "noprop" and schema.task == "classification"
        self.layers = nn.ModuleList(nn.Linear(inputs, units) for inputs, units in pairwise(params.sizes(schema)))
        if params.fine_tuning == "noprop":
            self.layers[:-1].requires_grad_(False)

    def forward(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        """In training, `key` fixes the masks; without one they come from torch's generator."""
        h = x.flatten(1)
        for number, layer in enumerate(self.layers):
            h = h.sigmoid() if number else h
            if self.training and self.keep:
                key = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device) if key is None else key
                h = h * dropout_mask(key, number, h.shape, h.new_tensor(self.keep[number]))
            h = layer(h)
        return h * self.gain

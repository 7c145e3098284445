"""How a user's network ends, and whether its loss expects that."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline.models.custom.trace import sample
from paceline.models.data.dataset import Schema
from paceline.models.errors import InputError

# Autograd's nodes that leave values as they are.
UNCHANGING = (
    "View",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Clone",
    "NanToNum",
    "Alias",
    "ToCopy",
    "Select",
    "Slice",
    "Cat",
)
SQUASHING = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}
WANTING_LOGITS = ("LogSoftmaxBackward0", "BinaryCrossEntropyWithLogitsBackward0")
# These take their targets for probabilities or counts, which standardised values are not.
NOT_FOR_VALUES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "kl_div"}
NOT_FOR_VALUES |= {"multilabel_soft_margin_loss", "soft_margin_loss", "poisson_nll_loss"}


@dataclass(frozen=True)
class Ending:
    """Inside paceline, outputs are logits with a column for each class. The user's loss and metrics see their own."""

    one_logit: tuple[int, ...] | None = None  # for two classes, the shape of one row's output: () or (1,)
    sigmoid: bool = False  # that output, or those of a multilabel network, are probabilities

    def to_logits(self, module: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        """A forward hook. The cross-entropy of (0, z) is the binary cross-entropy of z."""
        outputs = outputs.logit(1e-7) if self.sigmoid else outputs
        if self.one_logit is None:
            return outputs
        column = outputs.reshape(-1, 1)
        return torch.cat([torch.zeros_like(column), column], 1)

    def as_written(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Yes-or-no targets become floats of the outputs' shape, as torch's binary losses want them."""
        if self.one_logit is not None:
            logits = logits[:, 1].reshape(-1, *self.one_logit)
            targets = targets.reshape(logits.shape)
        outputs = logits.sigmoid() if self.sigmoid else logits
        return outputs, targets.float() if targets.dim() == outputs.dim() else targets


def may_be_binary(schema: Schema) -> bool:
    return schema.multilabel or len(schema.classes) == 2


def find(module: nn.Module, schema: Schema) -> Ending:
    """`module` is spent afterwards."""
    with torch.enable_grad():
        outputs = module.eval()(x := sample(schema)[0])
    single = not schema.multilabel and outputs.shape in ((len(x),), (len(x), 1))
    sigmoid = (single or schema.multilabel) and "SigmoidBackward0" in _sources(outputs.grad_fn)
    return Ending(tuple(outputs.shape[1:]) if single else None, sigmoid)


def check(name: str, outputs: Tensor, loss: Tensor) -> None:
    """Refuses a loss that would train, but on something other than what the user means."""
    values = outputs.detach()
    handmade = bool((values >= 0).all() and torch.allclose(values.sum(1), torch.ones(len(values)), atol=1e-4))
    logarithms = torch.allclose(values.logsumexp(1), torch.zeros(len(values)), atol=1e-4)
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in nodes:
            continue
        nodes.add(node)
        sources = _sources(node.next_functions[0][0], outputs.grad_fn) if node.next_functions else set()
        squashed = [word for kind, word in SQUASHING.items() if kind in sources] or ["softmax"] * (
            handmade and "outputs" in sources
        )
        if node.name() in WANTING_LOGITS and squashed:
            raise InputError(
                f"model: {name} ends in a {squashed[0]}, and its loss applies another, which would ruin the training. "
                f"Remove that {squashed[0]}, so that the network returns logits"
            )
        if node.name() == "NllLossBackward0" and "outputs" in sources and not logarithms:
            raise InputError(f"model: the loss of {name} takes log-probabilities, so end it in log_softmax")
        if node is not outputs.grad_fn:
            waiting += [earlier for earlier, _ in node.next_functions]


def _sources(node: Any, outputs: Any = None) -> set[str]:
    """The names of the nodes that computed these values, and `outputs` if they are the values of that node."""
    if node is None:
        return set()
    own = {"outputs"} if node is outputs else set()
    if not node.name().removeprefix("Unsafe").startswith(UNCHANGING):
        return own | {node.name()}
    return own.union(*(_sources(earlier, outputs) for earlier, _ in node.next_functions))

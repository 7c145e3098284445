"""The metrics that any model can be judged by, besides its loss and its error. Importing this imports no torch.

Each takes a network's outputs and the targets. With two classes the second is the positive one; with more, or with
several labels a row, a metric is the mean over the classes that occur.
"""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


def _classes(outputs: Tensor, targets: Tensor, both_of_two: bool = False) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each class: the rows' scores, whether each is predicted to be of it, and whether it is."""
    multilabel, count = targets.dim() > 1, outputs.shape[1]
    scores, winners = outputs.double() if multilabel else _log_odds(outputs.double()), outputs.argmax(1)
    for index in [1] if count == 2 and not (multilabel or both_of_two) else range(count):
        truth = targets[:, index].bool() if multilabel else targets == index
        if truth.any():
            yield scores[:, index], scores[:, index] > 0 if multilabel else winners == index, truth


def _log_odds(logits: Tensor) -> Tensor:
    """In the order of the probabilities, but not rounded to a tie where those are nearly 1."""
    best = logits.argmax(1, keepdim=True)
    own = logits.gather(1, best) - logits.scatter(1, best, -float("inf")).logsumexp(1, keepdim=True)
    logs = logits.log_softmax(1)
    return (logs - (-logs.exp()).log1p()).scatter(1, best, own)


def _by_threshold(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The positive and the negative rows at each distinct score, from the highest down."""
    group = (-scores).unique(return_inverse=True)[1]
    return group.bincount(truth.double()), group.bincount((~truth).double())


def _mean(values: Iterable[Tensor]) -> float:
    return fmean([value.item() for value in values] or [float("nan")])


def _auc(outputs: Tensor, targets: Tensor) -> float:
    counts = (_by_threshold(scores, truth) for scores, _, truth in _classes(outputs, targets) if not truth.all())
    return _mean((other * (own.cumsum(0) - own / 2)).sum() / (own.sum() * other.sum()) for own, other in counts)


def _average_precision(outputs: Tensor, targets: Tensor) -> float:
    counts = (_by_threshold(scores, truth) for scores, _, truth in _classes(outputs, targets))
    return _mean((own * own.cumsum(0) / (own + other).cumsum(0)).sum() / own.sum() for own, other in counts)


def _f1(outputs: Tensor, targets: Tensor) -> float:
    classes = _classes(outputs, targets)
    return _mean(2 * (said & truth).sum().double() / (said.sum() + truth.sum()) for _, said, truth in classes)


def _balanced_error(outputs: Tensor, targets: Tensor) -> float:
    if targets.dim() > 1:  # each label is a choice of two classes
        sides = [
            (said, side)
            for _, said, truth in _classes(outputs, targets)
            for said, side in ((said, truth), (~said, ~truth))
        ]
    else:
        sides = [(said, truth) for _, said, truth in _classes(outputs, targets, both_of_two=True)]
    return 1 - _mean(said[truth].double().mean() for said, truth in sides if truth.any())


def _mae(outputs: Tensor, targets: Tensor) -> float:
    return (outputs - targets).double().abs().mean().item()


def _r2(outputs: Tensor, targets: Tensor) -> float:
    shares = (outputs - targets).double().square().mean(0) / targets.double().var(0, correction=0)
    return 1 - _mean(shares[shares.isfinite()])


class Metric(NamedTuple):
    compute: Callable[[Tensor, Tensor], float]
    more_is_better: bool
    regression: bool = False


BUILT_IN = {
    "val_auc": Metric(_auc, True),
    "val_average_precision": Metric(_average_precision, True),
    "val_f1": Metric(_f1, True),
    "val_balanced_error": Metric(_balanced_error, False),
    "val_mae": Metric(_mae, False, regression=True),
    "val_r2": Metric(_r2, True, regression=True),
}

"""Linear SVMs for many members, classes and values of C at once.

Each is the problem that scikit-learn's `LinearSVC` solves: one class against the rest, |w|²/2 + C Σ max(0, 1 - y w·x)²,
with the bias as one more weight. On the rows inside the margin (the active rows) that is ridge regression, so Newton's
method reaches the exact optimum in a few steps, and a step's cost falls with the number of those rows.
It works in float64, because a deep residual network's raw features are too ill-conditioned for less.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# Elements in one working array. A single member or problem that is larger goes alone.
ELEMENTS = {"cpu": 2**21, "cuda": 2**27}
# A CPU has no idle lanes to fill. It takes the values of C in turn, each starting from the solution before it.
COSTS_AT_ONCE = {"cpu": 1, "cuda": 8}
MAX_STEPS, TOLERANCE = 200, 1e-6


def fit(features: Tensor, labels: Tensor, classes: int, costs: Sequence[float], standardise: bool = False) -> Tensor:
    """Weights [M, costs, classes, F + 1] with the bias last, from features [M, N, F] and labels [M, N].

    They apply to the features as given: standardisation (equation 5) is folded in.
    A member whose features are not finite gets NaN weights.
    """
    members, rows, width = features.shape
    device = features.device
    ascending, order = torch.tensor(costs, dtype=torch.float64, device=device).sort()
    stages = order.split(COSTS_AT_ONCE[device.type]), ascending.split(COSTS_AT_ONCE[device.type])
    per_class = rows * len(stages[0][0])
    class_step = max(1, ELEMENTS[device.type] // per_class)
    member_step = max(1, ELEMENTS[device.type] // max(rows * (width + 1), per_class * classes))
    weights = ascending.new_empty(members, len(costs), classes, width + 1)
    for part, y, out in zip(*(whole.split(member_step) for whole in (features, labels, weights)), strict=True):
        finite = part.isfinite().flatten(1).all(1)
        x = ascending.new_zeros(len(part), rows + 1, width + 1)  # the last row stays zero, to pad active sets with
        x[:, :rows, width] = 1
        values = x[:, :rows, :width].copy_(part).masked_fill_(~finite[:, None, None], 0)
        if standardise:
            spread, mean = torch.std_mean(values, 1, correction=0, keepdim=True)
            spread = torch.where(spread > 1e-7 * mean.abs(), spread, 1)  # less than that is float32's rounding
            values.sub_(mean).div_(spread)
        for group in torch.arange(classes, device=device).split(class_step):
            signs = (y[:, None] == group[:, None]).double() * 2 - 1
            start = x.new_zeros(len(x), len(group), width + 1)
            for places, stage in zip(*stages, strict=True):
                solved = _solve(x, signs, stage, start)
                out[:, places[:, None], group], start = solved, solved[:, -1]
        if standardise:
            out[..., :width] /= spread[:, None]
            out[..., width] -= (out[..., :width] * mean[:, None]).sum(-1)
        out.masked_fill_(~finite[:, None, None, None], torch.nan)
    return weights


def decide(features: Tensor, weights: Tensor) -> Tensor:
    """Each class's score [..., N, classes], from features [..., N, F] and weights [..., classes, F + 1]."""
    return features.double() @ weights[..., :-1].mT + weights[..., None, :, -1]


def _solve(x: Tensor, signs: Tensor, costs: Tensor, start: Tensor) -> Tensor:
    """The optimum [M, costs, classes, D] for x [M, N + 1, D] and signs [M, classes, N], from start [M, classes, D]."""
    members, classes, _ = signs.shape
    # From here on a row is one problem, and all but `weights` hold only the problems that are still open.
    weights = start.repeat(1, len(costs), 1).flatten(0, 1)
    y = signs.repeat(1, len(costs), 1).flatten(0, 1)
    ridge = (0.5 / costs).repeat_interleave(classes).repeat(members)
    open_ = torch.arange(len(weights), device=x.device)

    def margins(vectors: Tensor) -> Tensor:
        spread = torch.zeros_like(weights).index_copy_(0, open_, vectors).unflatten(0, (members, -1))
        return (spread @ x[:, :-1].mT).flatten(0, 1)[open_].mul_(y)

    slack = 1 - margins(weights)
    for _ in range(MAX_STEPS):
        active, w = slack > 0, weights[open_]
        direction = _ridge_regressions(x, open_ // (len(costs) * classes), y, active, ridge) - w
        change = margins(direction)
        exact = ((slack > change) == active).all(1)  # the full step keeps the active rows, so it ends at the optimum
        length = _line_search(slack, change, ridge * (w * direction).sum(1), ridge * direction.square().sum(1))
        weights[open_] = w + length * direction
        slack.addcmul_(length, change, value=-1)
        keep = (~exact & (direction.norm(dim=1) > TOLERANCE * w.norm(dim=1))).nonzero()[:, 0]
        if len(keep) == 0:
            break
        if len(keep) < len(open_):
            open_, y, ridge, slack = open_[keep], y[keep], ridge[keep], slack[keep]
    return weights.view(members, len(costs), classes, -1)


def _ridge_regressions(x: Tensor, member: Tensor, y: Tensor, active: Tensor, ridge: Tensor) -> Tensor:
    """For each problem, the w that minimises ridge·|w|² + Σ (y - w·x)² over its active rows."""
    rows, width = y.shape[1], x.shape[2]
    places = active.cumsum(1)
    sizes, order = places[:, -1].clamp_min(1).sort(descending=True)
    places *= active
    numbers = torch.arange(rows, device=x.device)
    solutions, counts, first = x.new_empty(len(y), width), sizes.tolist(), 0
    while first < len(counts):  # problems of like size go together, padded to the largest
        count = counts[first]
        batch = order[first : first + max(1, ELEMENTS[x.device.type] // (count * width))]
        first += len(batch)
        picked = numbers.new_full((len(batch), count + 1), rows)
        picked = picked.scatter_(1, places[batch], numbers.expand(len(batch), -1))[:, 1:]  # inactive rows land at 0
        a = x.flatten(0, 1).index_select(0, (picked + member[batch, None] * (rows + 1)).flatten())
        a, b = a.view(len(batch), count, width), y[batch[:, None], picked.clamp_max(rows - 1)][..., None]
        dual = count < width  # the smaller of two equivalent systems
        gram = a @ a.mT if dual else a.mT @ a
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += torch.maximum(ridge[batch], 1e-14 * diagonal.sum(1))[:, None]  # definite despite rounding
        factor = torch.linalg.cholesky_ex(gram).L
        half = torch.linalg.solve_triangular(factor, b if dual else (b.mT @ a).mT, upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, half, upper=True).mT
        solutions[batch] = (solved @ a if dual else solved)[:, 0]
    return solutions


def _line_search(slack: Tensor, change: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """The t [P, 1] at which slope + t·curvature = Σ change·max(0, slack - t·change): Newton's method in a bracket."""
    t, low, high = torch.ones_like(slope), torch.zeros_like(slope), torch.full_like(slope, torch.inf)
    for _ in range(30):
        left = torch.addcmul(slack, t[:, None], change, value=-1).clamp_min_(0)
        derivative = slope + t * curvature - torch.linalg.vecdot(left, change)
        step = (derivative / (curvature + torch.linalg.vecdot(left.sign_().mul_(change), change))).nan_to_num_()
        low, high = torch.where(derivative < 0, t, low), torch.where(derivative > 0, t, high)
        settled, guess = step.abs() <= 0.01 * t, t - step
        t = torch.where(settled | ((low < guess) & (guess < high)), guess, (low + high) / 2)
        if settled.all():
            break
    return t[:, None]

"""Linear SVMs for many members, classes and values of C at once.

Each is the problem that scikit-learn's `LinearSVC` solves: one class against the rest, |w|²/2 + C Σ max(0, 1 - y w·x)²,
with the bias as one more weight. On the rows inside the margin (the active rows) that is ridge regression, so Newton's
method reaches the exact optimum in a few steps, and a step's cost falls with the number of those rows.
It works in float64, because a deep residual network's raw features are too ill-conditioned for less.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.models.activity import beat

# Elements in one working array. A single member or problem that is larger goes alone.
ELEMENTS = {"cpu": 2**21, "cuda": 2**27}
# A large C takes Newton's method hundreds of steps from zero, and a few from the solution for a tenth of it.
LADDER = tuple(float(f"1e{power}") for power in range(-4, 7))
MAX_STEPS, TOLERANCE = 500, 1e-6  # for each C


def fit(features: Tensor, labels: Tensor, classes: int, costs: Sequence[float], standardise: bool = False) -> Tensor:
    """Weights [M, costs, classes, F + 1] with the bias last, from features [M, N, F] and labels [M, N].

    They apply to the features as given: standardisation (equation 5) is folded in.
    A member whose features are not finite gets NaN weights.
    """
    members, rows, width = features.shape
    device = features.device
    path = sorted({*costs, *(rung for rung in LADDER if rung < max(costs))})
    ridges = 0.5 / torch.tensor(path, dtype=torch.float64, device=device)
    class_step = max(1, ELEMENTS[device.type] // rows)
    member_step = max(1, ELEMENTS[device.type] // (rows * max(width + 1, 4 * classes)))
    weights = ridges.new_empty(members, len(costs), classes, width + 1)
    for part, y, out in zip(*(whole.split(member_step) for whole in (features, labels, weights)), strict=True):
        finite = part.isfinite().flatten(1).all(1)
        x = ridges.new_zeros(len(part), rows + 1, width + 1)  # the last row stays zero, to pad active sets with
        x[:, :rows, width] = 1
        values = x[:, :rows, :width].copy_(part).masked_fill_(~finite[:, None, None], 0)
        if standardise:
            spread, mean = torch.std_mean(values, 1, correction=0, keepdim=True)
            spread = torch.where(spread > 1e-7 * mean.abs(), spread, 1)  # less than that is float32's rounding
            values.sub_(mean).div_(spread)
        for group in torch.arange(classes, device=device).split(class_step):
            signs = (y[:, None] == group[:, None]).double() * 2 - 1
            out[:, :, group] = _solve(x, signs, ridges)[:, [path.index(cost) for cost in costs]]
        if standardise:
            out[..., :width] /= spread[:, None]
            out[..., width] -= (out[..., :width] * mean[:, None]).sum(-1)
        out.masked_fill_(~finite[:, None, None, None], torch.nan)
    return weights


def decide(features: Tensor, weights: Tensor) -> Tensor:
    """Each class's score [..., N, classes], from features [..., N, F] and weights [..., classes, F + 1]."""
    return features.double() @ weights[..., :-1].mT + weights[..., None, :, -1]


def _solve(x: Tensor, signs: Tensor, ridges: Tensor) -> Tensor:
    """The optima [M, ridges, classes, D] for x [M, N + 1, D] and signs [M, classes, N]. A ridge is 1 / 2C.

    A problem that reaches one optimum goes on from there to the next, without waiting for the others.
    """
    members, classes, _ = signs.shape
    optima = x.new_zeros(members * classes, len(ridges), x.shape[2])
    # From here on, a row is one member's problem for one class, and it is dropped after its last optimum.
    problem, y = torch.arange(len(optima), device=x.device), signs.flatten(0, 1)
    stage, steps = torch.zeros_like(problem), torch.zeros_like(problem)
    w, slack = optima[:, 0].clone(), torch.ones_like(y)
    while len(problem):
        beat()
        active, ridge = slack > 0, ridges[stage]
        direction = _ridge_regressions(x, problem // classes, y, active, ridge) - w
        spread = x.new_zeros(len(optima), x.shape[2]).index_copy_(0, problem, direction).view(members, classes, -1)
        change = (spread @ x[:, :-1].mT).flatten(0, 1)[problem].mul_(y)
        exact = ((slack > change) == active).all(1)  # the full step keeps the active rows, so it ends at the optimum
        length = _line_search(slack, change, ridge * (w * direction).sum(1), ridge * direction.square().sum(1))
        optima[problem, stage] = w.addcmul_(length, direction)
        slack.addcmul_(length, change, value=-1)
        going = ~exact & (direction.norm(dim=1) > TOLERANCE * w.norm(dim=1)) & (steps < MAX_STEPS)
        stage, steps = stage + ~going, (steps + 1) * going
        keep = (stage < len(ridges)).nonzero()[:, 0]
        if len(keep) < len(problem):
            problem, y, stage, steps, w, slack = (rows[keep] for rows in (problem, y, stage, steps, w, slack))
    return optima.unflatten(0, (members, classes)).transpose(1, 2)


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

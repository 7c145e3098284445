"""What a learning curve says: which of its epochs is the best, and whether more would be of any use."""

import math
from collections.abc import Mapping, Sequence

from paceline.models.model import AVERAGED
from paceline.search.spec.study_spec import StudySpec

PATIENCE = 5  # epochs since the best one, at the least
WORSE = 0.1  # share by which the validation loss must have risen

Row = Mapping[str, float]


def standing(spec: StudySpec, row: Row) -> tuple[float, ...]:
    """Sorts an epoch's metrics, the best first: by the constraints, the objectives, then the validation loss."""
    scores = [spec.sign(name) * row.get(name, math.nan) for name in (*spec.objective, "val_loss")]
    breaks = any(not limit.excess(row.get(name, math.nan)) <= 0 for name, limit in spec.constraints.items())
    return not math.isfinite(scores[0]), breaks, *(score if math.isfinite(score) else math.inf for score in scores)


def best_epoch(spec: StudySpec, curve: Sequence[Row]) -> int:
    """Counted from 1. Of equals, the latest."""
    return min(range(len(curve), 0, -1), key=lambda epoch: standing(spec, curve[epoch - 1]))


def is_scored(spec: StudySpec, curve: Sequence[Row], epochs: int) -> bool:
    """Whether its latest epoch is, so far, the one that the network is judged by."""
    return len(curve) == (best_epoch(spec, curve) if spec.scored_at == "best" else epochs)


def promise(spec: StudySpec, curve: Sequence[Row]) -> Row:
    """The metrics that say most of how a trial will end: its mean weights', unless an epoch has already done better."""
    now = averaged(curve[-1]) or curve[-1]
    return min([now, *curve], key=lambda row: standing(spec, row)) if spec.scored_at == "best" else now


def averaged(row: Row) -> dict[str, float] | None:
    """The epoch's metrics under its mean weights, if those were scored."""
    mean = {name.removeprefix(AVERAGED): value for name, value in row.items() if name.startswith(AVERAGED)}
    return plain(row) | mean if mean else None


def plain(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if not name.startswith(AVERAGED)}


def needs_check(spec: StudySpec, curve: Sequence[Row], epochs: int) -> bool:
    """Whether the next epoch should score its mean weights, for `overfitted`."""
    return (len(curve) + 1) % max(1, min(epochs // 8, PATIENCE), len(curve) // 16) == 0 and _worsening(spec, curve)


def overfitted(spec: StudySpec, curve: Sequence[Row]) -> bool:
    """A network that only waits for its annealing looks bad too, but its mean weights do not."""
    mean = averaged(curve[-1])
    return mean is not None and mean["val_loss"] > _bar(curve) and _worsening(spec, curve)


def _worsening(spec: StudySpec, curve: Sequence[Row]) -> bool:
    """Its best epoch lies in the first half, and since then it has fitted the training rows at the others' cost."""
    if spec.scored_at != "best" or len(curve) <= PATIENCE or "val_loss" not in curve[-1]:
        return False
    best = best_epoch(spec, curve)
    recent = curve[(best + len(curve)) // 2 :]
    return (
        len(curve) >= best + max(best, PATIENCE)
        and min(row["val_loss"] for row in recent) > _bar(curve)
        and curve[-1]["train_loss"] < curve[best - 1]["train_loss"]
    )


def _bar(curve: Sequence[Row]) -> float:
    lowest = min(row["val_loss"] for row in curve)
    return lowest + WORSE * abs(lowest)

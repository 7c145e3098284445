"""Ranks the leaders by their results under fresh seeds, and says which of them can be told apart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from paceline.models.metrics import BUILT_IN
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import StudySpec
from paceline.search.storage.record import Leader, MemberResult, RunnerUp, Selection, Spread, finite
from paceline.search.storage.trials import Trial
from paceline.search.worker import curves


@dataclass(frozen=True)
class Standing:
    trial: Trial
    members: list[MemberResult]  # that did not diverge
    epoch: int | None  # at which their mean is best, unless the study scores the last
    averaged: bool | None
    spread: Spread
    faults: tuple[float, bool]  # the share of seeds that diverged, and whether the means break a constraint


def rank(spec: StudySpec, leaders: list[tuple[Trial, list[MemberResult]]]) -> list[Standing]:
    """Best first: by their faults, then by their mean score. One with no sound member is left out."""
    found = [standing for trial, members in leaders if (standing := _standing(spec, trial, members))]
    return sorted(found, key=lambda one: (one.faults, spec.sign(spec.objective[0]) * one.spread.mean))


def contenders(table: list[Standing]) -> list[Trial]:
    """The first, and all that may yet turn out better."""
    return [one.trial for one in table if one is table[0] or (one.faults == table[0].faults and _close(table, one))]


def select(space: Space, table: list[Standing]) -> Selection:
    winner, leaders = table[0], [Leader(number=one.trial.number, **dict(one.spread)) for one in table]
    names = space.heads(winner.trial.params)
    if space.spec.objective[0] in BUILT_IN:  # heads are compared by their error, which is not what is asked for
        names = names[:1]
    errors = _means([member.heads for member in winner.members])
    heads = {name: errors.get(name, math.inf) for name in names} if len(names) > 1 else {}
    return Selection(
        confirmed=winner.spread,
        head=min(names, key=lambda name: round(heads.get(name, 0), 9)),
        heads={name: finite(error) for name, error in heads.items()},
        leaders=leaders,
        runner_up=RunnerUp(**dict(leaders[1]), within_noise=_close(table, table[1])) if len(table) > 1 else None,
        epoch=winner.epoch,
        averaged=winner.averaged,
    )


def _standing(spec: StudySpec, trial: Trial, members: list[MemberResult]) -> Standing | None:
    objective = spec.objective[0]
    sound = [m for m in members if not m.diverged and any(r.get(objective) is not None for r in m.curve or [m.metrics])]
    if not sound:
        return None
    # Every seed's metrics, at each point where all of them could have been stopped.
    by_stop: dict[tuple[int | None, bool | None], list] = {}
    for epoch, rows in reversed([*enumerate(zip(*(member.curve for member in sound), strict=False), 1)]):
        by_stop[epoch, False] = [*map(curves.plain, rows)]
        if all(scored := [*map(curves.averaged, rows)]):
            by_stop[epoch, True] = scored
    by_stop = by_stop or {(None, None): [member.metrics for member in sound]}
    stop = min(by_stop, key=lambda stop: curves.standing(spec, _means(by_stop[stop])))
    means, scores = _means(by_stop[stop]), [row.get(objective) for row in by_stop[stop]]
    if None in scores:
        return None
    spread = Spread(mean=fmean(scores), sd=stdev(scores) if len(scores) > 1 else None, seeds=len(scores))
    return Standing(trial, sound, *stop, spread, (1 - len(sound) / len(members), bool(curves.standing(spec, means)[1])))


def _means(rows: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """Of the values that every row has."""
    columns = {name: [row.get(name) for row in rows] for name in rows[0]}
    return {name: fmean(value or 0 for value in values) for name, values in columns.items() if None not in values}


def _close(table: list[Standing], other: Standing) -> bool:
    """Whether a two-sided t-test at the 5% level cannot tell it from the first. The leaders' variances are pooled."""
    first, second = table[0].spread, other.spread
    spreads = [one.spread for one in table]
    if not (freedom := sum(spread.seeds - 1 for spread in spreads)):
        return True
    variance = sum((spread.seeds - 1) * (spread.sd or 0) ** 2 for spread in spreads) / freedom
    error = math.sqrt(variance / first.seeds + variance / second.seeds)
    return bool(abs(first.mean - second.mean) <= stdtrit(freedom, 0.975) * error)

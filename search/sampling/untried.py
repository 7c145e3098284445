"""Keeps any sampler from repeating a trial, and from settings whose network is known not to build."""

import math
import random
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from paceline.models.params import Params
from paceline.search.spec import domains
from paceline.search.spec.space import Space

MAX_LISTED = 1_000_000  # a space with more points is never used up
MUTATIONS = 200  # of a draw that was taken, before any free point will do

Point = Mapping[str, Any]


class Untried:
    """The points of a space that are still worth a trial."""

    def __init__(self, space: Space) -> None:
        self._space = space
        own = [name for name in space.distributions if name not in Params.model_fields]  # only these reach the network
        self._structure = [name for name in own if domains.size(space.distributions[name]) < math.inf]
        # If real numbers reach the network too, one of them may be to blame, so a structure must fail three times.
        self._chances = 1 if own == self._structure else 3 if self._structure else math.inf
        self._taken: set[Hashable] = set()
        self._refusals: Counter[Hashable] = Counter()
        self._built: set[Hashable] = set()
        self._rest = space.points() if space.size <= MAX_LISTED else None
        self._spare = next(self._rest) if self._rest else None

    def take(self, point: Point) -> None:
        self._taken.add(self._key(point))

    def note(self, point: Point, built: bool) -> None:
        if built:
            self._built.add(self._structure_of(point))
        else:
            self._refusals[self._structure_of(point)] += 1

    def ruled_out(self, point: Point) -> bool:
        structure = self._structure_of(point)
        return self._refusals[structure] >= self._chances and structure not in self._built

    def __contains__(self, point: Point) -> bool:
        return self._key(point) not in self._taken and not self.ruled_out(point)

    @property
    def spare(self) -> Point | None:
        """Any free point of a space that is small enough to list."""
        while self._rest and self._spare is not None and self._spare not in self:
            self._spare = next(self._rest, None)
        return self._spare

    @property
    def used_up(self) -> bool:
        return self._rest is not None and self.spare is None

    def _key(self, point: Point) -> Hashable:
        """Samplers round a stepped range's values in different ways."""
        values = ((name, point.get(name)) for name in self._space.distributions)
        return tuple((name, f"{v:.12g}" if isinstance(v, float) else v) for name, v in values if v is not None)

    def _structure_of(self, point: Point) -> Hashable:
        return self._key({name: point.get(name) for name in self._structure})


class Unrepeated(BaseSampler):
    """Takes the other sampler's point if that is untried, and otherwise one that differs from it in few values."""

    def __init__(self, sampler: BaseSampler, space: Space, untried: Untried, seed: int) -> None:
        self._sampler, self._space, self._untried, self._random = sampler, space, untried, random.Random(seed)
        self._point: Point | None = None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        if self._point is None:
            given = {**trial.system_attrs.get("fixed_params", {}), **trial.params}
            self._point = self._nearest_free(self._draw(study, trial, given), given)
        return self._point[param_name]

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._point = None
        self._sampler.before_trial(study, trial)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._sampler.after_trial(study, trial, state, values)

    def _draw(self, study: Study, trial: FrozenTrial, given: Point) -> Point:
        sampler = self._sampler
        joint = sampler.sample_relative(study, trial, sampler.infer_relative_search_space(study, trial)) | dict(given)

        def value_of(name: str) -> Any:
            domain = self._space.distributions[name]
            if name in joint and domains.contains(domain, joint[name]):
                return joint[name]
            return (
                domains.value_at(domain, 0)
                if domain.single()
                else sampler.sample_independent(study, trial, name, domain)
            )

        return self._space.point(value_of)

    def _nearest_free(self, drawn: Point, given: Point) -> Point:
        distributions, point = self._space.distributions, drawn
        free = [name for name in distributions if name not in given]
        for attempt in range(MUTATIONS):
            if point in self._untried:
                return point
            changed = self._random.sample(free, min(1 + attempt // 20, len(free)))
            values = {name: domains.value_at(domain, self._random.random()) for name, domain in distributions.items()}
            point = self._space.point((values | {n: v for n, v in drawn.items() if n not in changed}).__getitem__)
        spare = self._untried.spare
        return spare if spare is not None and given.items() <= spare.items() else drawn

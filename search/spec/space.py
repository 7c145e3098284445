"""A spec's parameters, checked against its model, as Optuna distributions."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, get_args

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, Trial
from pydantic import ValidationError

from paceline.models.errors import InputError, nearest
from paceline.models.metrics import BUILT_IN
from paceline.models.model import Model
from paceline.models.params import Params
from paceline.search.spec import domains
from paceline.search.spec.study_spec import MAX_TRIALS, Choice, Range, SpecError, StudySpec, flat, problems


class Space:
    """Raises `SpecError` for whatever in the spec does not suit the model."""

    open = False  # whether trials name their own parameters as they run

    def __init__(self, spec: StudySpec, model: Model[Any]) -> None:
        self.spec, self.model = spec, model
        fields = model.params.model_fields
        for name in spec.params:
            if name not in fields:
                raise SpecError((f"params.{name}", f"unknown key; {nearest(name, fields)}"))
        self._lay_out({name: flat(field.default) for name, field in fields.items()}, model.params.applies_when)
        self.corners = list(self._find_corners())
        self.epochs = max(params.epochs for params in self.corners)
        self.usual_epochs = (min(params.epochs for params in self.corners) + self.epochs) / 2
        self._check_objectives({*model.metrics, *BUILT_IN})
        if spec.grace and spec.grace >= self.epochs:
            raise SpecError(("grace", f"must be below the {self.epochs} epochs; to prune nothing, use pruner: none"))
        self._measure()

    def _lay_out(self, defaults: dict[str, Any], applies_when: Mapping[str, dict[str, Any]]) -> None:
        spec = self.spec
        self._defaults = defaults | spec.values({})
        searched = {
            name: Choice(choices=domain) if isinstance(domain, list) else domain
            for name, domain in spec.params.items()
            if isinstance(domain, list | Range | Choice)
        }
        self._when = {name: flattened(domain.when or applies_when.get(name, {})) for name, domain in searched.items()}
        try:
            order = [name for name in TopologicalSorter(self._when).static_order() if name in searched]
        except CycleError as error:
            raise SpecError((f"params.{error.args[1][0]}.when", "conditions go round in a circle")) from None
        self.distributions = {name: self._distribution(name, searched[name]) for name in order}
        self._check_conditions()

    def _measure(self) -> None:
        self._check_enqueued()
        self.size = self._count(list(self.distributions), {})  # how many different settings there are
        self.most_trials = int(min(self.spec.budget.trials or MAX_TRIALS, self.size))

    def params(self, searched: Mapping[str, Any]) -> Params:
        try:
            return self.model.params(**self.spec.values(searched))
        except ValidationError as error:
            lists = {item["loc"][0] for item in error.errors() if item["type"] in ("list_type", "tuple_type")}
            found = problems(error, self.model.params, "params")
            advice = {f"params.{name}": ". A list is a choice; write a fixed list as [[64, 32]]" for name in lists}
            raise SpecError(*((field, cause + advice.get(field, "")) for field, cause in found)) from None

    def epochs_of(self, searched: Mapping[str, Any]) -> int:
        return int(searched.get("epochs", self._defaults["epochs"]))

    def heads(self, searched: Mapping[str, Any]) -> tuple[str, ...]:
        return self.model.heads(self.params(searched))

    def learn(self, trial: FrozenTrial) -> None:
        """Is shown each trial. A model's space is known beforehand."""

    def draw(self, trial: Trial) -> dict[str, Any]:
        """Has the trial's sampler suggest a point."""
        return self.point(lambda name: domains.suggest(trial, name, self.distributions[name]))

    def point(self, value_of: Callable[[str], Any]) -> dict[str, Any]:
        """A value for each searched parameter that applies."""
        drawn: dict[str, Any] = {}
        for name in self.distributions:
            if self._applies(name, drawn):
                drawn[name] = value_of(name)
        return drawn

    def points(self, drawn: dict[str, Any] | None = None, start: int = 0) -> Iterator[dict[str, Any]]:
        """Every point of a finite space."""
        drawn = drawn or {}
        for index, name in [*enumerate(self.distributions)][start:]:
            if self._applies(name, drawn):
                for value in domains.values(self.distributions[name]):
                    yield from self.points(drawn | {name: value}, index + 1)
                return
        yield drawn

    def restrict(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """The searched parameters among these values, or None if one of them lies outside its range."""
        searched = {name: flat(value) for name, value in values.items() if name in self.distributions}
        return (
            searched if all(domains.contains(self.distributions[name], searched[name]) for name in searched) else None
        )

    def variations(self, name: str) -> Iterator[list[dict[str, Any]]]:
        """Settings that differ in this parameter alone: with the others at their lower ends, then at their upper."""
        for end in (0, -1):
            others = {other: domains.edges(distribution)[end] for other, distribution in self.distributions.items()}
            yield [
                dict(self.params(others | self._when[name] | {name: value}))
                for value in domains.edges(self.distributions[name])
            ]

    def check_baseline(self) -> None:
        """Of a new study. One that has begun goes on without a baseline that does not fit."""
        for name, value in flattened(self.spec.baseline).items():
            if name in self.distributions and not domains.contains(self.distributions[name], value):
                cause = f"{value!r} lies outside params.{name}; widen that, change the baseline, or set it to {{}}"
                raise SpecError((f"baseline.{name}", cause))
            if name not in self.spec.params and value != self._defaults[name]:
                raise SpecError((f"baseline.{name}", f"would be ignored, since params.{name} is not searched"))

    def _applies(self, name: str, drawn: Mapping[str, Any]) -> bool:
        return all(drawn.get(other, self._defaults[other]) == value for other, value in self._when[name].items())

    def _types(self, name: str) -> set[Any]:
        annotation = self.model.params.model_fields[name].annotation
        return {annotation, *get_args(annotation)}

    def _distribution(self, name: str, domain: Range | Choice) -> BaseDistribution:
        if isinstance(domain, Choice):
            return CategoricalDistribution(list(dict.fromkeys(map(flat, domain.choices))))
        types, whole = self._types(name), domain.has_whole_ends and domain.whole is not False
        if not domain.whole and (float in types or (int not in types and not whole)):
            return FloatDistribution(domain.low, domain.high, log=domain.log, step=domain.step)
        if not whole:
            remedy = "give it a range of those" if domain.has_whole_ends else "low, high and step must be whole"
            raise SpecError((f"params.{name}", f"takes whole numbers, so {remedy}"))
        low, high, step = int(domain.low), int(domain.high), int(domain.step or 1)
        return IntDistribution(low, high - (high - low) % step, log=domain.log, step=step)

    def _check_conditions(self) -> None:
        for name, conditions in self._when.items():
            for other, value in conditions.items():
                if other not in self._defaults:
                    raise SpecError((f"params.{name}.when.{other}", f"unknown key; {nearest(other, self._defaults)}"))
                searched = self.distributions.get(other)
                if not (domains.contains(searched, value) if searched else self._defaults[other] == value):
                    cause = (
                        f"is searched only while {other} is {value}, which it never is; fix {name} or change {other}"
                    )
                    raise SpecError((f"params.{name}", cause))

    def _find_corners(self) -> Iterator[Params]:
        """Every choice, both ends of each range and the step above the lower end, then all upper ends at once."""
        edges = {name: domains.edges(distribution) for name, distribution in self.distributions.items()}
        lowest = {name: values[0] for name, values in edges.items()}
        yield self.params(lowest)
        for name, values in edges.items():
            yield from (self.params(lowest | {name: value}) for value in values[1:])
        try:
            yield self.params({name: values[-1] for name, values in edges.items()})
        except InputError:
            return  # each is valid alone; a trial that meets such a combination fails with the cause

    def _check_objectives(self, metrics: Collection[str]) -> None:
        spec = self.spec
        for field, names, known in (
            ("objective", spec.objective, metrics),
            ("constraints", spec.constraints, metrics),
            ("maximize", spec.maximize, spec.objective),
        ):
            for name in names:
                if name not in known:
                    raise SpecError((field, f"unknown metric {name!r}; {nearest(name, known)}"))
        if len(spec.objective) > 1 and spec.sampler == "cmaes":
            raise SpecError(("sampler", "cmaes takes one objective; use tpe, gp or nsga2"))

    def _check_enqueued(self) -> None:
        for name in self.spec.baseline:
            if name not in self._defaults:
                raise SpecError((f"baseline.{name}", f"unknown key; {nearest(name, self._defaults)}"))
        for index, values in enumerate(self.spec.enqueue):
            for name, value in flattened(values).items():
                if name not in self.distributions:
                    raise SpecError(
                        (f"enqueue.{index}.{name}", f"is not searched; {nearest(name, self.distributions)}")
                    )
                if not domains.contains(self.distributions[name], value):
                    raise SpecError((f"enqueue.{index}.{name}", f"{value!r} lies outside params.{name}"))

    def _count(self, names: list[str], drawn: dict[str, Any]) -> float:
        """The points over these parameters."""
        if not names:
            return 1
        name, rest, distribution = names[0], names[1:], self.distributions[names[0]]
        if not self._applies(name, drawn):
            return self._count(rest, drawn)
        size = domains.size(distribution)
        if size == math.inf and self.spec.sampler == "grid":
            raise SpecError((f"params.{name}", "a grid needs a list, or a range with a step"))
        awaited = {self._when[other][name] for other in rest if name in self._when[other]}
        branches = sum(self._count(rest, drawn | {name: value}) for value in awaited)
        others = size - len(awaited)
        return branches + (others and others * self._count(rest, drawn | {name: math.nan}))


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: flat(value) for name, value in values.items()}

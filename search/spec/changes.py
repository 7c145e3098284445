"""How a stored study's spec may change: it keeps the rules that it began with, and can only be extended."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from paceline.models import metrics
from paceline.models.data.source import Files
from paceline.models.model import Model
from paceline.search.errors import Conflict
from paceline.search.spec.study_spec import AUTO, STORED, Range, StudySpec

_ABSENT = "(not given)"


def from_storage(content: Mapping[str, Any]) -> StudySpec:
    """A rule that a study lacks came after it, and gets the value that changes nothing."""
    confirm = content.get("confirm")
    rules = {"confirm": {"racing": False, "ensemble": False} | confirm} if isinstance(confirm, dict) else {}
    return StudySpec.model_validate({"scored_at": "last", **content, **rules}, context=STORED)


def continued(stored: StudySpec, new: StudySpec) -> StudySpec:
    """`new`, with the stored rules wherever it leaves them to the defaults, which may have changed since."""
    open_fields = ["pruner", "scored_at", "model", "folds", *["objective"] * ("class_weight" in new.params)]
    rules = {name: getattr(stored, name) for name in open_fields if name not in new.model_fields_set}
    if new.train or stored.train:
        rules.pop("model", None)
    elif new.model == AUTO:
        rules["model"] = stored.model
    if stored.confirm and new.confirm:
        kept = {"racing", "ensemble"} - new.confirm.model_fields_set
        rules["confirm"] = new.confirm.model_copy(update=stored.confirm.model_dump(include=kept))
    if isinstance(stored.data, Files) and isinstance(new.data, Files) and "task" not in new.data.model_fields_set:
        rules["data"] = new.data.model_copy(update={"task": stored.data.task})
    if set(stored.maximize) <= set(new.maximize) <= {*stored.maximize, *metrics.BUILT_IN}:
        rules["maximize"] = stored.maximize  # a user's metric may have had the name before a built-in one did
    named = stored.params | new.params  # in the stored order, on which a grid depends
    params = {name: named[name] for name in named if name in new.params or new.takes_ranges(stored.model)}
    return new.model_copy(update=rules | {"params": params})


def extends(stored: StudySpec, new: StudySpec) -> bool:
    """True if `new` only raises the budget or widens ranges, False if it is the same, and otherwise a `Conflict`."""

    def reach(spec: StudySpec, limit: str) -> float:
        value = getattr(spec.budget, limit)
        return math.inf if value is None else value * (-spec.sign(spec.objective[0]) if limit == "target" else 1)

    new = continued(stored, new)
    allowed = {f"budget.{limit}" for limit in type(new.budget).model_fields if reach(new, limit) > reach(stored, limit)}
    for name, domain in new.params.items():
        before = stored.params.get(name)
        if isinstance(domain, Range) and isinstance(before, Range) and domain != before and domain.covers(before):
            allowed |= {f"params.{name}.low", f"params.{name}.high"}
    changes = {
        field: f"  {field}: {old!r} -> {value!r}"
        for field, old, value in _differences(stored.model_dump(mode="json"), new.model_dump(mode="json"))
        if field not in allowed
    }
    if changes and all(field.startswith("budget.") for field in changes):
        advice = "To end it early, stop it. To go on, keep its budget or raise it"
        raise Conflict("\n".join([f"the budget of study {new.name} cannot be lowered. {advice}", *changes.values()]))
    if changes:
        advice = "Only its budget can be raised and its ranges widened; else use a new name"
        raise Conflict("\n".join([f"study {new.name} exists with another spec. {advice}", *changes.values()]))
    if _ends_changed(stored, new):
        from paceline.models import registry

        if stored.model in registry.installed():  # any other is checked where its file is, by the driver
            check_kinds(stored, new, registry.find(stored.model))
    return bool(allowed)


def check_kinds(stored: StudySpec, new: StudySpec, model: Model[Any]) -> None:
    """Optuna cannot hold a parameter that takes whole numbers in some trials and fractions in others."""
    from paceline.search.spec.space import Space

    for name in _ends_changed(stored, new):
        if type(Space(new, model).distributions[name]) is not type(Space(stored, model).distributions[name]):
            raise Conflict(f"params.{name}: these ends would change whether it takes only whole numbers")


def _ends_changed(stored: StudySpec, new: StudySpec) -> list[str]:
    """The ranges whose ends are whole numbers in only one of the two."""
    return [
        name
        for name, domain in new.params.items()
        if isinstance(domain, Range)
        and isinstance(before := stored.params.get(name), Range)
        and domain.has_whole_ends != before.has_whole_ends
    ]


def _differences(old: Any, new: Any, field: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{field}.{key}".lstrip("."))
    elif old != new:
        yield field, old, new

"""From users' labels to class indices, and from their targets to float32."""

import re
from decimal import Decimal

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Label
from paceline.models.data.part import Part, compact, tidy
from paceline.models.errors import InputError

MISSING = {"", "nan", "NaN", "N/A", "#N/A", "<NA>"}
MISSING_NUMBER = {"na", "n/a", "null", "none", "?", "-", "."}  # among words, these may be real classes
NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,30})(\.[0-9]{0,30})?([eE][+-][0-9]{1,2})?")  # 007 and 2E5 are names


def classify(parts: dict[str, Part]) -> tuple[tuple[Label, ...], dict[str, np.ndarray]]:
    """The training split's classes, sorted, and every split's class indices."""
    texts = {split: _texts(part) for split, part in parts.items()}
    train = dict.fromkeys(texts["train"])
    limits.check(
        f"{parts['train'].where} (for a number, set data.task: regression)", len(train), limits.MAX_CLASSES, "classes"
    )
    kinds = {type(_typed(text)) for text in train if text.lower() not in MISSING_NUMBER}
    typed = kinds in ({bool}, {int}, {float}, {int, float})
    missing = MISSING_NUMBER if typed else set()
    classes: list[Label] = []
    indices = {}
    for split in sorted(parts, key=lambda split: split != "train"):
        labels = {text: _typed(text) if typed else text for text in dict.fromkeys(texts[split])}
        for text in labels:
            if text in MISSING or text.lower() in missing:
                raise InputError(f"{parts[split].locate(texts[split].index(text))}: the label is missing")
        classes = classes or sorted(set(labels.values()))
        index = {label: number for number, label in enumerate(classes)}
        for text, label in labels.items():
            if label not in index:
                where = parts[split].locate(texts[split].index(text))
                raise InputError(f"{where}: class {text[:60]!r} of the {split} split has no training rows")
        indices[split] = np.array([index[labels[text]] for text in texts[split]], np.int64)
    if len(classes) < 2:
        raise InputError(f"{parts['train'].where}: every row has class {classes[0]!r}; a model needs two or more")
    return tuple(classes), indices


def targets(part: Part) -> np.ndarray:
    """[rows, targets]"""
    y = part.y.reshape(len(part.y), -1)
    if y.dtype.kind in "OUS":
        numbers = np.empty(y.shape)
        for row, values in enumerate(y):
            try:
                numbers[row] = [float(value) for value in values]
            except ValueError:
                raise InputError(f"{part.locate(row)}: the target {str(values[0])[:60]!r} is not a number") from None
        y = numbers
    return compact(y, part.locate).astype(np.float32)


def _texts(part: Part) -> list[str]:
    """Every format's labels pass through text, so that folder 7, cell 7.0 and the integer 7 are one class."""
    y: np.ndarray = part.y.reshape(len(part.y), -1)
    if y.dtype.kind not in "biufOUS":
        raise InputError(f"{part.locate(0)}: labels must be numbers or text, not {y.dtype}")
    if y.shape[1] > 1:
        one_hot = ((y == 1).sum(1) == 1) & ((y == 0).sum(1) == y.shape[1] - 1)
        if not one_hot.all():
            raise InputError(
                f"{part.locate(int(one_hot.argmin()))}: expected one label or a one-hot row, got {y.shape[1]} values; "
                "to predict them all, set data.task: regression"
            )
        y = y.argmax(1)
    y = y.ravel()
    if y.dtype.kind == "O":
        return [tidy(text) for text in y]
    values, rows = np.unique(y, return_inverse=True)
    names = [tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value)) for value in values]
    return [names[row] for row in rows.tolist()]


def _typed(text: str) -> Label:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not NUMBER.fullmatch(text):
        return text
    if (number := Decimal(text)) == int(number):
        return int(number)
    return float(text) if repr(float(text)) == text else text  # 1.10 is not 1.1

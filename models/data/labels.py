"""From users' labels to class indices, and from their targets to float32."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np

from paceline.models.data import limits
from paceline.models.data.dataset import Label
from paceline.models.data.part import Part, compact, tidy
from paceline.models.data.source import Files
from paceline.models.errors import InputError

MISSING = {"", "nan", "NaN", "N/A", "#N/A", "<NA>"}
MISSING_WORD = {"na", "n/a", "#n/a", "nan", "null", "?"}  # in any case, unless data.classes lists it
ALPHABET = 10  # with this many letters in both cases, the case is what tells the classes apart
MISSING_NUMBER = {"na", "n/a", "null", "none", "?", "-", "."}  # among words, these may be real classes
NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,30})(\.[0-9]{0,30})?([eE][+-][0-9]{1,2})?")  # 007 and 2E5 are names
REGRESSION = (
    "the label holds many different numbers, so this is a regression; for classes, set data.task: classification"
)
MANY = 10  # different numbers, beyond which a label may be a quantity


def with_task(source: Files, y: np.ndarray, splits: int) -> Files:
    """Makes it a regression if the task is open and the training labels are numbers that make no sense as classes."""
    if y.dtype.kind in "OU" and not are_codes(y.ravel()[:1000]):
        with suppress(ValueError):
            y = y.astype(np.float64)
    if source.task_is_open and y.dtype.kind in "iuf" and _is_quantity(y.reshape(len(y), -1), max(4 - splits, 2)):
        return source.model_copy(update={"task": "regression"})
    return source


def are_codes(texts: np.ndarray) -> bool:
    return any(re.match(r"\s*0[0-9]", str(text)) for text in texts)


def _is_quantity(y: np.ndarray, needed: int) -> bool:
    """A class would take `needed` rows."""
    known = y[~np.isnan(y)]
    if y.shape[1] > 1:
        return not np.isin(known, (0, 1)).all()
    values, counts = np.unique(known, return_counts=True)
    if len(values) <= MANY:
        return False
    if (values != values.round()).any():
        return len(values) > 5 * MANY or int(counts.min()) < needed
    numbered = values[0] in (0, 1) and int(values[-1]) - int(values[0]) + 1 == len(values) and np.median(counts) > 1
    return not numbered and int((counts < needed).sum()) > 2


def classify(
    parts: dict[str, Part], exact: Collection[str], legacy: bool
) -> tuple[tuple[Label, ...], dict[str, np.ndarray]]:
    """The training split's classes, sorted, and every split's class indices."""
    texts = {split: _texts(part) for split, part in parts.items()}
    if not legacy:
        texts = _respelled(texts, parts, exact)
    train = dict.fromkeys(texts["train"])
    limits.check(
        f"{parts['train'].where} (for a number, set data.task: regression)", len(train), limits.MAX_CLASSES, "classes"
    )
    kinds = {type(_typed(text)) for text in train if text in exact or text.lower() not in MISSING_NUMBER}
    typed = kinds in ({bool}, {int}, {float}, {int, float})
    missing = MISSING_NUMBER if typed else set()
    classes: list[Label] = []
    indices = {}
    for split in sorted(parts, key=lambda split: split != "train"):
        labels = {text: _typed(text) if typed else text for text in dict.fromkeys(texts[split])}
        for text in labels:
            if (text in MISSING or text.lower() in missing) and text not in exact:
                raise InputError(f"{parts[split].locate(texts[split].index(text))}: the label is missing")
        classes = classes or sorted(set(labels.values()))
        index = {label: number for number, label in enumerate(classes)}
        for text, label in labels.items():
            if label not in index:
                where = parts[split].locate(texts[split].index(text))
                raise InputError(f"{where}: class {text[:60]!r} of the {split} split has no training rows")
        by_text = {text: index[label] for text, label in labels.items()}
        indices[split] = np.fromiter(map(by_text.__getitem__, texts[split]), np.int64)
    if len(classes) < 2:
        raise InputError(f"{parts['train'].where}: every row has class {classes[0]!r}; a model needs two or more")
    return tuple(classes), indices


def _respelled(texts: dict[str, list[str]], parts: dict[str, Part], exact: Collection[str]) -> dict[str, list[str]]:
    """Each word in the case that it most often has in training."""

    def locate(text: str) -> str:
        return next(parts[split].locate(own.index(text)) for split, own in texts.items() if text in own)

    counts, spellings = Counter(texts["train"]), defaultdict(list)
    for text in sorted({text for own in texts.values() for text in own} - {*exact}, key=lambda t: (-counts[t], t)):
        if text.lower() in MISSING_WORD:
            raise InputError(f"{locate(text)}: the label is missing. If {text!r} is a class, list it in data.classes")
        spellings[text.lower()].append(text)
    several = [words for words in spellings.values() if len(words) > 1]
    if sum(len(words[0]) == 1 for words in several) >= ALPHABET:
        return texts
    for first, second, *_ in several:
        if len(first) < 3 and first.lower() not in ("no", "ok"):  # such as the genotypes Aa and aa
            raise InputError(
                f"{locate(second)}: the labels {second!r} and {first!r} differ only in case. "
                "Spell them alike, or if they are two classes, list both in data.classes"
            )
    usual = {word: words[0] for words in several for word in words}
    return {split: [usual.get(text, text) for text in own] for split, own in texts.items()} if usual else texts


def label_sets(parts: dict[str, Part]) -> tuple[tuple[Label, ...], dict[str, np.ndarray]]:
    """The classes, and every split's rows of 0 and 1. A row is given as such, or as one cell like `cat;dog`."""
    train = parts["train"]
    if train.y.ndim > 1 and train.y.shape[1] > 1:
        ys = {split: targets(part) for split, part in parts.items()}
        for split, y in ys.items():
            if (odd := ((y != 0) & (y != 1)).any(1)).any():
                raise InputError(f"{parts[split].locate(int(odd.argmax()))}: with task: multilabel, labels are 0 or 1")
        return train.labels or tuple(range(train.y.shape[1])), {split: y.astype(np.int64) for split, y in ys.items()}
    # Each listed label becomes a row of its own, to be read as any other label is.
    owners, singles = {}, {}
    for split, part in parts.items():
        found = [
            (row, word) for row, text in enumerate(_texts(part)) for word in re.split("[,;|]", text) if word.strip()
        ]
        owners[split] = rows = [row for row, _ in found]
        words = np.array([word for _, word in found] or [""], object)
        singles[split] = replace(part, y=words, locate=partial(_locate_owner, part, rows or [0]))
    classes, indices = classify(singles, (), legacy=False)
    limits.check_size(train.where, len(train.y), len(classes))
    ys = {split: np.zeros((len(part.y), len(classes)), np.int64) for split, part in parts.items()}
    for split, y in ys.items():
        y[owners[split], indices[split]] = 1
    return classes, ys


def _locate_owner(part: Part, rows: list[int], index: int) -> str:
    return part.locate(rows[index])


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
                f"to predict them all, set data.task: {'multilabel' if np.isin(y, (0, 1)).all() else 'regression'}"
            )
        y = y.argmax(1)
    y = y.ravel()
    if y.dtype.kind == "O":
        tidied = {text: tidy(text) for text in set(y.tolist())}
        return [*map(tidied.__getitem__, y.tolist())]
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

"""From the parts that a reader gives to a data set and its test split."""

from dataclasses import replace

import numpy as np

from paceline.models.data import encoding, labels, units
from paceline.models.data.columns import row_counters
from paceline.models.data.dataset import Dataset, Reading, Schema, Split
from paceline.models.data.part import COUNTER, Part, by_index, compact, layout, reshape
from paceline.models.data.source import Files
from paceline.models.data.splits import content_keys, content_order, hold_out, latest, strata, together
from paceline.models.errors import InputError, nearest

CONSTANT = "it never varies in training"


def assemble(parts: dict[str, Part], source: Files, legacy: bool) -> tuple[Dataset, Split]:
    left_out = dict(parts["train"].left_out)
    if not legacy:
        parts, counters = _without_counters(parts, source)
        left_out |= dict.fromkeys(counters, COUNTER)
    train = parts["train"]
    schema, ys = _labelled(parts, _shaped(train, source), source, legacy)
    _check_sizes(train, ys["train"], schema, needed=4 - len(parts))

    xs = {split: reshape(part.x, schema, part.where) for split, part in parts.items()}
    keys = {split: content_keys(x) for split, x in xs.items()}
    rows = {split: content_order(keys[split], ys[split]) for split in parts}
    if len({x.dtype for x in xs.values()}) > 1:
        keys = {split: content_keys(x.astype(np.float32)) for split, x in xs.items()}
    named = {split: part.groups for split, part in parts.items() if part.groups is not None}
    times = {split: part.times for split, part in parts.items() if part.times is not None}
    share = source.validation
    for split in ("test", "validation"):
        if split not in parts:
            pool, wanted = rows["train"], source.test if split == "test" else share
            if times:
                held = latest(times["train"][pool], wanted)
            else:
                groups = None if legacy else together(keys["train"][pool], named["train"][pool] if named else None)
                held = hold_out(strata(ys["train"][pool]), wanted, 3 - len(rows), groups)
            if not held.any():
                cause = "its groups are too few, or too large," if named else "too few of its rows differ"
                raise InputError(
                    f"{train.where}: {cause}{' in time' * bool(times)} to split them; bring splits of your own"
                )
            rows["train"], rows[split] = pool[~held], pool[held]
            for by_split in filter(None, (xs, ys, keys, named, times)):
                by_split[split] = by_split["train"]
            share /= 1 - source.test  # both are shares of the whole file

    size = len(rows["train"])
    x = np.empty((size + len(rows["validation"]), *schema.input_shape), np.result_type(xs["train"], xs["validation"]))
    for split, out in ("train", x[:size]), ("validation", x[size:]):
        # Any mode but the default writes straight into `out`.
        np.take(xs[split].astype(x.dtype, copy=False), rows[split], axis=0, out=out, mode="clip")
    test_x = xs["test"][rows["test"]].astype(np.result_type(x, xs["test"]), copy=False)

    ys, keys, named, times = ({split: own[split][rows[split]] for split in own} for own in (ys, keys, named, times))
    groups = None if legacy or times else together(_trained_on(keys), _trained_on(named) if named else None)
    if schema.columns:
        constant = (x[:size].min(0) == x[:size].max(0)) | np.isnan(x[:size]).all(0)
        left_out |= {name: CONSTANT for name, same in zip(schema.columns, constant.ravel(), strict=False) if same}
    used = tuple(name for name in schema.columns if name not in left_out)
    sizes = {split: len(rows[split]) for split in ("train", "validation", "test")}
    if read_as := schema.encoding:
        columns = encoding.fit(read_as, x[:size])
        x, test_x = (encoding.encode(own, read_as, columns, train.where) for own in (x, test_x))
        schema = replace(schema, encoding=columns, input_shape=x.shape[1:])
    schema, notes = units.described(schema, x, source)
    notes += tuple(note for part in parts.values() for note in part.notes)
    notes += _in_time(times, ys, schema, train.where) if times else _overlaps(keys, "are also trained on")
    notes += _overlaps(named, "are of groups that are trained on")
    reading = Reading(train.labels, used, left_out, sizes, notes, "validation" in parts)
    dataset = Dataset(schema, x, _trained_on(ys), size, groups, reading, _trained_on(times) if times else None)
    return dataset, Split(test_x, ys["test"], together(keys["test"], named["test"]) if named else None)


def _without_counters(parts: dict[str, Part], source: Files) -> tuple[dict[str, Part], list[str]]:
    """Also returns the counters' names."""
    train = parts["train"]
    if train.x.ndim != 2 or source.shape:
        return parts, []
    gone = train.schema.skipped  # of a table without a header
    places = [place for place in range(train.x.shape[1] + len(gone)) if place not in gone]
    names = train.schema.columns or tuple(f"column {place + 1}" for place in places)
    for name in source.keep:
        if name not in names:
            raise InputError(f"data.keep: {train.where} has no feature {name!r}; {nearest(name, names[:100])}")
    kinds = train.schema.encoding
    counters = (column for column in row_counters(train.x) if not kinds or kinds[column].kind == "number")
    skipped = [column for column in counters if names[column] not in source.keep]
    if not 0 < len(skipped) < len(names) or any(part.x.shape[1:] != train.x.shape[1:] for part in parts.values()):
        return parts, []
    columns = tuple(name for column, name in enumerate(train.schema.columns) if column not in skipped)
    kinds = tuple(kind for column, kind in enumerate(kinds) if column not in skipped)
    gone = tuple(sorted([*gone, *(places[column] for column in skipped)]))
    schema = replace(train.schema, columns=columns, skipped=gone, encoding=kinds)
    xs = {split: np.delete(part.x, skipped, 1) for split, part in parts.items()}
    return {
        split: replace(part, x=xs[split] if kinds else compact(xs[split], by_index(part.where)), schema=schema)
        for split, part in parts.items()
    }, [names[column] for column in skipped]


def _labelled(
    parts: dict[str, Part], schema: Schema, source: Files, legacy: bool
) -> tuple[Schema, dict[str, np.ndarray]]:
    if source.task == "classification":
        classes, ys = labels.classify(parts, source.classes, legacy)
        return replace(schema, classes=classes), ys
    if source.task == "multilabel":
        classes, ys = labels.label_sets(parts)
        schema = replace(schema, classes=classes, multilabel=True)
    else:
        ys = {split: labels.targets(part) for split, part in parts.items()}
        schema = replace(schema, targets=ys["train"].shape[1])
    for split, y in ys.items():
        if y.shape[1] != schema.outputs:
            raise InputError(f"{parts[split].locate(0)}: {y.shape[1]} targets, but training has {schema.outputs}")
    return schema, ys


def _trained_on(by_split: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([by_split["train"], by_split["validation"]])


def _overlaps(keys: dict[str, np.ndarray], fault: str) -> tuple[str, ...]:
    seen = {"validation": keys["train"], "test": _trained_on(keys)} if keys else {}
    counts = {split: _count_among(keys[split], others) for split, others in seen.items()}
    return tuple(
        f"{count:,} of the {len(keys[split]):,} {split} rows {fault}, so the {split} figures are too good"
        for split, count in counts.items()
        if count
    )


def _count_among(keys: np.ndarray, others: np.ndarray) -> int:
    if keys.dtype.hasobject:
        return sum(map(set(others.tolist()).__contains__, keys.tolist()))
    others = np.sort(others)
    return int((others.take(others.searchsorted(keys), mode="clip") == keys).sum())


def _in_time(times: dict[str, np.ndarray], ys: dict[str, np.ndarray], schema: Schema, where: str) -> tuple[str, ...]:
    """Notes on splits by time. Unlike others, they may lack a class."""
    notes = []
    for split, earlier in ("validation", times["train"]), ("test", _trained_on(times)):
        if count := (times[split] < earlier.max()).sum():
            notes.append(f"{count:,} {split} rows are older than rows that are trained on, so the figures are too good")
    for split, y in ys.items() if schema.task == "classification" else ():
        absent = [repr(schema.classes[index])[:60] for index in np.setdiff1d(np.arange(schema.outputs), y)]
        if split == "train" and len(absent) == schema.outputs - 1:
            raise InputError(f"data.time: the earlier rows of {where}, which are to be trained on, all have one class")
        if absent:
            notes.append(f"by data.time, the {split} split has no rows of class {', '.join(absent[:5])}")
    return tuple(notes)


def _shaped(train: Part, source: Files) -> Schema:
    if train.schema.input_shape:
        return train.schema
    shape, channels_last = layout(train.x.shape[1:], source.shape, train.where)
    return replace(train.schema, input_shape=shape, channels_last=channels_last)


def _check_sizes(train: Part, y: np.ndarray, schema: Schema, needed: int) -> None:
    """Each split that is cut from the training rows takes one row of every class."""
    if y.ndim > 1:
        if len(y) < needed:
            raise InputError(f"{train.where}: {len(y)} rows are too few to split; it takes at least {needed}")
        return
    sizes = np.bincount(y)
    if (small := np.flatnonzero(sizes < needed)).size:
        first = small[0]
        others = f" ({len(small) - 1:,} more classes are too small)" if len(small) > 1 else ""
        numeric = len(small) > 2 and any(char.isdigit() for char in str(schema.classes[first]))
        raise InputError(
            f"{train.locate(int((y == first).argmax()))}: class {repr(schema.classes[first])[:60]} has {sizes[first]} "
            f"of the {needed} rows that it takes to split it{others}; add rows or remove the class"
            + (", or to predict a number set data.task: regression" if numeric else "")
        )

"""From the parts that a reader gives to a data set and its test split."""

from dataclasses import replace

import numpy as np

from paceline.models.data import labels
from paceline.models.data.dataset import Dataset, Schema, Split
from paceline.models.data.part import Part, layout, reshape
from paceline.models.data.source import Files
from paceline.models.data.splits import content_order, hold_out, strata
from paceline.models.errors import InputError


def assemble(parts: dict[str, Part], source: Files) -> tuple[Dataset, Split]:
    train = parts["train"]
    schema = _shaped(train, source)
    if source.task == "regression":
        ys = {split: labels.targets(part) for split, part in parts.items()}
        schema = replace(schema, targets=ys["train"].shape[1])
        for split, y in ys.items():
            if y.shape[1] != schema.targets:
                raise InputError(f"{parts[split].locate(0)}: {y.shape[1]} targets, but training has {schema.targets}")
    else:
        classes, ys = labels.classify(parts)
        schema = replace(schema, classes=classes)
    _check_sizes(train, ys["train"], schema, needed=4 - len(parts))

    xs = {split: reshape(part.x, schema, part.where) for split, part in parts.items()}
    rows = {split: content_order(xs[split], ys[split]) for split in parts}
    share = source.validation
    for split in ("test", "validation"):
        if split not in parts:
            pool, testing = rows["train"], split == "test"
            held = hold_out(strata(ys["train"][pool]), source.test if testing else share, leave=3 - len(rows))
            rows["train"], rows[split] = pool[~held], pool[held]
            xs[split], ys[split] = xs["train"], ys["train"]
            share /= 1 - source.test  # both are shares of the whole file

    size = len(rows["train"])
    x = np.empty((size + len(rows["validation"]), *schema.input_shape), np.result_type(xs["train"], xs["validation"]))
    for split, out in ("train", x[:size]), ("validation", x[size:]):
        # Any mode but the default writes straight into `out`.
        np.take(xs[split].astype(x.dtype, copy=False), rows[split], axis=0, out=out, mode="clip")
    y = np.concatenate([ys[split][rows[split]] for split in ("train", "validation")])
    test_x = xs["test"][rows["test"]].astype(np.result_type(x, xs["test"]), copy=False)
    return Dataset(schema, x, y, size), Split(test_x, ys["test"][rows["test"]])


def _shaped(train: Part, source: Files) -> Schema:
    if train.schema.input_shape:
        if source.shape and layout((), source.shape, train.where)[0] != train.schema.input_shape:
            raise InputError(
                f"{train.where}: the images have shape {list(train.schema.input_shape)}; remove data.shape"
            )
        return train.schema
    shape, channels_last = layout(train.x.shape[1:], source.shape, train.where)
    return replace(train.schema, input_shape=shape, channels_last=channels_last)


def _check_sizes(train: Part, y: np.ndarray, schema: Schema, needed: int) -> None:
    """Each split that is cut from the training rows takes one row of every class."""
    if schema.regression:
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

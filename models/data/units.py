"""The units in which inputs reach a network, where those are not fitted to the training rows."""

from dataclasses import replace

import numpy as np

from paceline.models.data.columns import EXACT
from paceline.models.data.dataset import AS_IS, Schema
from paceline.models.data.source import Files
from paceline.models.errors import InputError

SHARES = "data.normalise is taken to be for pixels from 0 to 1, so they are first divided by 255"


def described(schema: Schema, x: np.ndarray, source: Files) -> tuple[Schema, tuple[str, ...]]:
    """The schema with its `highest` and `normalise`, and any notes on them."""
    if x.ndim == 2 and not schema.encoding and _could_index(x[:100]) and _could_index(x):
        schema = replace(schema, highest=tuple(x.max(0).astype(int).tolist()))
    if source.normalise is None or source.normalise == "none":
        return replace(schema, normalise=AS_IS if source.normalise else None), ()
    mean, sd = np.atleast_1d(source.normalise.mean), np.atleast_1d(source.normalise.sd)
    if wrong := {len(mean), len(sd)} - {1, x.shape[1]}:
        each = f"{x.shape[1]:,} {'inputs' if x.ndim == 2 else 'channels'}"
        raise InputError(f"data.normalise: {wrong.pop()} values do not fit {each}; give one, or one for each")
    # Pretrained networks state theirs either way: as 0.485 and 0.229, or as 123.7 and 58.4.
    shares = x.ndim == 4 and x.dtype == np.uint8 and mean.max() <= 1 and sd.max() <= 1 < x.max()
    shift, scale = (tuple((own * (255.0 if shares else 1.0)).tolist()) for own in (mean, sd))
    return replace(schema, normalise=(shift, scale)), (SHARES,) * bool(shares)


def _could_index(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 or bool(x.min() >= 0 and x.max() <= EXACT and (x == x.round()).all())

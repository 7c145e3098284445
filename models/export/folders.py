"""Opens a model's folder, or a zip of it."""

import os
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.models.errors import InputError

if TYPE_CHECKING:
    from paceline.models.predictor import Predictor

DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


def load_model(path: str | os.PathLike[str]) -> Predictor:
    """The model that `paceline export` wrote, or that the service's page gave as a zip. It needs no study.

    A model of your own network holds that network's code, which loading runs.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return _load(path, path)
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="paceline-") as folder:
            archive.extractall(folder)
            return _load(Path(folder), path)
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such folder or file") from None
    except zipfile.BadZipFile as error:
        raise InputError(f"{path}: expected a model's folder, or a zip of it ({error})") from None


def _load(root: Path, shown: Path) -> Predictor:
    """Zipping or unzipping often puts the folder inside another."""
    found = [*root.glob(DESCRIPTION)] or [*root.glob(f"*/{DESCRIPTION}")]
    if len(found) != 1:
        raise InputError(f"{shown} holds {len(found) or 'no'} models; one is a folder with a {DESCRIPTION}")
    from paceline.models.predictor import Predictor

    try:
        return Predictor.load(found[0].parent)
    except InputError as error:
        raise InputError(str(error).replace(str(root), str(shown))) from error

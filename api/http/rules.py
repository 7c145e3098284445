"""What a study may ask of the service: installed models only, and data that was uploaded or lies in the data folder."""

from pathlib import Path

from paceline.api.http.uploads import is_uploaded
from paceline.models import registry
from paceline.models.data.builtin import DIGITS
from paceline.models.data.dataset import Schema
from paceline.models.errors import nearest
from paceline.models.home import data_dir
from paceline.search.checks import preflight
from paceline.search.checks.problem import UPLOAD
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import SpecError, StudySpec
from paceline.search.storage.file_store import Store

# Known without reading the data, so that a network that does not fit it is refused at once.
SCHEMAS = {name: Schema((1, side, side), DIGITS) for name, side in (("digits", 8), ("usps", 16), ("mnist", 28))}


def permit(spec: StudySpec, store: Store, *, sees_data_folder: bool) -> None:
    """Refuses a spec that could run code or read a file of its choosing. Runs nothing that the spec names."""
    if spec.train:
        raise SpecError(("train", "the service runs no training function"))
    if spec.model not in (installed := registry.installed()):
        cause = f"the service runs only installed models, not {spec.model!r:.80}; {nearest(spec.model, installed)}"
        raise SpecError(("model", cause))
    if spec.data is None or isinstance(spec.data, str):
        return
    path = spec.data.path
    if path.startswith(UPLOAD):
        if not is_uploaded(store, path.removeprefix(UPLOAD)):
            raise SpecError(("data.path", f"nothing was uploaded as {path!r:.80}; POST the file to /datasets"))
        return
    try:
        folder = data_dir().resolve()
        target = (folder / path).resolve()
        if path.startswith("~") or ".." in Path(path).parts or not target.is_relative_to(folder):
            raise SpecError(("data.path", "must be an upload, or lie in the data folder (PACELINE_DATA_DIR)"))
        if sees_data_folder and not target.exists():
            raise SpecError(("data.path", f"the data folder holds no {path!r:.80}"))
    except SpecError:
        raise
    except OSError, ValueError, RuntimeError:
        raise SpecError(("data.path", "is not a valid path")) from None


def check(spec: StudySpec, store: Store, *, sees_data_folder: bool) -> None:
    """`permit`, then whatever else can be found wrong without reading the data."""
    permit(spec, store, sees_data_folder=sees_data_folder)
    space = Space(spec, registry.find(spec.model))
    if isinstance(spec.data, str):
        preflight.check(space, SCHEMAS[spec.data], legacy=True)  # the job tells a new study from one that has begun

"""What a study may ask of the service: installed code only, and data that was uploaded or lies in the data folder."""

from pathlib import Path

from paceline.api.http.uploads import upload_name
from paceline.models import registry
from paceline.models.data.builtin import DIGITS
from paceline.models.data.dataset import Schema
from paceline.models.data.source import Files
from paceline.models.errors import nearest
from paceline.models.home import data_dir
from paceline.search.checks import preflight
from paceline.search.checks.reading import UPLOAD
from paceline.search.spec import own_space
from paceline.search.spec.space import Space
from paceline.search.spec.study_spec import AUTO, SpecError, StudySpec
from paceline.search.storage.file_store import Store

# Known without reading the data, so that a network that does not fit it is refused at once.
SCHEMAS = {name: Schema((1, side, side), DIGITS) for name, side in (("digits", 8), ("usps", 16), ("mnist", 28))}


def permit_code(spec: StudySpec) -> None:
    if spec.train:
        if spec.train not in (functions := own_space.installed()):
            advice = nearest(spec.train, functions) if functions else "use `ray job submit` for a script"
            raise SpecError(("train", f"the service runs only installed functions, not {spec.train!r:.80}; {advice}"))
    elif spec.model not in (installed := registry.installed()) and spec.model != AUTO:
        cause = f"the service runs only installed models, not {spec.model!r:.80}; {nearest(spec.model, installed)}"
        raise SpecError(("model", cause))


def permit(spec: StudySpec, store: Store, *, sees_data_folder: bool) -> None:
    """Refuses a spec that could run code or read a file of its choosing. Runs nothing that the spec names."""
    permit_code(spec)
    if isinstance(spec.data, Files):
        permit_path(spec.data.path, store, sees_data_folder=sees_data_folder)


def permit_path(path: str, store: Store, *, sees_data_folder: bool) -> None:
    if path.startswith(UPLOAD):
        if not upload_name(store, path):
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


def check_space(spec: StudySpec) -> None:
    """Of a permitted spec: whatever can be found wrong without reading the data."""
    if spec.train:
        own_space.own_space(spec)
        return
    space = Space(spec, registry.find(spec.model))
    if isinstance(spec.data, str):
        preflight.check(space, SCHEMAS[spec.data], legacy=True)  # the job tells a new study from one that has begun

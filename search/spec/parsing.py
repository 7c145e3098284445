"""Reads a spec from text, a file or a preset."""

import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import yaml

from paceline.models.errors import InputError, nearest
from paceline.search.spec.study_spec import AUTO, SpecError, StudySpec, parse_spec

MAX_BYTES, MAX_DEPTH, MAX_ALIASES = 256 * 1024, 16, 24
FILE_BUDGET = {"trials": 64, "time": "10m"}
SPEC_SUFFIXES = (".yaml", ".yml", ".json")
PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _refuse_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)

    def whole_number(self, node: Any) -> int | str:
        """YAML 1.1 takes 010 for 8, and 1:30 for 90."""
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


# YAML 1.1 takes 1e-5 for a string, and 2024-01-01 for a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.whole_number)


def _refuse_decimal_commas(collection: list[yaml.Event]) -> None:
    """Of one list or mapping in brackets, with its plain values: [0,001, 0,01] would be read as [0, 1, 0, 1]."""
    start, *values = cast(list[Any], collection)
    pairs = list(pairwise(values))
    joined = [
        (first, second)
        for first, second in pairs
        if first.end_mark.index + 1 == second.start_mark.index
        and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", f"{first.value},{second.value}")
    ]
    for first, second in joined:
        # In [16,32,64] every comma is without a space, and so none of them stands out.
        apart = any(one.end_mark.index + 1 < other.start_mark.index for one, other in pairs)
        if apart or re.match(r"0\d", second.value) or isinstance(start, yaml.MappingStartEvent):
            cause = f"write {first.value}.{second.value} with a point, or put a space after each comma between values"
            raise SpecError(("spec", f"line {first.start_mark.line + 1} has {first.value},{second.value}; {cause}"))


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise SpecError((key, "is given twice"))
        mapping[key] = value
    return mapping


def parse_text(text: str | bytes, is_json: bool = False) -> Any:
    """YAML or JSON as plain values, within the limits above."""
    if len(text) > MAX_BYTES:
        raise SpecError(("spec", f"is larger than {MAX_BYTES // 1024} KiB"))
    try:
        if is_json:
            return json.loads(text, object_pairs_hook=_refuse_repeats)
        aliases = 0
        collections: list[list[yaml.Event]] = []  # that are open
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                collections.append([event])
            elif isinstance(event, yaml.CollectionEndEvent):
                _refuse_decimal_commas(collections.pop())
            elif isinstance(event, yaml.ScalarEvent) and collections and not event.style:
                collections[-1].append(event)
            aliases += isinstance(event, yaml.AliasEvent)
            if len(collections) > MAX_DEPTH or aliases > MAX_ALIASES:
                raise SpecError(("spec", f"may nest {MAX_DEPTH} levels deep and use {MAX_ALIASES} aliases"))
        return yaml.load(text, _Loader)
    except SpecError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        cause = " ".join(re.sub(r'in "<\w+ string>", ', "at ", str(error)).split())
        raise SpecError(("spec", f"is not valid {'JSON' if is_json else 'YAML'}: {cause:.400}")) from None


def for_file(name: str, path: str, label: str | None = None) -> dict[str, Any]:
    """The spec of a study of that data, with the default model and ranges."""
    data = {"path": path} | ({"label": label} if label is not None else {})
    return {"name": name, "model": AUTO, "data": data, "budget": FILE_BUDGET}


def read_spec(study: str | Path, overrides: Iterable[str] = (), label: str | None = None) -> tuple[StudySpec, Path]:
    """The spec of a preset, a file or bare data after `a.b=value` overrides, and where its paths start."""
    content, folder = read_content(study, overrides, label)
    return parse_spec(content), folder


def read_content(
    study: str | Path, overrides: Iterable[str] = (), label: str | None = None
) -> tuple[dict[str, Any], Path]:
    """As `read_spec`, before the spec is checked."""
    path = PRESETS.get(str(study), Path(study))
    if _is_data(path):
        path = Path(os.path.abspath(path))  # noqa: PTH100, since `resolve` would rename a link
        content = for_file(name_of(path), path.name, label)
        if path.is_dir() or path.suffix.lower() == ".zip":
            from paceline.models.data.loading import quick_shape

            content["data"] |= {"shape": shape} if (shape := quick_shape(path)) else {}
    else:
        content = _read(path, study)
        overrides = [*overrides, *[f"data.label={json.dumps(label)}"] * (label is not None)]
    for override in overrides:
        content = _override(content, override)
    return content, Path.cwd() if str(study) in PRESETS else path.absolute().parent


def _is_data(path: Path) -> bool:
    """A spec may have any name, so a file with no known suffix is data only if it is no YAML mapping."""
    if path.is_dir():
        return True
    if not path.is_file() or path.suffix.lower() in SPEC_SUFFIXES:
        return False
    try:
        return not {"data", "train"} & _read(path, path).keys()
    except InputError:
        from paceline.models.data.loading import SUFFIXES

        return path.suffix.lower() in (*SUFFIXES, ".data", ".dat")


def name_of(data: Path) -> str:
    stem = data.name if data.is_dir() else re.sub(r"(\.[A-Za-z]\w*){1,2}$", "", data.name)
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", plain).strip("._-")[:63]
    return name or f"data-{zlib.crc32(os.fsencode(stem)):08x}"


def _read(path: Path, study: str | Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = parse_text(file.read(MAX_BYTES + 1), path.suffix.lower() == ".json")
    except OSError as error:
        raise InputError(f"{study}: {error.strerror}. As a preset, {nearest(str(study), PRESETS)}") from None
    if not isinstance(content, dict):
        raise SpecError(("spec", f"{study} must hold keys and values, such as `data: digits`"))
    return {"name": path.stem} | content


def _override(content: dict[str, Any], override: str) -> dict[str, Any]:
    field, equals, text = override.partition("=")
    if not equals or not all(field.split(".")):
        raise InputError(f"--set {override}: expected a.b=value")

    def replaced(section: Any, keys: list[str]) -> Any:
        if not keys:
            return text if field in ("name", "warm_start") else parse_text(text)
        section = section if isinstance(section, dict) else {}
        return section | {keys[0]: replaced(section.get(keys[0]), keys[1:])}

    return replaced(content, field.split("."))

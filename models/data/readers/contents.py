"""Works out which format a set of files is in, and which split each belongs to."""

import io
import re
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from paceline.models.data.readers.files import File, is_workbook, members
from paceline.models.errors import InputError

Format = Literal["arrays", "images", "libsvm", "table"]

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
NOTES = (".txt", ".csv", ".json", ".xml", ".yaml", ".yml", ".pdf", ".html", ".py", ".ipynb")  # among images
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
INPUT_WORDS = {"x", "image", "images", "data", "features", "inputs", "idx2", "idx3", "idx4"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets", "idx1"}
CLASS_NAMES = {"names", "classes"}  # of an array that only describes the others
MAX_DATA_FILES = 100
MAX_FIGURES = 6  # this few images beside as many other files only illustrate them
FORMATS = "npz, IDX, LIBSVM, CSV, xlsx, Parquet, ARFF, or images with one folder per class"


@dataclass(frozen=True)
class Contents:
    format: Format
    # By split. Arrays come as inputs, then labels if there are any; a table or LIBSVM split is one file.
    splits: dict[str, list[File]]
    unknown: tuple[File, ...] = ()  # arrays that are neither inputs nor labels
    depth: int = 0  # for images, the folders above the class folders


def identify(files: list[File], where: str) -> Contents:
    images = sum(file.name.lower().endswith(IMAGE_SUFFIXES) for file in files)
    if images * 2 > len(files) or images > MAX_FIGURES:
        return _images([file for file in files if not file.name.lower().endswith(NOTES)])
    files = [file for file in files if not file.name.lower().endswith((*IMAGE_SUFFIXES, ".json", ".pdf"))]
    names = {file.name for file in files}  # torchvision keeps each .gz beside the file that it unpacked
    files = [file for file in files if not (file.name.endswith(".gz") and file.name[:-3] in names)]
    files = list(islice((inner for file in files for inner in _expand(file)), MAX_DATA_FILES + 1))
    if not 0 < len(files) <= MAX_DATA_FILES:
        raise InputError(f"{where} holds no data set; expected {FORMATS}")
    formats = {_format(file): file for file in files}
    if len(formats) != 1:
        found = " and ".join(file.where for file in formats.values())
        raise InputError(f"{where} must hold data in one format, but has {found}")
    [found_format] = formats
    depth = _shared_depth(files)
    if found_format == "arrays":
        splits = _arrays(files, depth, where)
        known = {file.name for split in splits.values() for file in split}
        others = (file for file in files if file.name not in known and not CLASS_NAMES & {*_words(file, depth)})
        return Contents(found_format, splits, tuple(others))
    return Contents(found_format, {split: [file] for split, file in _by_split(files, depth).items()})


def _expand(file: File) -> list[File]:
    """An npz is a zip of arrays, so one inside a folder or a zip is opened like a sub-folder."""
    if not file.name.lower().endswith(".npz"):
        return [file]
    with file.raw() as stream:
        return members(file, io.BytesIO(stream.read()), file.name + "/")


def _format(file: File) -> Format:
    with file.open() as stream:
        head = stream.read(2**16)
    if not head.strip():
        raise InputError(f"{file.where} is empty")
    if re.match(rb"\x93NUMPY|\0\0[\x08\x09\x0b-\x0e][\x01-\x04]", head):
        return "arrays"
    if head.startswith(b"PK\x03\x04") and is_workbook(file):
        return "table"
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{file.where} is an older or encrypted workbook; save it as .xlsx, without a password")
    if head.startswith(b"\x80"):
        raise InputError(f"{file.where} looks like a pickle, which could run code; expected {FORMATS}")
    if b"\0" in head[:512] and not head.startswith((b"PAR1", b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{file.where} is in no known format; expected {FORMATS}")
    named = re.search(r"\.(libsvm|svm|svmlight|csv|tsv|parquet|arff)(\.\w+)?$", file.name.lower())
    if named:
        return "libsvm" if "svm" in named[1] else "table"
    sparse = re.search(rb"(?m)^([^\s#]{1,256}[ \t]+)?(qid:\d+ )?\d{1,20}:[-+.\deE]{1,64}(\s|$)", head)
    return "libsvm" if sparse and not head.startswith(b"PAR1") else "table"


def _shared_depth(files: list[File]) -> int:
    """How many folders wrap all the files, which are sorted by name."""
    first, last = files[0].name.split("/")[:-1], files[-1].name.split("/")[:-1]
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), min(len(first), len(last)))


def _words(file: File, depth: int) -> list[str]:
    name = re.sub(r"([a-zXY])(T[a-z]|Val)", r"\1 \2", file.name.split("/", depth)[-1])  # xTrain
    return re.findall(r"[a-z0-9]+", name.lower())


def _by_split(files: list[File], depth: int) -> dict[str, File]:
    splits: dict[str, File] = {}
    for file in files:
        named = [SPLITS[word] for word in _words(file, depth) if word in SPLITS]
        if re.search(r"\.t(\.\w+)?$", file.name):  # LIBSVM's custom: usps and usps.t
            named.append("test")
        split = named[-1] if named and len(files) > 1 else "train"
        if split in splits:
            raise InputError(
                f"{splits[split].where} and {file.where} would both be the {split} split; "
                "keep one file for each of train, validation and test, with that word in its name"
            )
        splits[split] = file
    return splits


def _arrays(files: list[File], depth: int, where: str) -> dict[str, list[File]]:
    if len(files) == 1:
        return {"train": files}
    inputs, labels = [], []
    for file in files:
        # The array's own name decides, not that of its folder: data/train.npz/weights.npy is neither.
        words = _words(file, file.name.count("/"))
        if "names" in words:
            continue
        if LABEL_WORDS.intersection(words) or words == ["arr", "1", "npy"]:
            labels.append(file)
        elif INPUT_WORDS.intersection(words) or words == ["arr", "0", "npy"]:
            inputs.append(file)
        elif SPLITS.keys() & words:
            raise InputError(f"{file.where} names a split, but neither x nor y; rename or remove it")
    x, y = _by_split(inputs, depth), _by_split(labels, depth)
    if not x or y.keys() - x.keys():
        found = ", ".join(file.name.removesuffix(".npy") for file in files)
        raise InputError(f"{where} holds {found}; expected x and y, or x_train, y_train, x_test and y_test")
    return {split: [x[split], y[split]] if split in y else [x[split]] for split in x}


def _images(files: list[File]) -> Contents:
    depth = _shared_depth(files)
    folders: dict[str, list[File]] = {}
    for file in files:
        folders.setdefault(file.name.split("/")[depth], []).append(file)
    named = {name: SPLITS[word] for name in folders for word in re.split(r"[\W_]+", name.lower()) if word in SPLITS}
    # One class among others may well be called train; a split has class folders inside it.
    nested = [name for name in named if folders[name][0].name.count("/") > depth + 1]
    if not nested and not (len(folders) > 1 and all(name.lower() in SPLITS for name in folders)):
        return Contents("images", {"train": files}, depth=depth)
    splits: dict[str, list[File]] = {}
    for name, inside in folders.items():
        if name not in named or named[name] in splits:
            raise InputError(f"{inside[0].where}: beside split folders, {name} is not one of train, validation or test")
        splits[named[name]] = inside
    return Contents("images", splits, depth=depth + 1)

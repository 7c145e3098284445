"""Image files, with one folder per class. Those of another size than the network's are scaled and cropped to it."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from rich.console import Console
from rich.progress import track

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.part import Part, by_index, compact, layout
from paceline.models.data.readers.contents import Contents
from paceline.models.data.readers.files import File, reading
from paceline.models.errors import InputError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow knows more, some through outside programs
SAMPLE = 100
SIDE = 64  # of the square that images of several sizes become, unless most of them are smaller
LARGE = 4 * SIDE**2  # pixels

type Picture = File | Image.Image
type Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class _Form:
    size: Size
    channels: int = 0  # if 0, one image in colour makes them all colour
    eight_bits: bool = False  # 16-bit images are scaled down to them
    resize: bool = True  # or else raise `_OtherSize`


class _OtherSize(Exception):
    pass


class _OtherDepth(InputError):
    pass


def labelled(contents: Contents, shape: tuple[int, ...] | None) -> dict[str, Part]:
    labels = {
        split: np.array([_class_of(file, contents.depth) for file in files], object)
        for split, files in contents.splits.items()
    }
    parts: dict[str, Part] = {}
    for split in sorted(labels, key=lambda split: split != "train"):
        files = contents.splits[split]
        where = files[0].where.rsplit("/", files[0].name.count("/") - contents.depth + 1)[0]
        notes: tuple[str, ...] = ()
        if parts:
            x, schema = inputs(files, parts["train"].schema), parts["train"].schema
        else:
            x, notes = _training(files, shape, where)
            schema = Schema(x.shape[1:], channels_last=x.shape[1] > 1, eight_bits=x.dtype == np.uint8)
            x = compact(x, _locate(files))
        parts[split] = Part(where, x, labels[split], _locate(files), schema, notes=notes)
    return parts


def inputs(pictures: Sequence[Picture], schema: Schema) -> np.ndarray:
    shape = schema.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(f"{_locate(pictures)(0)} is an image, but the model takes rows of shape {list(shape)}")
    return compact(_read(pictures, _Form((shape[1], shape[2]), shape[0], schema.eight_bits)), _locate(pictures))


def check(files: Sequence[File], depth: int) -> None:
    """Decodes a sample only, to answer an upload quickly."""
    for file in files:
        _class_of(file, depth)
    _read(files[:: len(files) // SAMPLE + 1], _Form((8, 8), eight_bits=True))


def are_large(files: Sequence[File]) -> bool:
    return all(height * width > LARGE for height, width in _sizes(files))


def _sizes(files: Sequence[File]) -> set[Size]:
    """Of a sample."""
    return {*_each(_size, files[:: len(files) // SAMPLE + 1], "")}


def _training(files: Sequence[File], shape: tuple[int, ...] | None, where: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """The images, and notes on their size."""

    def read(form: _Form) -> np.ndarray:
        try:
            return _read(files, form)
        except _OtherDepth:
            return _read(files, replace(form, eight_bits=True))

    if shape:
        wanted = layout((), shape, where)[0]
        if len(wanted) != 3 or wanted[0] not in (1, 3):
            raise InputError("data.shape: images take [height, width], with 1 or 3 channels before them if you wish")
        return read(_Form((wanted[1], wanted[2]), wanted[0] if len(shape) == 3 else 0)), ()
    (height, width), *others = _sizes(files)
    cause = "differ in size"
    if not others:
        try:
            limits.check(where, height * width, limits.MAX_PIXELS, "pixels")
            x = read(_Form((height, width), resize=False))
            slow = f"the images keep their {height}x{width} pixels; a smaller data.shape would train much faster"
            return x, (slow,) * (height * width > LARGE)
        except limits.TooLarge:
            cause = "are too large to train on"
        except _OtherSize:
            pass
    side = min(SIDE, median_low(map(min, _each(_size, files, "Measuring images"))))
    note = f"the images {cause}, so they are scaled and cropped to {side}x{side}; data.shape sets another size"
    return read(_Form((side, side))), (note,)


def _read(pictures: Sequence[Picture], form: _Form) -> np.ndarray:
    """[rows, channels, height, width], uint8 unless they have more bits."""
    x: np.ndarray = np.empty(0)
    locate = _locate(pictures)
    for row, pixels in enumerate(_each(lambda picture: _decode(picture, form), pictures, "Reading images")):
        if not row or len(pixels) > x.shape[1]:
            channels = form.channels or len(pixels)
            limits.check_size(locate(row), len(pictures), channels * pixels[0].size)
            x = x.repeat(3, axis=1) if row else np.empty((len(pictures), channels, *form.size), pixels.dtype)
        if pixels.dtype != x.dtype:
            raise _OtherDepth(f"{locate(row)} and {locate(0)} differ in bits per pixel; save them alike")
        x[row] = pixels
    return x


def _each[P: Picture, T](work: Callable[[P], T], pictures: Sequence[P], title: str) -> Iterator[T]:
    """In order, from all cores. Threads gain nothing on tiny images, whose time goes to Python and not to decoding."""
    console = Console(stderr=True)
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        tiny = np.prod(_size(pictures[0])) < SIDE**2
        with ThreadPoolExecutor(threads := min(os.process_cpu_count() or 1, 16)) as pool:
            results = map(work, pictures) if tiny else pool.map(work, pictures, buffersize=4 * threads)
            shown = title and len(pictures) > 1 and console.is_terminal
            yield from track(results, title, len(pictures), console=console, transient=True) if shown else results


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    """Its pixels are not yet read, and it may be changed."""
    if isinstance(picture, Image.Image):
        yield picture.copy()
        return
    with reading(picture.where, Image.DecompressionBombError, SyntaxError, TypeError), picture.raw() as stream:
        try:
            image = Image.open(stream, formats=FORMATS)
        except UnidentifiedImageError:
            raise InputError(f"{picture.where} is not an image in any of {', '.join(FORMATS)}") from None
        limits.check(picture.where, image.width * image.height, limits.MAX_PHOTO, "pixels")
        if getattr(image, "is_animated", False) and image.format != "MPO":  # MPO: a photo and its preview
            raise InputError(f"{picture.where} holds several frames; save one image per file")
        yield image


def _size(picture: Picture) -> Size:
    """As a viewer shows it."""
    with _opened(picture) as image:
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else (image.height, image.width)


def _decode(picture: Picture, form: _Form) -> np.ndarray:
    """[1 or 3, height, width], as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(picture) as image:
        if form.resize:
            image.draft(None, (2 * max(form.size),) * 2)  # a JPEG decodes far faster at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        if form.eight_bits and image.mode[0] == "I":
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        deep, palette = image.mode[0] in "IF", image.mode in ("P", "PA")
        mode = "F" if deep else "L" if form.channels == 1 or image.mode in ("1", "L", "LA") else "RGB"
        if deep:
            image = Image.fromarray(np.asarray(image, np.float32))
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == mode else image.convert(mode)
        if (image.height, image.width) != form.size:
            if not form.resize:
                raise _OtherSize
            image = ImageOps.fit(image, (form.size[1], form.size[0]), Image.Resampling.BILINEAR)
        pixels = np.asarray(image)
    if pixels.ndim == 2:
        return pixels[None]
    pixels = pixels.transpose(2, 0, 1)
    return pixels[:1] if palette and (pixels == pixels[0]).all() else pixels


def _locate(pictures: Sequence[Picture]) -> Callable[[int], str]:
    return lambda row: getattr(pictures[row], "where", None) or by_index("the input")(row)


def _class_of(file: File, depth: int) -> str:
    folders = file.name.split("/")[depth:-1]
    if not folders:
        raise InputError(f"{file.where} has no class; put the images in one folder per class, two or more")
    return folders[0]

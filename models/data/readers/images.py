"""Image files, with one folder per class."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from paceline.models.data import limits
from paceline.models.data.dataset import Schema
from paceline.models.data.part import Part, compact
from paceline.models.data.readers.contents import Contents
from paceline.models.data.readers.files import File, reading
from paceline.models.errors import InputError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow knows more, some through outside programs
SAMPLE = 1000


def labelled(contents: Contents) -> dict[str, Part]:
    labels = {
        split: np.array([_class_of(file, contents.depth) for file in files], object)
        for split, files in contents.splits.items()
    }
    parts: dict[str, Part] = {}
    for split in sorted(labels, key=lambda split: split != "train"):
        files = contents.splits[split]
        x = read(files, parts["train"].schema.input_shape if parts else None)
        schema = Schema(x.shape[1:], channels_last=x.shape[1] > 1)
        where = files[0].where.rsplit("/", files[0].name.count("/") - contents.depth + 1)[0]
        parts[split] = Part(where, x, labels[split], [file.where for file in files].__getitem__, schema)
    return parts


def check(files: Sequence[File], depth: int) -> None:
    """Decodes a sample only, to answer an upload quickly."""
    for file in files:
        _class_of(file, depth)
    limits.check_size(files[0].where, len(files), decode(files[0]).size)
    read(files[:: len(files) // SAMPLE + 1])


def read(files: Sequence[File], shape: tuple[int, ...] | None = None) -> np.ndarray:
    """[rows, channels, height, width]. Without a shape, one image in colour makes them all colour."""
    if shape and (len(shape) != 3 or shape[0] not in (1, 3)):
        raise InputError(f"{files[0].where} is an image, but the model takes rows of shape {list(shape)}")
    grey = bool(shape and shape[0] == 1)
    first = decode(files[0], grey)
    channels, *size = shape or first.shape
    limits.check_size(files[0].where, len(files), channels * size[0] * size[1])
    x = np.empty((len(files), channels, *size), first.dtype)
    for row, file in enumerate(files):
        pixels = decode(file, grey)
        if list(pixels.shape[1:]) != size:
            raise InputError(
                f"{file.where} is {pixels.shape[2]} wide and {pixels.shape[1]} high, but "
                f"{'the training images are' if shape else files[0].where + ' is'} {size[1]} by {size[0]}; "
                "give all images one size"
            )
        if pixels.dtype != x.dtype:
            raise InputError(f"{file.where} and {files[0].where} differ in bits per pixel; save them alike")
        if len(pixels) > x.shape[1]:
            limits.check_size(file.where, len(files), pixels.size)
            x = x.repeat(3, axis=1)
        x[row] = pixels
    return compact(x, lambda row: files[row].where)


def decode(file: File, grey: bool = False) -> np.ndarray:
    """[1 or 3, height, width], as a viewer shows it: upright, and on white where it is transparent."""
    with reading(file.where, Image.DecompressionBombError, SyntaxError, TypeError), file.raw() as stream:
        try:
            image: Image.Image = Image.open(stream, formats=FORMATS)
        except UnidentifiedImageError:
            raise InputError(f"{file.where} is not an image in any of {', '.join(FORMATS)}") from None
        limits.check(file.where, image.width * image.height, limits.MAX_PIXELS, "pixels")
        if getattr(image, "is_animated", False) and image.format != "MPO":  # MPO: a photo and its preview
            raise InputError(f"{file.where} holds several frames; save one image per file")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # over 8 bits
            return np.asarray(image, np.float32)[None]
        palette, grey = image.mode in ("P", "PA"), grey or image.mode in ("1", "L", "LA")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        mode = "L" if grey else "RGB"
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    if grey:
        return pixels[None]
    pixels = pixels.transpose(2, 0, 1)
    return pixels[:1] if palette and (pixels == pixels[0]).all() else pixels


def _class_of(file: File, depth: int) -> str:
    folders = file.name.split("/")[depth:-1]
    if not folders:
        raise InputError(f"{file.where} has no class; put the images in one folder per class, two or more")
    return folders[0]

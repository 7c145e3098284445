"""Makes maps, and converts rows of samples to and from them."""

from functools import lru_cache

import numpy as np

from paceline.models.engines.simd.compiling import allocating, inlined, kernel
from paceline.models.engines.simd.lanes import LANES, prefetch, transpose

NO_MAPS = np.zeros((0, 0, 0, 0, LANES), np.float32)
NO_SUMS = np.zeros((0, 0, 2, LANES), np.float32)


@allocating
def vectors(rows: int, count: int) -> np.ndarray:
    """[rows, count, LANES], in which each vector is one line of the cache."""
    memory = np.empty((rows * count + 1) * LANES, np.float32)
    start = -(np.int64(memory.ctypes.data) // 4) % LANES
    return memory[start : start + rows * count * LANES].reshape((rows, count, LANES))


@kernel
def empty(blocks: int, height: int, width: int, channels: int) -> np.ndarray:
    return vectors(blocks * height * width, channels).reshape((blocks, height, width, channels, LANES))


@inlined
def fetch(maps: np.ndarray, start: float, share: float) -> None:
    """Asks the cache for that `share` of the maps. Asked before each run of products, memory works beside them."""
    size = maps.size // LANES
    for place in range(int(start * size), int((start + share) * size)):
        prefetch(maps, place)


def from_images(images: np.ndarray) -> np.ndarray:
    """From [samples, channels, height, width]. Spare lanes hold zeros."""
    samples, channels, height, width = images.shape
    maps = empty(-(-samples // LANES), height, width, channels)
    if samples % LANES:
        maps[-1] = 0
    _convert(images if is_channels_last(images) else np.ascontiguousarray(images), maps, True)
    return maps


def to_images(maps: np.ndarray, samples: int, channels_last: bool) -> np.ndarray:
    _, height, width, channels, _ = maps.shape
    if channels_last:
        images = np.empty((samples, height, width, channels), np.float32).transpose(0, 3, 1, 2)
    else:
        images = np.empty((samples, channels, height, width), np.float32)
    _convert(images, maps, False)
    return images


def is_channels_last(images: np.ndarray) -> bool:
    return images.transpose(0, 2, 3, 1).flags.c_contiguous


def to_rows(maps: np.ndarray, samples: int) -> np.ndarray:
    """To [samples, height * width * channels]."""
    return maps.transpose(0, 4, 1, 2, 3).reshape(len(maps) * LANES, -1)[:samples]


@lru_cache(16)
def real_lanes(samples: int) -> np.ndarray:
    """[blocks, LANES]: 1 for each sample, and 0 for a spare lane. Callers share it, and leave it as it is."""
    return (np.arange(samples + -samples % LANES) < samples).astype(np.float32).reshape(-1, LANES)


def _convert(images: np.ndarray, maps: np.ndarray, into_maps: bool) -> None:
    """Channels-last images have the maps' own order, and count as one long plane."""
    planes = images.transpose(0, 2, 3, 1)[:, None] if is_channels_last(images) else images
    planes = planes.reshape(*planes.shape[:2], -1)
    _transpose(planes, maps.reshape(len(maps), -1, planes.shape[1], LANES), into_maps)


@kernel
def _transpose(planes: np.ndarray, pixels: np.ndarray, into_maps: bool) -> None:
    """Whole squares of samples and pixels are turned in registers, and what is left over value by value."""
    samples, channels, area = planes.shape
    for block in range(len(pixels)):
        lanes = min(LANES, samples - block * LANES)
        squared = area - area % LANES if lanes == LANES else 0
        for first in range(0, squared, LANES):
            for c in range(channels):
                by_sample = (block * LANES * channels + c) * area + first, channels * area
                by_pixel = ((block * area + first) * channels + c) * LANES, channels * LANES
                if into_maps:
                    transpose(planes, by_sample, pixels, by_pixel)
                else:
                    transpose(pixels, by_pixel, planes, by_sample)
        for pixel in range(squared, area):
            for c in range(channels):
                for lane in range(lanes):
                    if into_maps:
                        pixels[block, pixel, c, lane] = planes[block * LANES + lane, c, pixel]
                    else:
                        planes[block * LANES + lane, c, pixel] = pixels[block, pixel, c, lane]

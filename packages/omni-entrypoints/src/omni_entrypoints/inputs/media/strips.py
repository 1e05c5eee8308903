"""Converts and scales an image a strip of rows at a time, so that no step copies it at full size."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

STRIP_PIXELS = 1 << 20


def strip_height(width: int) -> int:
    return max(STRIP_PIXELS // width, 1)


def cut(image: Image.Image) -> Iterator[Image.Image]:
    rows = strip_height(image.width)
    if image.height <= rows:
        yield image
        return
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height)))


def within(height: int, width: int, pixels: float) -> tuple[int, int]:
    """The height and width, scaled down to an area of at most `pixels`."""
    scale = min(1, math.sqrt(pixels / (height * width)))
    return int(height * scale) or 1, int(width * scale) or 1


def assemble(strips: Iterable[Image.Image], full_height: int, height: int, width: int) -> np.ndarray:
    """Uint8 `[height, width, 3]` from RGB strips with `full_height` rows in all. Missing rows are black."""
    result = np.zeros((height, width, 3), np.uint8)
    read = top = 0
    for strip in strips:
        read += strip.height
        if (bottom := round(read * height / full_height)) > top:
            size = width, bottom - top
            scaled = strip if strip.size == size else strip.resize(size, Image.Resampling.HAMMING)
            result[top:bottom] = np.asarray(scaled)
        top = bottom
    return result

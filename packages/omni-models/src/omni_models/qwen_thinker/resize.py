"""Resizes images and video frames on several cores, to the pixels that Transformers' processors give."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from PIL import Image

T = TypeVar("T")
THREADS = min(os.cpu_count() or 1, 8)
"""The most threads for one image or video."""
STRIP_PIXELS = 200_000
"""The least of an image that is worth a thread."""


def in_parallel(work: Callable[[int], T], count: int) -> list[T]:
    """The results for each index below `count`. No thread is left behind for a fork to lose."""
    if count == 1:
        return [work(0)]
    with ThreadPoolExecutor(THREADS, "omni-resize") as pool:
        return list(pool.map(work, range(count)))


def resized(frames: Sequence[np.ndarray], size: tuple[int, int], is_video: bool) -> np.ndarray:
    """Uint8 `[frames, height, width, 3]`, always a new array: the caller may later overwrite its own."""
    result = np.empty((len(frames), *size, 3), np.uint8)
    resize = np.copyto if frames[0].shape[:2] == size else _video_frame if is_video else _image
    in_parallel(lambda n: resize(result[n], frames[n]), len(frames))
    return result


def _video_frame(into: np.ndarray, frame: np.ndarray) -> None:
    """As torchvision does it. With the channels last in memory, its call needs no copy before or after."""
    planes = torch.from_numpy(np.require(frame, None, ["C", "W"]))[None].permute(0, 3, 1, 2)
    planes = torch.nn.functional.interpolate(planes, into.shape[:2], mode="bicubic", antialias=True)
    into[:] = planes[0].permute(1, 2, 0).numpy()


def _image(into: np.ndarray, image: np.ndarray) -> None:
    """In strips if one side keeps its length, as a screen's width does. With two passes, the pixels depend on
    their order, which differs between Pillow's versions."""
    axis = int(image.shape[1] == into.shape[1])
    count = min(image.size // 3 // STRIP_PIXELS, THREADS, image.shape[axis])
    if count < 2 or image.shape[axis] != into.shape[axis]:
        return _pillow(into, image)
    targets, sources = np.array_split(into, count, axis), np.array_split(image, count, axis)
    in_parallel(lambda n: _pillow(targets[n], sources[n]), count)


def _pillow(into: np.ndarray, image: np.ndarray) -> None:
    source = Image.fromarray(np.ascontiguousarray(image))
    into[:] = np.asarray(source.resize((into.shape[1], into.shape[0]), Image.Resampling.BICUBIC))

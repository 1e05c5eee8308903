"""Memory that can be given back to the system, and taken again at the same addresses."""

import ctypes
import math
import mmap
import weakref
from typing import Protocol

import numpy as np
import torch

POISON = 0xFF
"""The filler of memory restored without its contents: NaN in every float type, so a stray read shows."""

_libc = ctypes.CDLL(None, use_errno=True)


class Pages(Protocol):
    """Releasable memory. `release` and `restore` may be repeated, and `restore` can follow a failure."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def release(self, keep: bool) -> int:
        """Free the memory and return its bytes. With `keep`, `restore` brings the contents back."""

    def restore(self) -> None: ...


class HostPages:
    """`Pages` on a CPU: one mapping per tensor, whose pages the system supplies when first written."""

    def __init__(self) -> None:
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._released: dict[mmap.mmap, np.ndarray] = {}

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype)
        size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._mappings.add(mapping)
        return torch.frombuffer(mapping, dtype=dtype, count=count).view(shape)

    def release(self, keep: bool) -> int:
        freed = 0
        for mapping in () if keep else set(self._mappings).difference(self._released):
            self._released[mapping] = _resident(mapping)
            mapping.madvise(mmap.MADV_DONTNEED)
            freed += int(self._released[mapping].sum()) * mmap.PAGESIZE
        return freed

    def restore(self) -> None:
        # Only the pages that were in use: most of a large KV cache has never been touched.
        while self._released:
            mapping, resident = self._released.popitem()
            _as_pages(mapping)[resident] = POISON


def _as_pages(mapping: mmap.mmap) -> np.ndarray:
    return np.frombuffer(mapping, np.uint8).reshape(-1, mmap.PAGESIZE)


def _resident(mapping: mmap.mmap) -> np.ndarray:
    pages = _as_pages(mapping)
    flags = np.zeros(len(pages), np.uint8)
    if _libc.mincore(pages.ctypes, ctypes.c_size_t(len(mapping)), flags.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return flags & 1 == 1

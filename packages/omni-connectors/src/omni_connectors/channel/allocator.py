"""Which ranges of a fixed buffer are free."""

import bisect
from typing import Annotated

import msgspec

ALIGNMENT = 64  # a cache line
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Allocator:
    """A first-fit allocator, so that low addresses are reused and the rest is never touched."""

    def __init__(self, capacity: int) -> None:
        self.used = 0
        self._gaps = [(0, capacity)]  # (start, end): sorted, and no two adjacent
        self._sizes: dict[int, int] = {}

    def allocate(self, size: int) -> int | None:
        """The offset of `size` (at least 1) free bytes, or None if no gap is that long."""
        size += -size % ALIGNMENT
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
                self._sizes[start] = size
                self.used += size
                return start
        return None

    def free(self, offset: int) -> None:
        start, end = offset, offset + self._sizes.pop(offset)
        self.used -= end - start
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))

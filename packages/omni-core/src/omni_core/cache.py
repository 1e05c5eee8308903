"""A cache of results that is bounded in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import msgspec

ENTRY_BYTES = 1024
"""The size counted for an entry's key and all in it that is not an array."""


def array_bytes(value: object) -> int:
    """The bytes of an array or tensor, or of those in a struct and its nested structs."""
    if isinstance(value, msgspec.Struct):
        return sum(map(array_bytes, msgspec.structs.astuple(value)))
    return getattr(value, "nbytes", 0)


class ByteCache:
    """A thread-safe LRU cache of arrays, or of structs of them."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any) -> None:
        """Store a value, unless it is larger than the whole cache."""
        size = ENTRY_BYTES + array_bytes(value)
        with self._lock:
            if size > self.limit or key in self._entries:
                return
            self._entries[key] = value, size
            self.held += size
            while self.held > self.limit:
                self.held -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.held = 0

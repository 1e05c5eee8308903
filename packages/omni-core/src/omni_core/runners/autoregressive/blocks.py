"""The KV cache's blocks: who holds them, and which free ones still hold a reusable prefix."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

SCRATCH = 0
"""The block that padding writes to. It is never handed out."""


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * (count + 1)
        self._blank = list(range(count, SCRATCH, -1))
        self._idle: OrderedDict[int, float] = OrderedDict()
        """The cached blocks that nobody holds, with the time of their last use. The oldest is first."""
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def can_spare(self, count: int, seconds: float) -> bool:
        """Whether this many blocks can be taken without evicting one that was used in the last `seconds`."""
        if (evicted := count - len(self._blank)) <= 0:
            return True
        used = next(islice(self._idle.values(), evicted - 1, None), None)
        return used is not None and used <= time.monotonic() - seconds

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, hashes: Iterable[bytes]) -> list[int]:
        """Hold the cached blocks for as many of the leading hashes as there are."""
        blocks = []
        for digest in hashes:
            if (block := self._by_hash.get(digest)) is None:
                break
            self._idle.pop(block, None)
            self._holders[block] += 1
            blocks.append(block)
        return blocks

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block for reuse."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hashes[block] = digest

    def release(self, blocks: list[int]) -> None:
        now = time.monotonic()
        # Last first: a prefix is of no use without its beginning, so that is evicted last.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hashes:
                    self._idle[block] = now
                else:
                    self._blank.append(block)

    def forget(self) -> None:
        """Drop every cached prefix."""
        self._blank += self._idle
        self._idle.clear()
        self._by_hash.clear()
        self._hashes.clear()

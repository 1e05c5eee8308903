"""Halves the size of steps after an out-of-memory error, and doubles it again while they fit."""

from omni_core.errors import StageError

TRIES = 3
"""How often the smallest step is tried before its request fails."""
RECOVERY_STEPS = 32
"""Steps that must fit in a row before the size doubles again."""


class OomBackoff:
    def __init__(self, most: int) -> None:
        self.most = self.size = most
        self._fits = self._misses = 0

    def fitted(self) -> None:
        self._fits, self._misses = self._fits + 1, 0
        if self._fits % RECOVERY_STEPS == 0:
            self.size = min(2 * self.size, self.most)

    def missed(self, tried: int) -> StageError | None:
        """A step of size `tried` ran out of memory. Gives the error for its one request, if it must fail."""
        self._fits, self._misses = 0, self._misses + (self.size == 1)
        self.size = max(1, min(tried, self.size) // 2)
        if self._misses < TRIES:
            return None
        self._misses = 0
        return StageError(
            "the device is out of memory, even with no other request in the step. Send a smaller input, "
            "or leave more memory free by lowering gpu_memory_utilization"
        )

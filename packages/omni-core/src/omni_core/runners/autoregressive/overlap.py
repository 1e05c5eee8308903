"""When to launch a step behind the one that runs, in a stage with paced streams.

Launched too late, it leaves the device idle. Launched at once, it makes a request that arrives meanwhile
wait for two steps. So it is launched shortly before the running step is expected to end.
"""

import math
from collections import deque

LEAD_SECONDS = 0.005
"""Ample for the host to finish another stage's step and to launch this one."""
GROWTH = 1.5
"""The most that an estimate grows with each step, since one that is too short does less harm."""


class Overlap:
    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        """How long a step takes at least, by the bit length of its rows."""
        self._sizes: deque[int] = deque()
        self._began = 0.0
        """When the oldest step in flight had the device."""

    def is_due(self, now: float) -> bool:
        """Whether to launch another step, while at least one is in flight."""
        expected = self._seconds.get(self._sizes[0], 0.0)
        return len(self._sizes) == 1 and now >= self._began + expected - LEAD_SECONDS

    def launched(self, rows: int, now: float) -> None:
        if not self._sizes:
            self._began = now
        self._sizes.append(rows.bit_length())

    def ended(self, now: float) -> None:
        size = self._sizes.popleft()
        # A step that was collected late makes the next seem instant, which no growth would make up for.
        most = GROWTH * max(self._seconds.get(size, math.inf), LEAD_SECONDS)
        self._seconds[size], self._began = min(now - self._began, most), now

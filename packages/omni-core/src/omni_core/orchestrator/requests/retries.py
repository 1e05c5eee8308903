"""Streams that were running when a worker died. Each is retried alone, to learn whether it was the cause."""

from collections import Counter

from omni_core.orchestrator.requests.state import StreamState

MAX_CRASHES = 3
"""After this many retries in a row have killed a worker, the fault may be its own, and no more are made."""


class Retries:
    def __init__(self) -> None:
        self.suspects: dict[StreamState, None] = {}
        """The streams suspected of a crash, in the order in which they are retried."""
        self.isolated: StreamState | None = None
        """The retry that is running. It has the worker that died to itself."""
        self.has_served: set[int] = set()
        """Workers that have finished a request since their start."""
        self._crashes: Counter[int] = Counter()

    @property
    def reserved(self) -> set[int]:
        """Workers that take no other request."""
        streams = (*self.suspects, self.isolated)
        return {one.suspect_of for one in streams if one and one.suspect_of is not None}

    def history(self, worker: int) -> tuple[bool, bool]:
        """Whether a worker has finished a request since its start, and whether it is running a retry."""
        return worker in self.has_served, self.isolated is not None and self.isolated.suspect_of == worker

    def died(self, worker: int) -> bool:
        """Count a worker's death. Returns whether it has now died too often for any more retries."""
        has_served, was_retrying = self.history(worker)
        self._crashes[worker] = was_retrying * (1 if has_served else self._crashes[worker] + 1)
        self.has_served.discard(worker)
        return self._crashes[worker] >= MAX_CRASHES

    def discard(self, stream: StreamState) -> None:
        self.suspects.pop(stream, None)
        if self.isolated is stream:
            self.isolated = None

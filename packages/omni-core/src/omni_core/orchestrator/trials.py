"""Requests that a worker died with. Each is tried again alone, to learn whether it was the cause."""

from collections import Counter

from omni_core.orchestrator.stream import Stream

MAX_STRIKES = 3
"""After this many retries in a row have killed a worker, the fault may be its own, and no more are made."""


class Trials:
    def __init__(self) -> None:
        self.suspects: dict[Stream, None] = {}
        """In the order in which they are tried."""
        self.probe: Stream | None = None
        """The suspect that is running. It has the worker that died with it to itself."""
        self.proven: set[int] = set()
        """Workers that have finished a request since their start."""
        self._strikes: Counter[int] = Counter()

    @property
    def reserved(self) -> set[int]:
        """Workers that take no other request."""
        return {one.suspect_of for one in (*self.suspects, self.probe) if one and one.suspect_of is not None}

    def standing(self, worker: int) -> tuple[bool, bool]:
        """Whether a worker has finished a request since its start, and whether a suspect has it."""
        return worker in self.proven, self.probe is not None and self.probe.suspect_of == worker

    def died(self, worker: int) -> bool:
        """Whether it has now died too often for any more retries."""
        has_served, has_suspect = self.standing(worker)
        self._strikes[worker] = has_suspect * (1 if has_served else self._strikes[worker] + 1)
        self.proven.discard(worker)
        return self._strikes[worker] >= MAX_STRIKES

    def discard(self, stream: Stream) -> None:
        self.suspects.pop(stream, None)
        if self.probe is stream:
            self.probe = None

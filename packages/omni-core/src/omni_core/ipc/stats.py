"""What a worker measures. It sends all of it with its heartbeat, so nobody ever has to ask."""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial

import msgspec

from omni_core.stage import Usage

SECONDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
BYTES = tuple(4**power for power in range(4, 15))
SHORTEST_REST, MAX_PERIODS = 0.005, 256
"""A stage's steps are one period of work unless it rests this long between them. The last few are kept."""
Step = tuple[str, float, float, int | None]
"""A stage, when the step began and ended, and its batch size."""
Edge = tuple[str, int, str, int]
"""A stage and its worker, then the next stage and its worker."""


class HistogramCounts(msgspec.Struct, array_like=True):
    """A histogram with no lock."""

    counts: dict[int, int] = {}
    """The counts, by the index of the first bound that a value does not exceed."""
    total: float = 0.0

    def add(self, value: float, bounds: Sequence[float] = SECONDS) -> None:
        at = bisect_left(bounds, value)
        self.counts[at] = self.counts.get(at, 0) + 1
        self.total += value

    def plus(self, other: "HistogramCounts") -> "HistogramCounts":
        both = self.counts.keys() | other.counts.keys()
        counts = {at: self.counts.get(at, 0) + other.counts.get(at, 0) for at in both}
        return HistogramCounts(counts, self.total + other.total)


Histograms = dict[str, HistogramCounts]
_histograms = partial(defaultdict[str, HistogramCounts], HistogramCounts)


class Heartbeat(msgspec.Struct, array_like=True):
    """What a worker holds now, and what it has done since its last heartbeat."""

    clock: float
    usage: dict[str, Usage]
    waiting: dict[str, int]
    stages: dict[str, Histograms]
    edges: dict[Edge, Histograms]
    steps: list[Step]
    """The steps that have ended, if tracing is on."""


class Meters:
    """A worker's measurements between heartbeats. A step lasts from its launch until the stage's next one, or
    until the stage has none in flight, so steps that overlap on a device are not counted twice."""

    def __init__(self) -> None:
        self.tracing = False
        self.edges: defaultdict[Edge, Histograms] = defaultdict(_histograms)
        self._stages: defaultdict[str, Histograms] = defaultdict(_histograms)
        self._steps: list[Step] = []
        self._open: dict[str, tuple[float, int | None]] = {}
        self._periods: defaultdict[str, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=MAX_PERIODS)
        )
        self._before: Mapping[str, Usage] = {}

    def launched(self, stage: str, began: float, batch: int | None) -> None:
        if batch != 0:
            self.rested(stage, began)
            self._open[stage] = began, batch

    def rested(self, stage: str, now: float = 0.0) -> None:
        if step := self._open.pop(stage, None):
            (began, batch), now, histograms = step, now or time.monotonic(), self._stages[stage]
            histograms["step"].add(now - began)
            if batch:
                histograms["batch"].add(batch, BATCHES)
            if self.tracing:
                self._steps.append((stage, began, now, batch))
            if (periods := self._periods[stage]) and began - periods[-1][1] < SHORTEST_REST:
                began = periods.pop()[0]
            periods.append((began, now))

    def work_since(self, stage: str, since: float) -> list[tuple[float, float]]:
        """When the stage has had a step in flight, in seconds from `since`."""
        running = [(self._open[stage][0], time.monotonic())] if stage in self._open else []
        periods = [*self._periods[stage], *running]
        return [(max(began - since, 0.0), end - since) for began, end in periods if end > since]

    def heartbeat(self, usage: Mapping[str, Usage]) -> Heartbeat:
        deltas, waiting = {}, {}
        for stage, now in usage.items():
            before = self._before.get(stage, Usage())
            deltas[stage] = msgspec.structs.replace(
                now,
                steps=now.steps - before.steps,
                preemptions=now.preemptions - before.preemptions,
                cache_hits=now.cache_hits - before.cache_hits,
            )
            # A stage that has no slots is working on those in its step.
            served = max(now.slots, self._open.get(stage, (0.0, 0))[1] or 0)
            waiting[stage] = max(0, now.requests - served)
        stages, edges = dict(self._stages), dict(self.edges)
        heartbeat = Heartbeat(time.monotonic(), deltas, waiting, stages, edges, self._steps)
        self._stages.clear()
        self.edges.clear()
        self._steps, self._before = [], usage
        return heartbeat

"""Totals of the workers' heartbeats. They outlast a restart, and any thread may read them at any time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from omni_core.device.budget import MemoryBudget
from omni_core.ipc.stats import Edge, Heartbeat, HistogramCounts, Histograms, Step
from omni_core.orchestrator.plan.placement import WorkerPlacement


@dataclass(slots=True)
class ReplicaStats:
    requests: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    preemptions: int = 0
    cache_hits: int = 0
    histograms: Histograms = field(default_factory=dict)


class WorkerStats:
    def __init__(self, placements: Sequence[WorkerPlacement]) -> None:
        self.accounts = {
            replica: ReplicaStats() for placement in placements for replica in placement.stages.items()
        }
        """The totals by stage name and replica number."""
        self.edges: dict[Edge, Histograms] = {}
        """Each edge's histograms, keyed with replica numbers in place of workers."""
        self.on_steps: Callable[[int, list[Step]], None] | None = None
        """A callback for a worker's index and its traced steps, timed by this process's clock."""
        self._placements = placements
        self._offsets: defaultdict[int, float] = defaultdict(lambda: math.inf)

    def replica(self, stage: str, worker: int) -> int:
        return self._placements[worker].stages[stage]

    def take(self, worker: int, heartbeat: Heartbeat, budgets: Mapping[str, MemoryBudget]) -> None:
        for stage, usage in heartbeat.usage.items():
            stats = self.accounts[stage, self.replica(stage, worker)]
            stats.requests, stats.waiting = usage.requests, heartbeat.waiting[stage]
            stats.cache_use = usage.blocks / (budgets[stage].blocks or math.inf)
            stats.preemptions += usage.preemptions
            stats.cache_hits += usage.cache_hits
            stats.histograms = _sum(stats.histograms, heartbeat.stages.get(stage, {}))
        for (source, sender, target, receiver), histograms in heartbeat.edges.items():
            edge = source, self.replica(source, sender), target, self.replica(target, receiver)
            self.edges[edge] = _sum(self.edges.get(edge, {}), histograms)
        # The worker's clock may be another machine's. The quickest heartbeat gives the best offset.
        offset = self._offsets[worker] = min(self._offsets[worker], time.monotonic() - heartbeat.clock)
        if heartbeat.steps and self.on_steps:
            steps = [(name, a + offset, b + offset, size) for name, a, b, size in heartbeat.steps]
            self.on_steps(worker, steps)

    def lose(self, worker: int) -> None:
        self._offsets.pop(worker, None)
        for replica in self._placements[worker].stages.items():
            stats = self.accounts[replica]
            stats.requests, stats.waiting, stats.cache_use = 0, 0, 0.0


def _sum(old: Histograms, new: Histograms) -> Histograms:
    """The sum as a new dict, since a reader may hold `old`."""
    return old | {name: counts.plus(old.get(name, HistogramCounts())) for name, counts in new.items()}

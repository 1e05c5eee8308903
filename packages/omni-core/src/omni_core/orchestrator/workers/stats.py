"""The sums of the workers' beats. They outlast a restart, and any thread may read them at any time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from omni_core.device.budget import MemoryBudget
from omni_core.ipc.stats import Edge, Heartbeat, HistogramCounts, Step, Tallies
from omni_core.orchestrator.plan.placement import WorkerPlacement


@dataclass(slots=True)
class Account:
    """Of one replica of a stage."""

    requests: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    preemptions: int = 0
    cache_hits: int = 0
    histograms: Tallies = field(default_factory=dict)


class WorkerStats:
    def __init__(self, placements: Sequence[WorkerPlacement]) -> None:
        self.accounts = {
            replica: Account() for placement in placements for replica in placement.stages.items()
        }
        """By stage and replica."""
        self.edges: dict[Edge, Tallies] = {}
        """With replicas in place of workers."""
        self.on_steps: Callable[[int, list[Step]], None] | None = None
        """Is given a worker and its traced steps, by this process's clock."""
        self._seats = placements
        self._offsets: defaultdict[int, float] = defaultdict(lambda: math.inf)

    def replica(self, stage: str, worker: int) -> int:
        return self._seats[worker].stages[stage]

    def take(self, worker: int, heartbeat: Heartbeat, budgets: Mapping[str, MemoryBudget]) -> None:
        for stage, usage in heartbeat.usage.items():
            account = self.accounts[stage, self.replica(stage, worker)]
            account.requests, account.waiting = usage.requests, heartbeat.waiting[stage]
            account.cache_use = usage.blocks / (budgets[stage].blocks or math.inf)
            account.preemptions += usage.preemptions
            account.cache_hits += usage.cache_hits
            account.histograms = _sum(account.histograms, heartbeat.stages.get(stage, {}))
        for (source, sender, target, receiver), histograms in heartbeat.edges.items():
            edge = source, self.replica(source, sender), target, self.replica(target, receiver)
            self.edges[edge] = _sum(self.edges.get(edge, {}), histograms)
        # The worker's clock may be another machine's. The quickest beat tells their difference best.
        offset = self._offsets[worker] = min(self._offsets[worker], time.monotonic() - heartbeat.clock)
        if heartbeat.steps and self.on_steps:
            self.on_steps(
                worker, [(name, a + offset, b + offset, size) for name, a, b, size in heartbeat.steps]
            )

    def lose(self, worker: int) -> None:
        self._offsets.pop(worker, None)
        for replica in self._seats[worker].stages.items():
            account = self.accounts[replica]
            account.requests, account.waiting, account.cache_use = 0, 0, 0.0


def _sum(old: Tallies, new: Tallies) -> Tallies:
    """Changes neither, since a reader may hold `old`."""
    return old | {name: tally.plus(old.get(name, HistogramCounts())) for name, tally in new.items()}

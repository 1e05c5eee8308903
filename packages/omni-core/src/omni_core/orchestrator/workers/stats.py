"""The sums of the workers' beats. They outlast a restart, and any thread may read them at any time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from omni_core.device.budget import Grant
from omni_core.ipc.stats import Beat, Edge, Step, Tallies, Tally
from omni_core.orchestrator.plan.placement import Seat


@dataclass(slots=True)
class Account:
    """Of one replica of a stage."""

    requests: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    preemptions: int = 0
    cache_hits: int = 0
    tallies: Tallies = field(default_factory=dict)


class Ledger:
    def __init__(self, seats: Sequence[Seat]) -> None:
        self.accounts = {replica: Account() for seat in seats for replica in seat.stages.items()}
        """By stage and replica."""
        self.edges: dict[Edge, Tallies] = {}
        """With replicas in place of workers."""
        self.on_steps: Callable[[int, list[Step]], None] | None = None
        """Is given a worker and its traced steps, by this process's clock."""
        self._seats = seats
        self._offsets: defaultdict[int, float] = defaultdict(lambda: math.inf)

    def replica(self, stage: str, worker: int) -> int:
        return self._seats[worker].stages[stage]

    def take(self, worker: int, beat: Beat, grants: Mapping[str, Grant]) -> None:
        for stage, usage in beat.usage.items():
            account = self.accounts[stage, self.replica(stage, worker)]
            account.requests, account.waiting = usage.requests, beat.waiting[stage]
            account.cache_use = usage.blocks / (grants[stage].blocks or math.inf)
            account.preemptions += usage.preemptions
            account.cache_hits += usage.cache_hits
            account.tallies = _sum(account.tallies, beat.stages.get(stage, {}))
        for (source, sender, target, receiver), tallies in beat.edges.items():
            edge = source, self.replica(source, sender), target, self.replica(target, receiver)
            self.edges[edge] = _sum(self.edges.get(edge, {}), tallies)
        # The worker's clock may be another machine's. The quickest beat tells their difference best.
        offset = self._offsets[worker] = min(self._offsets[worker], time.monotonic() - beat.clock)
        if beat.steps and self.on_steps:
            self.on_steps(worker, [(name, a + offset, b + offset, size) for name, a, b, size in beat.steps])

    def lose(self, worker: int) -> None:
        self._offsets.pop(worker, None)
        for replica in self._seats[worker].stages.items():
            account = self.accounts[replica]
            account.requests, account.waiting, account.cache_use = 0, 0, 0.0


def _sum(old: Tallies, new: Tallies) -> Tallies:
    """Changes neither, since a reader may hold `old`."""
    return old | {name: tally.plus(old.get(name, Tally())) for name, tally in new.items()}

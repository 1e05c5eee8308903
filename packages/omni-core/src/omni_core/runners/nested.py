"""Makes one stage of several, for a request that passes them more than once, or in parts.

A *script* is a generator that does one request's work. It yields plans for the inner stages, which run side
by side and are batched with those of other requests, and it is resumed with their outcomes. It may
also wait for chunks from the stage before (`receive`), and have a plan's output as it is made (`relay`).
"""

import heapq
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeVar

from omni_core.adapters import AdapterManager
from omni_core.device.budget import MemoryBudget, MemoryDemand
from omni_core.outputs import Finished, FinishReason
from omni_core.request import Leg
from omni_core.sampling import SamplingParams
from omni_core.stage import UNBOUNDED, Consumed, Job, Notice, Sent, Stage, StageContext, Usage

__all__ = ["NestedRunner", "Outcome", "Script", "receive", "relay", "run_leg"]

T = TypeVar("T")
SLACK_SECONDS = 0.5
"""Other stages' streams with less lead than this take their turn between this stage's steps."""


class Outcome(NamedTuple):
    chunks: list[Any]
    """What a plan's legs have output, and what its last leg has sent if that is not an output leg."""
    finished: Finished
    """The end of its last leg."""


@dataclass
class _Relay:
    legs: Sequence[Leg]
    take: Callable[[Any], None]


Script = Generator[Sequence[Sequence[Leg]] | _Relay | None, Any, T]
"""It yields a list of plans, and is given a list of their outcomes."""


def run_leg(leg: Leg) -> Script[Outcome]:
    [outcome] = yield [[leg]]
    return outcome


def relay(legs: Sequence[Leg], take: Callable[[Any], None]) -> Script[Finished]:
    """Run a plan whose output goes to `take` at once. It has the request's own credit and deadline."""
    [outcome] = yield _Relay(legs, take)
    return outcome.finished


def receive() -> Script[tuple[list[Any], FinishReason | None]]:
    """Wait for the stage before. Gives its new chunks, and why it has ended if it has."""
    return (yield None)


@dataclass(eq=False)
class _Request:
    job: Job
    script: Script[None]
    plans: dict[int, "_Plan"] = field(default_factory=dict)
    """The plans that the script waits for, by the id of their jobs."""
    unfinished: int = 0
    """The number of those that still run. With none, the script waits for the stage before."""
    inbox: list[Any] = field(default_factory=list)
    ended: FinishReason | None = None


@dataclass(eq=False)
class _Plan:
    request: _Request
    jobs: list[Job] = field(default_factory=list)
    chunks: list[Any] = field(default_factory=list)
    finished: Finished | None = None
    take: Callable[[Any], None] | None = None


class NestedRunner:
    """The inner stages share the outer one's device and memory budget, so at most one has a KV cache."""

    is_waited_for = False
    """Whether the stage before it stands still while it makes a lone request's first output."""

    def __init__(
        self,
        context: StageContext,
        stages: Mapping[str, Stage],
        script: Callable[[Job], Script[None]],
        max_scripts: int = UNBOUNDED,
    ) -> None:
        """A script ends with `job.finish`; an exception in it fails its request alone. Requests beyond
        `max_scripts` wait, which bounds the memory of what scripts hold between their plans. A stage that
        follows another cannot have such a limit."""
        self.stages, self._memory = stages, context.device.memory
        self._script, self._max_scripts = script, max_scripts
        self._waiting: dict[int, Job] = {}
        self._order: list[tuple[int, int]] = []
        """A heap of the waiting requests' priorities and ids, and of some that have been aborted."""
        self._running: dict[int, _Request] = {}
        self._plans: dict[int, _Plan] = {}
        self._relayed: dict[int, tuple[Job, Job]] = {}
        """For each relayed plan, the job of its last leg and that of its request."""
        self._outbox: list[tuple[Job, Notice]] = []
        self._ids = count()
        self._deadline = 0.0

    @property
    def adapter_manager(self) -> AdapterManager | None:
        """That of the inner stage with a KV cache, if that takes adapters."""
        managers = (getattr(stage, "adapter_manager", None) for stage in self.stages.values())
        return next(filter(None, managers), None)

    def load(self) -> MemoryDemand:
        total, allocated = MemoryDemand(), self._memory.allocated
        working = reserved = 0
        for stage in self.stages.values():
            need = stage.load()
            working += need.working
            # Each counts all that the device has allocated so far, and some reserve more.
            reserved += max(need.slots - allocated["state"] - allocated["kv_cache"], 0)
            if need.block_bytes:
                assert not total.block_bytes, "only one inner stage may have a KV cache"
                total = need
        total.weights, total.working = allocated["weights"], working
        total.slots = allocated["state"] + allocated["kv_cache"] + reserved
        return total

    def start(self, budget: MemoryBudget) -> None:
        self.budget = budget
        for stage in self.stages.values():
            stage.start(budget)

    def add(self, job: Job) -> None:
        if not (self._running or self._waiting):
            self._deadline = job.arrival
        self._waiting[job.id] = job
        heapq.heappush(self._order, (job.priority, job.id))
        self._settle()

    def feed(self, request: int, payload: Any) -> None:
        self._running[request].inbox.append(payload)
        self._wake(self._running[request])

    def end(self, request: int, reason: FinishReason) -> None:
        self._running[request].ended = reason
        self._wake(self._running[request])

    def abort(self, request: int) -> None:
        self._waiting.pop(request, None)
        if state := self._running.pop(request, None):
            self._drop_plans(state)
            state.script.close()

    def deadline(self) -> float | None:
        for inner, outer in self._relayed.values():
            inner.output_credit = outer.output_credit
        due = [deadline for stage in self.stages.values() if (deadline := stage.deadline()) is not None]
        if due and self._relayed:
            return min(due)
        may_begin = self._waiting and len(self._running) < self._max_scripts
        return self._deadline if due or may_begin else None

    def launch(self) -> int:
        batches = [stage.launch() or 0 for stage in self.stages.values() if stage.deadline() is not None]
        self._settle()
        self._deadline = time.monotonic() + SLACK_SECONDS
        return max(batches, default=0)

    def collect(self) -> bool:
        is_busy = [stage.collect() for stage in self.stages.values()]
        self._settle()
        return any(is_busy)

    def reset_cache(self) -> None:
        for stage in self.stages.values():
            stage.reset_cache()

    def usage(self) -> Usage:
        inner = [stage.usage() for stage in self.stages.values()]
        sums = {name: sum(getattr(one, name) for one in inner) for name in Usage.__struct_fields__}
        return Usage(**sums | {"requests": len(self._running) + len(self._waiting)})

    def _settle(self) -> None:
        """Pass on all that the inner stages have said, and begin the scripts that there is room for."""
        while self._outbox or (self._order and len(self._running) < self._max_scripts):
            notices = self._outbox.copy()
            self._outbox.clear()
            for job, notice in notices:
                if plan := self._plans.get(job.id):
                    self._guarded(plan.request, self._route, plan, job, notice)
            if not notices and (first := self._waiting.pop(heapq.heappop(self._order)[1], None)):
                request = self._running[first.id] = _Request(first, self._script(first))
                self._guarded(request, self._resume, request, None)

    def _wake(self, request: _Request) -> None:
        if not request.unfinished:
            self._guarded(request, self._resume, request, self._empty_inbox(request))
            self._settle()

    def _empty_inbox(self, request: _Request) -> tuple[list[Any], FinishReason | None]:
        chunks, request.inbox = request.inbox, []
        if chunks:
            request.job.consumed(len(chunks))
        return chunks, request.ended

    def _guarded(self, request: _Request, call: Callable[..., None], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self.abort(request.job.id)
            request.job.fail(error)

    def _route(self, plan: _Plan, job: Job, notice: Notice) -> None:
        after = plan.jobs[plan.jobs.index(job) + 1 :]
        match notice:
            case Exception():
                raise notice
            case Consumed():
                pass
            case Sent() | Finished() if after and after[0].has_ended:
                pass
            case Sent(payload) if after:
                self.stages[after[0].stage].feed(job.id, payload)
            case Finished(reason) if after:
                self.stages[after[0].stage].end(job.id, reason)
            case Finished():
                plan.finished, request = notice, plan.request
                request.unfinished -= 1
                if not request.unfinished:
                    plans = request.plans.values()
                    self._resume(
                        request, [Outcome(one.chunks, one.finished) for one in plans if one.finished]
                    )
            case _:
                (plan.take or plan.chunks.append)(notice.payload if isinstance(notice, Sent) else notice)

    def _resume(self, request: _Request, given: Any) -> None:
        self._drop_plans(request)
        try:
            while not (plans := request.script.send(given)):
                if plans is None and not (request.inbox or request.ended):
                    return
                given = self._empty_inbox(request) if plans is None else []
        except StopIteration:
            del self._running[request.job.id]
            return
        if isinstance(plans, _Relay):
            request.unfinished = 1
            return self._begin(request, plans.legs, plans.take)
        request.unfinished = len(plans)
        for legs in plans:
            self._begin(request, legs)

    def _begin(
        self, request: _Request, legs: Sequence[Leg], take: Callable[[Any], None] | None = None
    ) -> None:
        id_, outer = next(self._ids), request.job
        plan = self._plans[id_] = request.plans[id_] = _Plan(request, take=take)
        for at, leg in enumerate(legs):
            job = Job(id_, leg.input, leg.sampling or SamplingParams(), outer.priority, has_upstream=at > 0)
            job.stage, job.outbox, job.arrival = leg.stage, self._outbox, outer.arrival
            job.wants_output, job.lora, job.cache_salt = leg.output, outer.lora, outer.cache_salt
            if take:
                job.playing_until, job.speed = outer.playing_until, outer.speed
                self._relayed[id_] = job, outer
            if at + 1 < len(legs):
                job.has_downstream = True
                job.sends_on_device = getattr(self.stages[legs[at + 1].stage], "takes_device_tensors", False)
            else:
                job.has_downstream = job.sends_on_device = not leg.output
            plan.jobs.append(job)
            self.stages[leg.stage].add(job)

    def _drop_plans(self, request: _Request) -> None:
        for id_, plan in request.plans.items():
            del self._plans[id_]
            self._relayed.pop(id_, None)
            for job in plan.jobs:
                self.stages[job.stage].abort(id_)
        request.plans = {}

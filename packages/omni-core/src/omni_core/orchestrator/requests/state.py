"""What the request table records of a request and of its streams. Only the table changes it."""

import asyncio
import contextlib
import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from omni_core.adapters import AdapterUse
from omni_core.errors import OmniError
from omni_core.ipc.messages import WireLeg, encode
from omni_core.orchestrator.requests.admission import Admission
from omni_core.outputs import Finished, Output
from omni_core.request import Plan
from omni_core.sampling import SamplingParams

Version = int | str
Rank = tuple[int, int]
"""The priority, and then the order of arrival."""


class Status(enum.IntEnum):
    """Where a request is. One with several samples has the highest status among them."""

    DONE = enum.auto()
    PREPARING = enum.auto()
    """The frontend is decoding and tokenizing it, or the next segment of its text."""
    QUEUED = enum.auto()
    RETRYING = enum.auto()
    """Its worker died before it had any output, and it waits for one more attempt."""
    RUNNING = enum.auto()


@dataclass(frozen=True)
class AdmissionPolicy:
    """How a request is admitted to the workers. By default it waits for as long as it takes."""

    live: bool = False
    """Whether its audio is played as it arrives, so that other requests must leave time for it."""
    refusable: bool = False
    """Whether it fails with `OverloadedError` after `max_queue_wait`."""
    continuation: bool = False
    """Whether it continues audio that is playing. It then does not wait for other live streams."""
    prefill_only: bool = False
    """Whether it only fills the caches with its prompt, for a request that is expected. It has no output,
    is no load, and never waits: unless the workers have room to spare, it ends as aborted."""
    speed: float = 1.0
    """How many seconds of the model's audio its client plays each second. At least 1."""

    @property
    def loads_frontends(self) -> bool:
        """Whether it begins a server's reply, and so counts as the frontends' load."""
        return (self.live or self.refusable) and not self.continuation


DEFAULT_POLICY = AdmissionPolicy()


class StreamState:
    """One plan on its way through the stages: a sample of a request, or one segment of that sample."""

    def __init__(self, plan: Plan, rank: Rank, policy: AdmissionPolicy, version: Version) -> None:
        self.status = Status.QUEUED
        self.rank, self.policy = rank, policy
        self.stages = tuple(leg.stage for leg in plan.legs)
        self.legs = [
            WireLeg(leg.stage, _encoded(leg.input), _for_worker(leg.sampling), leg.output, worker=-1)
            for leg in plan.legs
        ]
        """The encoded legs, kept for a retry until the first output."""
        self.lora: AdapterUse | None = None
        """The version of its adapter at its submission, or at its first segment's."""
        self.cache_salt = plan.cache_salt
        self.is_first_segment = True
        self.has_more = False
        """Whether another segment follows it, submitted or not."""
        self.is_ahead = False
        """Whether an earlier segment is still being read."""
        self.aborted = False
        self.error: OmniError | None = None
        self.version = self.first_version = version
        """The weights' version when it was dispatched, and when its first segment was."""

        self.id = -1
        """The id that the workers know it by. Each attempt gets a new one."""
        self.route: dict[str, int] = {}
        self.dispatched: float | None = None
        self.unfinished: set[str] = set()
        self.ends: dict[str, tuple[float, Finished]] = {}
        self.admissions: list[Admission] = []
        """The admission controls of the workers that count it as load."""
        self.suspect_of: int | None = None
        """The worker that died while it ran."""
        self.loss: OmniError | None = None
        """The error for a lost chunk, raised unless the sender turns out to have died."""

        self.is_buffering = False
        """Whether its audio is held back until there is enough to play without a gap."""
        self.cushion_samples = 0
        """How much of its audio is held back at first."""
        self.released_at = 0.0
        """When `items` last ceased to be empty."""
        self.withheld: list[tuple[str, Output, Version]] = []
        self.items: deque[tuple[str, Output, Version]] = deque()
        self.unread: Counter[str] = Counter()
        self.owed: Counter[str] = Counter()
        """Chunks that have been read, and whose credits their stage has not been sent yet. Below 0, credits
        that it was sent before their chunks were read."""
        self.queued_seconds = self.age = self.stalled = self.since_loss = 0.0
        self.loop = asyncio.get_running_loop()
        self.arrived = asyncio.Event()
        self.forward: Callable[[list[StreamState]], None] | None = None
        """For a reader in another process: what is called in place of setting `arrived`."""

    @property
    def ended(self) -> bool:
        """Whether all its output has arrived. It is then `PREPARING` until a next segment is submitted."""
        return self.status <= Status.PREPARING

    def needs(self, stages: Collection[str]) -> bool:
        return bool(stages) and any(stage in stages for stage in self.unfinished or self.stages)

    def depends_on(self) -> set[int]:
        """The workers of its unfinished stages, and of those before, whose chunks may be on their way."""
        pairs = zip(self.stages, (*self.stages[1:], ""), strict=True)
        return {self.route[stage] for stage, after in pairs if {stage, after} & self.unfinished}

    def stop_counting(self) -> None:
        for admission in self.admissions:
            admission.leave(self)
        self.admissions, self.is_buffering = [], False


@dataclass(eq=False)
class RequestState:
    """One request, from its arrival."""

    id: str | None
    rank: Rank
    samples: list[deque[StreamState]] = field(default_factory=list)
    """Each sample's stream, or its open segments in order. Empty until the request is submitted."""
    aborted: bool = False
    aborted_stages: set[str] = field(default_factory=set)
    """Stages whose requests were all aborted before it was known whether this one needs them."""
    ticket: Future[None] | None = None
    """A future that is done once the request may be prepared."""

    @property
    def streams(self) -> list[StreamState]:
        # Each is copied in one step, so that a reader needs no lock.
        return [stream for segments in self.samples for stream in tuple(segments)]

    @property
    def status(self) -> Status:
        unsubmitted = Status.DONE if self.aborted else Status.PREPARING
        return max((stream.status for stream in self.streams), default=unsubmitted)


def wake(streams: Iterable[StreamState]) -> None:
    """Wake the streams' readers, with one call into each event loop and each frontend."""
    by_frontend: defaultdict[Callable[[list[StreamState]], None], list[StreamState]] = defaultdict(list)
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
    for stream in streams:
        if stream.forward:
            by_frontend[stream.forward].append(stream)
        else:
            by_loop[stream.loop].append(stream.arrived)
    for forward, own in by_frontend.items():
        forward(own)
    for loop, events in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


def _encoded(input: object) -> memoryview:
    """A frontend in another process has encoded the input already."""
    return input if isinstance(input, memoryview) else memoryview(encode(input))


def _for_worker(sampling: SamplingParams | None) -> SamplingParams:
    return msgspec.structs.replace(sampling or SamplingParams(), output_kind=None, extra_args=None)

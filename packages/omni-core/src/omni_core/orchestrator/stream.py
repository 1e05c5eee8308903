"""A caller's end of a request. Output arrives on the supervisor's thread and is read on an event loop."""

import asyncio
import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import msgspec

from omni_core.errors import OmniError
from omni_core.messages import WireLeg, encode
from omni_core.orchestrator.admission import Admission
from omni_core.outputs import Finished, Output
from omni_core.request import Plan
from omni_core.sampling import SamplingParams

if TYPE_CHECKING:
    from omni_core.orchestrator.streams import Streams

Version = int | str


@dataclass(frozen=True)
class Terms:
    """How a request is admitted. By default it waits for as long as it takes, and nobody hears it live."""

    live: bool = False
    """Whether its sound is played as it comes, so that other requests must leave time for it."""
    refusable: bool = False
    """Whether it fails with `OverloadedError` after `max_queue_wait`."""
    under_way: bool = False
    """Whether it goes on from sound that is playing. It then waits for no listener's sake."""


PATIENT = Terms()


class Stream:
    """One request's output, as (stage, item). Every stage on its way ends with one `Finished`.

    Reading an item gives its stage credit for another, so a caller that stops reading stops the work.
    A request that a pause or a sleep aborts gives what had arrived, and ends with `aborted` set.
    """

    def __init__(
        self, plan: Plan, rank: tuple[int, int], terms: Terms, table: "Streams", owner: object
    ) -> None:
        self.aborted = False
        self.weight_version = self.first_weight_version = table.version
        """Of the item read last, and of the request's start."""
        self.dispatched: float | None = None
        """When workers were first given it."""
        self.ends: dict[str, tuple[float, Finished]] = {}
        """By stage, with the time of its arrival: a reader may get to it much later."""
        # The rest is the table's.
        self.rank, self.terms = rank, terms
        self.stages = tuple(leg.stage for leg in plan.legs)
        self.legs = [
            WireLeg(leg.stage, encode(leg.input), _for_worker(leg.sampling), leg.output, worker=-1)
            for leg in plan.legs
        ]
        """Kept for a retry, until the request has begun to answer."""
        self.id = -1
        self.route: dict[str, int] = {}
        self.admissions: list[Admission] = []
        """Of the workers whose load it counts in."""
        self.is_held = False
        """Whether its sound is kept back until there is enough of it to play on."""
        self.suspect_of: int | None = None
        """The worker that died with it."""
        self.unfinished: set[str] = set()
        self.withheld: list[tuple[str, Output, Version]] = []
        self.items: deque[tuple[str, Output, Version]] = deque()
        self.unread: Counter[str] = Counter()
        self.waited = self.age = self.stalled = self.in_doubt = 0.0
        self.loss: OmniError | None = None
        """How it fails for a lost chunk, unless the sender turns out to have died."""
        self.error: OmniError | None = None
        self.ended = False
        self.loop = asyncio.get_running_loop()
        self.arrived = asyncio.Event()
        self._table = table
        self._owner = owner  # The engine must outlive its requests.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Output]:
        while True:
            ended = self.ended  # Read first: the last item is queued before this is set.
            try:
                stage, item, self.weight_version = self.items.popleft()
            except IndexError:
                if ended:
                    break
                # No deadline of its own: the table ends a stream that is late, or whose worker is.
                await self.arrived.wait()
                self.arrived.clear()
            else:
                if not isinstance(item, Finished):
                    # Not at once: the item would wait while the credit is sent.
                    self.loop.call_soon(self._table.read, self, stage)
                return stage, item
        if self.error:
            raise self.error
        raise StopAsyncIteration

    def expect_more(self) -> None:
        """Count the request as running until `follow` or `abort`, though this piece of it may end."""
        self._table.expect_more(self)

    def follow(self, plan: Plan, last: bool) -> "Stream | None":
        """Start the request's next piece in its place. None if the request was aborted."""
        terms = replace(self.terms, refusable=False, under_way=True)
        stream = Stream(plan, self.rank, terms, self._table, self._owner)
        return stream if self._table.follow(self, stream, last) else None

    def abort(self) -> None:
        """Stop the request in every stage, and drop what is unread. Any thread may call it, at any time."""
        self._table.abort(self)

    def needs(self, stages: Collection[str]) -> bool:
        return bool(stages) and any(stage in stages for stage in self.unfinished or self.stages)

    def depends_on(self) -> set[int]:
        """The workers of its unfinished stages, and of those before, whose chunks may be on their way."""
        pairs = zip(self.stages, (*self.stages[1:], ""), strict=True)
        return {self.route[stage] for stage, after in pairs if {stage, after} & self.unfinished}

    def stop_counting(self) -> None:
        """As load on its workers."""
        for admission in self.admissions:
            admission.leave(self)
        self.admissions, self.is_held = [], False


def _for_worker(sampling: SamplingParams | None) -> SamplingParams:
    return msgspec.structs.replace(sampling or SamplingParams(), output_kind=None, extra_args=None)


def wake(streams: Iterable[Stream]) -> None:
    """One call into each event loop, however many of its streams have news."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
    for stream in streams:
        by_loop[stream.loop].append(stream.arrived)
    for loop, events in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()

"""The callers' ends of requests. Output arrives on the supervisor's thread and is read on an event loop."""

import asyncio
import contextlib
import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import msgspec

from omni_core.errors import ListenerStalledError, OmniError
from omni_core.messages import Abort, Add, Failure, Mailbox, Read, Report, WireLeg, encode
from omni_core.outputs import Finished, Output
from omni_core.request import Plan
from omni_core.sampling import SamplingParams


class Stream:
    """One request's output, as (stage, item). Every stage on its way ends with one `Finished`.

    Reading an item gives its stage credit for another, so a caller that stops reading stops the work.
    """

    def __init__(self, id: int, table: "Streams", stages: list[str], owner: object) -> None:
        self.id = id
        self.aborted = False
        self.unfinished = set(stages)
        self.unread: Counter[str] = Counter()
        self.stalled_since: float | None = None
        self.items: deque[tuple[str, Output]] = deque()
        self.error: OmniError | None = None
        self.ended = False
        self.loop = asyncio.get_running_loop()
        self.arrived = asyncio.Event()
        self._table = table
        self._owner = owner  # The engine must outlive its requests.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Output]:
        while not self.aborted:
            ended = self.ended  # Read first: the last item is queued before this is set.
            if self.items:
                stage, item = self.items.popleft()
                if not isinstance(item, Finished):
                    self._table.read(self, stage)
                return stage, item
            if ended:
                if self.error:
                    raise self.error
                break
            # No deadline of its own: the supervisor ends every stream if a worker dies or sticks.
            await self.arrived.wait()
            self.arrived.clear()
        raise StopAsyncIteration

    def abort(self) -> None:
        """Stop the request in every stage. Any thread may call this, at any time."""
        self._table.abort(self)


class Streams:
    def __init__(
        self,
        mailbox: Mailbox,
        hosts: Mapping[str, int],
        windows: Mapping[str, int],
        clock: Callable[[], float],
    ) -> None:
        self._mailbox, self._hosts, self._windows, self._clock = mailbox, hosts, windows, clock
        self._open: dict[int, Stream] = {}
        self._ids = itertools.count()
        self._error: OmniError | None = None
        # Reentrant, since a finalizer may abort a stream in the middle of anything.
        self._lock = threading.RLock()

    def submit(self, plan: Plan, priority: int, owner: object) -> Stream:
        inputs = [encode(leg.input) for leg in plan.legs]
        samplings = [
            msgspec.structs.replace(leg.sampling or SamplingParams(), output_kind=None, extra_args=None)
            for leg in plan.legs
        ]
        with self._lock:  # Workers must hear of requests in the order of their ids.
            if self._error:
                raise type(self._error)(str(self._error))
            stream = Stream(next(self._ids), self, [leg.stage for leg in plan.legs], owner)
            self._open[stream.id] = stream
            for worker in {self._hosts[leg.stage] for leg in plan.legs}:
                legs = [
                    WireLeg(
                        leg.stage, data if self._hosts[leg.stage] == worker else b"", sampling, leg.output
                    )
                    for leg, data, sampling in zip(plan.legs, inputs, samplings, strict=True)
                ]
                self._mailbox.send(worker, Add(stream.id, priority, legs))
        return stream

    def deliver(self, report: Report) -> None:
        touched = set()
        with self._lock:
            for request, stage, item in report.items:
                if (stream := self._open.get(request)) is None:
                    continue
                touched.add(stream)
                if isinstance(item, Failure):
                    self._end(stream, item.error())
                    continue
                stream.items.append((stage, item))
                if isinstance(item, Finished):
                    stream.unfinished.discard(stage)
                    if not stream.unfinished:
                        self._end(stream)
                else:
                    stream.unread[stage] += 1
                    if stream.unread[stage] >= self._windows[stage] and stream.stalled_since is None:
                        stream.stalled_since = self._clock()
        _wake(touched)

    def read(self, stream: Stream, stage: str) -> None:
        with self._lock:
            stream.unread[stage] -= 1
            full = any(count >= self._windows[name] for name, count in stream.unread.items())
            stream.stalled_since = self._clock() if full else None
            if not stream.ended and stage in stream.unfinished:
                self._mailbox.send(self._hosts[stage], Read(stream.id, stage, 1))

    def abort(self, stream: Stream) -> None:
        with self._lock:
            if stream.ended and not stream.items:
                return
            stream.aborted = True
            self._end(stream)
        _wake([stream])

    def drop_stalled(self, timeout: float) -> None:
        with self._lock:
            limit = self._clock() - timeout
            stalled = [
                s
                for s in list(self._open.values())
                if s.stalled_since is not None and s.stalled_since < limit
            ]
            for stream in stalled:
                message = f"The request was aborted: its output lay unread for {timeout:g} s (stall_timeout)."
                self._end(stream, ListenerStalledError(message))
        _wake(stalled)

    def fail_all(self, error: OmniError) -> None:
        """End every request, now and from now on."""
        with self._lock:
            self._error = self._error or error
            streams = list(self._open.values())
            for stream in streams:
                self._end(stream, type(error)(str(error)))
        _wake(streams)

    def _end(self, stream: Stream, error: OmniError | None = None) -> None:
        if self._open.pop(stream.id, None):
            stream.error = error
            stream.ended = True
            for worker in {self._hosts[stage] for stage in stream.unfinished}:
                self._mailbox.send(worker, Abort(stream.id))


def _wake(streams: Iterable[Stream]) -> None:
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

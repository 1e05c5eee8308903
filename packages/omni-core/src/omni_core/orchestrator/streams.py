"""Every open request: those that wait, those the workers hold, and those retried after a worker's death."""

import contextlib
import itertools
import threading
import time
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from omni_core.deployment import Deployment
from omni_core.errors import (
    ListenerStalledError,
    OmniError,
    RequestTimeoutError,
    StageError,
    UnavailableError,
    WorkerDiedError,
)
from omni_core.mailbox import Mailbox
from omni_core.messages import Abort, Add, Failure, Read, Report
from omni_core.orchestrator.routes import Routes
from omni_core.orchestrator.stream import Stream, Version, wake
from omni_core.outputs import Finished
from omni_core.request import Plan
from omni_core.stage import UNBOUNDED

RANK = attrgetter("rank")
DOUBT_SECONDS = 2
"""How long after a chunk was lost the news of its sender's death may come."""
MAX_STRIKES = 3
"""After this many retries in a row have killed a worker, the fault may be its own, and no more are made."""


@dataclass(frozen=True)
class Gate:
    """What the lifecycle allows."""

    held: frozenset[str] = frozenset()
    """Requests for these stages wait."""
    frozen: frozenset[str] = frozenset()
    """Running requests for these stages stand still, and so do their deadlines."""
    closed: str = ""
    """Why a new request is refused."""
    unfit: str = ""
    """Why a request that is neither held nor frozen fails."""


class Streams:
    def __init__(
        self, mailbox: Mailbox, routes: Routes, windows: Mapping[str, int], deployment: Deployment
    ) -> None:
        self.version: Version = 0
        self.traced = False
        self._mailbox, self._routes, self._windows, self._deployment = mailbox, routes, windows, deployment
        self._gate = Gate()
        self._running: dict[int, Stream] = {}
        self._waiting: defaultdict[tuple[str, ...], list[Stream]] = defaultdict(list)
        """In order of rank, by their stages: those with the same stages are held up by the same things."""
        self._unfollowed: set[Stream] = set()
        """Pieces of requests that have more to come."""
        self._suspects: dict[Stream, None] = {}
        self._probe: Stream | None = None
        """The suspect that is running. It has the worker that died with it to itself."""
        self._proven: set[int] = set()
        self._strikes: Counter[int] = Counter()
        self._ids, self._arrivals = itertools.count(), itertools.count()
        self._error: OmniError | None = None
        self._news: set[Stream] = set()
        # Reentrant, since a finalizer may abort a stream in the middle of anything.
        self._lock = threading.RLock()

    def submit(self, plan: Plan, priority: int, owner: object, accepted: bool = False) -> Stream:
        stream = Stream(plan, (priority, next(self._arrivals)), self, owner)
        with self._changing():
            if self._error or not accepted:
                self.require_open()
            insort(self._waiting[stream.stages], stream, key=RANK)
        return stream

    def expect_more(self, stream: Stream) -> None:
        with self._lock:
            if not stream.aborted:
                self._unfollowed.add(stream)

    def follow(self, before: Stream, stream: Stream, last: bool) -> bool:
        """The gate is for new requests, so it lets the piece through unless its stages stand still."""
        with self._changing():
            if self._error:
                self.require_open()
            if before not in self._unfollowed:
                return False
            self._unfollowed.remove(before)
            if not last:
                self._unfollowed.add(stream)
            is_draining = self._needs(stream, self._gate.held) and not self._gate.frozen
            if is_draining and self._is_awaited(before) and (route := self._routes.choose(stream.stages, ())):
                self._dispatch(stream, route)
            else:
                insort(self._waiting[stream.stages], stream, key=RANK)
        return True

    def require_open(self) -> None:
        if self._error:
            raise type(self._error)(str(self._error))
        if self._gate.closed:
            raise UnavailableError(self._gate.closed)

    def deliver(self, report: Report) -> None:
        with self._changing():
            for request, stage, item in report.items:
                if (stream := self._running.get(request)) is None or stream.loss:
                    continue
                if isinstance(item, Failure):
                    if item.in_transit:
                        stream.loss, stream.in_doubt = item.error(), 0.0
                    else:
                        self._end(stream, item.error())
                    continue
                # Until a request has begun to answer it may be retried, which must repeat nothing.
                stream.withheld.append((stage, item, self.version))
                if not isinstance(item, Finished):
                    stream.unread[stage] += 1
                    stream.legs = []
                else:
                    stream.ends[stage] = time.monotonic(), item
                    stream.unfinished.remove(stage)
                    self._routes.load[stream.route[stage]] -= 1
                    if any(leg.stage == stage and leg.output for leg in stream.legs):
                        stream.legs = []
                if not stream.unfinished:
                    self._proven.update(stream.route.values())
                    self._end(stream)
                elif not stream.legs:
                    self._release(stream)

    def read(self, stream: Stream, stage: str) -> None:
        with self._lock:
            stream.unread[stage] -= 1
            stream.stalled = 0.0
            if stage in stream.unfinished:
                self._mailbox.send(stream.route[stage], Read(stream.id, stage, 1))

    def abort(self, stream: Stream) -> None:
        """The room that it leaves is given out at the next tick."""
        with self._lock:
            if stream.ended and not stream.items and stream not in self._unfollowed:
                return
            self._unfollowed.discard(stream)
            stream.aborted = True
            self._end(stream)
            stream.error = None
            stream.items.clear()
        wake([stream])

    def abort_all(self, stages: Collection[str]) -> None:
        with self._changing():
            for stream in {*self._open(), *self._unfollowed}:
                if self._needs(stream, stages):
                    self._unfollowed.discard(stream)
                    stream.aborted = True
                    self._end(stream)

    def busy(self, stages: Collection[str]) -> bool:
        """Whether a request that needs these stages is on its way to ending."""
        with self._lock:
            # One that waits may be waiting for one that is held: for its room, or for its retry.
            streams = [*self._running.values()] if self._gate.held else self._open()
            streams += filter(self._is_awaited, self._unfollowed)
            return any(
                self._needs(one, stages) and not self._needs(one, self._gate.frozen) for one in streams
            )

    def tick(self, seconds: float) -> None:
        stall, limit = self._deployment.stall_timeout, self._deployment.request_timeout
        with self._changing():
            for stream in list(self._unfollowed):
                stream.stalled += seconds * (stream.ended and not self._needs(stream, self._gate.frozen))
            for stream in list(self._running.values()):
                stream.in_doubt += seconds
                if stream.loss and stream.in_doubt > DOUBT_SECONDS:
                    self._end(stream, stream.loss)
                if self._needs(stream, self._gate.frozen):
                    continue
                stream.age += seconds
                if any(count >= self._windows[stage] for stage, count in stream.unread.items()):
                    stream.stalled += seconds
                if stream.stalled > stall:
                    message = (
                        f"The request was aborted: its output lay unread for {stall:g} s (stall_timeout)."
                    )
                    self._end(stream, ListenerStalledError(message))
                elif stream.age > limit:
                    message = f"The request was aborted after {limit:g} s (request_timeout)."
                    self._end(stream, RequestTimeoutError(message))

    def set_gate(self, gate: Gate) -> None:
        with self._changing():
            self._gate = gate
            self._fail_unfit()

    def open_worker(self, worker: int) -> None:
        with self._changing():
            self._routes.up.add(worker)
            self._routes.barred.pop(worker, None)

    def bar_worker(self, worker: int, why: str) -> None:
        with self._changing():
            self._routes.up.discard(worker)
            self._routes.barred[worker] = why
            self._fail_unfit()

    def trial(self, worker: int) -> tuple[bool, bool]:
        """Whether a worker has finished a request since its start, and whether a suspect has it."""
        with self._lock:
            return worker in self._proven, self._probe is not None and self._probe.suspect_of == worker

    def lose_worker(self, worker: int, cause: str) -> None:
        with self._changing():
            has_served, has_suspect = self.trial(worker)
            self._strikes[worker] = has_suspect * (1 if has_served else self._strikes[worker] + 1)
            self._routes.up.discard(worker)
            self._proven.discard(worker)
            for stream in list(self._running.values()):
                if worker not in _depends_on(stream):
                    continue
                if not stream.legs:
                    self._end(stream, WorkerDiedError(cause))
                elif stream.suspect_of is not None:
                    self._end(stream, StageError(f"{cause} It is the second death with this request."))
                else:
                    self._withdraw(stream)
                    stream.suspect_of, stream.withheld, stream.loss = worker, [], None
                    self._suspects[stream] = None
            if self._strikes[worker] >= MAX_STRIKES:
                for stream in [stream for stream in self._suspects if stream.suspect_of == worker]:
                    self._end(stream, WorkerDiedError(f"{cause} It has died too often to retry more."))

    def fail_all(self, error: OmniError) -> None:
        """End every request, now and from now on."""
        with self._changing():
            self._error = self._error or error
            for stream in self._open():
                self._end(stream, type(error)(str(error)))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            if self._suspects and not self._probe:
                self._retry()
            if self._waiting:
                self._admit()
            news, self._news = self._news, set()
        wake(news)

    def _retry(self) -> None:
        for stream in list(self._suspects):
            assert stream.suspect_of is not None
            if self._needs(stream, self._gate.held):
                continue
            if why := self._routes.barred.get(stream.suspect_of) or self._why_not(stream):
                self._end(stream, UnavailableError(why))
            elif route := self._routes.choose(stream.stages, (), stream.suspect_of):
                del self._suspects[stream]
                self._probe = stream
                self._dispatch(stream, route)
                for stage, worker in route.items():  # Others wait for it, so it must not wait for its reader.
                    self._mailbox.send(worker, Read(stream.id, stage, UNBOUNDED))
                return

    def _admit(self) -> None:
        trials = {stream.suspect_of for stream in (*self._suspects, self._probe) if stream}
        avoid = {worker for worker in trials if worker is not None}
        queues = [queue for stages, queue in self._waiting.items() if self._gate.held.isdisjoint(stages)]
        while queues := [queue for queue in queues if queue]:
            queue = min(queues, key=lambda queue: queue[0].rank)
            stream = queue[0]
            has_room = len(self._running) < self._deployment.max_num_requests
            if why := self._why_not(stream):
                self._end(stream, UnavailableError(why))
            elif has_room and (route := self._routes.choose(stream.stages, avoid)):
                self._dequeue(stream)
                self._dispatch(stream, route)
            else:
                queues.remove(queue)

    def _is_awaited(self, piece: Stream) -> bool:
        """Whether its successor is due. Nobody waits for a listener that has stopped reading."""
        return piece.ended and not piece.error and piece.stalled <= self._deployment.stall_timeout

    def _why_not(self, stream: Stream) -> str:
        return self._gate.unfit or self._routes.hopeless(stream.stages)

    def _fail_unfit(self) -> None:
        for stream in list(self._running.values()):
            reasons = [self._gate.unfit, *(self._routes.barred.get(at) for at in _depends_on(stream))]
            if (why := next(filter(None, reasons), "")) and not self._needs(stream, self._gate.frozen):
                self._end(stream, UnavailableError(why))

    def _dispatch(self, stream: Stream, route: dict[str, int]) -> None:
        # Ids are given here, because workers must hear of requests in the order of their ids.
        stream.id, stream.route, stream.unfinished = next(self._ids), route, set(route)
        stream.weight_version = stream.first_weight_version = self.version
        stream.dispatched, stream.ends = stream.dispatched or time.monotonic(), {}
        self._running[stream.id] = stream
        self._routes.take(route)
        for worker in set(route.values()):
            legs = [
                msgspec.structs.replace(leg, worker=at, input=leg.input if at == worker else b"")
                for leg, at in zip(stream.legs, route.values(), strict=True)
            ]
            self._mailbox.send(worker, Add(stream.id, stream.rank[0], legs, self.traced))

    def _open(self) -> list[Stream]:
        return [*self._running.values(), *self._suspects, *itertools.chain(*self._waiting.values())]

    def _needs(self, stream: Stream, stages: Collection[str]) -> bool:
        return any(stage in stages for stage in stream.unfinished or stream.stages)

    def _release(self, stream: Stream) -> None:
        stream.items.extend(stream.withheld)
        stream.withheld.clear()
        self._news.add(stream)

    def _dequeue(self, stream: Stream) -> None:
        queue = self._waiting.get(stream.stages, [])
        at = bisect_left(queue, stream.rank, key=RANK)
        if queue[at : at + 1] == [stream]:
            del queue[at]
            if not queue:
                del self._waiting[stream.stages]

    def _withdraw(self, stream: Stream) -> None:
        """Take a request back from the workers."""
        del self._running[stream.id]
        workers = [stream.route[stage] for stage in stream.unfinished]
        self._routes.load.subtract(workers)
        for worker in set(workers):
            self._mailbox.send(worker, Abort(stream.id))
        stream.unfinished = set()

    def _end(self, stream: Stream, error: OmniError | None = None) -> None:
        if stream.ended:
            return
        if stream.id in self._running:
            self._withdraw(stream)
        self._dequeue(stream)
        self._suspects.pop(stream, None)
        if self._probe is stream:
            self._probe = None
        self._release(stream)
        stream.legs, stream.error = [], error
        stream.ended = True


def _depends_on(stream: Stream) -> set[int]:
    """The workers of its unfinished stages, and of those before them, whose chunks may be on their way."""
    pairs = zip(stream.stages, (*stream.stages[1:], ""), strict=True)
    return {stream.route[stage] for stage, after in pairs if {stage, after} & stream.unfinished}

"""Every open request: those that wait, those the workers hold, and those retried after a worker's death."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from omni_core.deployment import Deployment
from omni_core.errors import (
    ListenerStalledError,
    OmniError,
    OverloadedError,
    RequestTimeoutError,
    StageError,
    UnavailableError,
    WorkerDiedError,
)
from omni_core.mailbox import Mailbox
from omni_core.messages import Abort, Add, Failure, Read, Report
from omni_core.orchestrator.admission import CUSHION_SECONDS
from omni_core.orchestrator.routes import Routes
from omni_core.orchestrator.stream import PATIENT, Stream, Terms, Version, wake
from omni_core.orchestrator.trials import Trials
from omni_core.orchestrator.waiting import Waiting
from omni_core.outputs import Audio, Finished, Output
from omni_core.request import Plan
from omni_core.stage import UNBOUNDED

DOUBT_SECONDS = 2
"""How long after a chunk was lost the news of its sender's death may come."""
PLACE_SECONDS = 1
"""How long a piece that has ended keeps its place for the next one."""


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
        self._sample_rate = 1
        self._mailbox, self._routes, self._windows, self._deployment = mailbox, routes, windows, deployment
        self._gate = Gate()
        self._running: dict[int, Stream] = {}
        self._waiting, self._trials = Waiting(), Trials()
        self._unfollowed: set[Stream] = set()
        """Pieces of requests that have more to come."""
        self._last_abort: dict[str, float] = {}
        """By stage: when all its requests were aborted."""
        self._ids, self._arrivals = itertools.count(), itertools.count()
        self._error: OmniError | None = None
        self._news: set[Stream] = set()
        # Reentrant, since a finalizer may abort a stream in the middle of anything.
        self._lock = threading.RLock()

    def calibrate(self, sample_rate: int, batches: Mapping[int, int]) -> None:
        """`batches` has the largest batch of each worker that has one."""
        self._sample_rate = sample_rate
        self._routes.batch.update(batches)

    def submit(
        self,
        plan: Plan,
        priority: int,
        owner: object,
        accepted: bool = False,
        terms: Terms = PATIENT,
        arrival: float = math.inf,
    ) -> Stream:
        stream = Stream(plan, (priority, next(self._arrivals)), terms, self, owner)
        with self._changing():
            if self._error or not accepted:
                self.require_open()
            if stream.needs([stage for stage, when in self._last_abort.items() if when > arrival]):
                self._abort(stream)
            else:
                self._waiting.add(stream)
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
            if before.ended:
                before.stop_counting()
            if not last:
                self._unfollowed.add(stream)
            is_draining = stream.needs(self._gate.held) and not self._gate.frozen
            if is_draining and self._is_awaited(before) and (route := self._routes.choose(stream.stages, ())):
                self._dispatch(stream, route)
            else:
                self._waiting.add(stream)
        return True

    def require_open(self) -> None:
        if self._error:
            raise type(self._error)(str(self._error))
        if self._gate.closed:
            raise UnavailableError(self._gate.closed)

    def deliver(self, report: Report) -> None:
        now = time.monotonic()
        with self._changing():
            for request, stage, item in report.items:
                if (stream := self._running.get(request)) is None or stream.loss:
                    continue
                if not isinstance(item, Failure):
                    self._take(stream, stage, item, now)
                elif item.in_transit:
                    stream.loss, stream.in_doubt = item.error(), 0.0
                else:
                    self._end(stream, item.error())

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
            self._abort(stream)
            stream.error = None
            stream.items.clear()
        wake([stream])

    def abort_all(self, stages: Collection[str]) -> None:
        with self._changing():
            self._last_abort |= dict.fromkeys(stages, time.monotonic())
            for stream in {*self._open(), *self._unfollowed}:
                if stream.needs(stages):
                    self._abort(stream)

    def busy(self, stages: Collection[str]) -> bool:
        """Whether a request that needs these stages is on its way to ending."""
        with self._lock:
            # One that waits may be waiting for one that is held: for its room, or for its retry.
            streams = [*self._running.values()] if self._gate.held else self._open()
            streams += filter(self._is_awaited, self._unfollowed)
            return any(one.needs(stages) and not one.needs(self._gate.frozen) for one in streams)

    def tick(self, seconds: float) -> None:
        with self._changing():
            for piece in list(self._unfollowed):
                piece.stalled += seconds * (piece.ended and not piece.needs(self._gate.frozen))
                if piece.ended and piece.stalled > PLACE_SECONDS:
                    piece.stop_counting()
            for stream in list(self._running.values()):
                self._age(stream, seconds)
            self._admit()
            limit = self._deployment.max_queue_wait
            for stream in [one for one in self._waiting if one.terms.refusable]:
                # A pause and a restart are no overload, and have deadlines of their own.
                has_workers = self._routes.choose(stream.stages, self._trials.reserved)
                stream.waited += seconds if has_workers and not stream.needs(self._gate.held) else 0
                if stream.waited > limit:
                    message = f"The server had no room for {limit:g} s (--max-queue-wait). Try again shortly."
                    self._end(stream, OverloadedError(message))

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
            return self._trials.standing(worker)

    def lose_worker(self, worker: int, cause: str) -> None:
        with self._changing():
            is_struck_out = self._trials.died(worker)
            self._routes.up.discard(worker)
            for stream in list(self._running.values()):
                if worker not in stream.depends_on():
                    continue
                if not stream.legs:
                    self._end(stream, WorkerDiedError(cause))
                elif stream.suspect_of is not None:
                    self._end(stream, StageError(f"{cause} It is the second death with this request."))
                else:
                    self._withdraw(stream)
                    stream.stop_counting()
                    stream.suspect_of, stream.withheld, stream.loss = worker, [], None
                    self._trials.suspects[stream] = None
            if is_struck_out:
                for stream in [stream for stream in self._trials.suspects if stream.suspect_of == worker]:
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
            if self._trials.suspects and not self._trials.probe:
                self._retry()
            if self._waiting:
                self._admit()
            news, self._news = self._news, set()
        wake(news)

    def _retry(self) -> None:
        for stream in list(self._trials.suspects):
            assert stream.suspect_of is not None
            if stream.needs(self._gate.held):
                continue
            if why := self._routes.barred.get(stream.suspect_of) or self._why_not(stream):
                self._end(stream, UnavailableError(why))
            elif route := self._routes.choose(stream.stages, (), stream.suspect_of):
                del self._trials.suspects[stream]
                self._trials.probe = stream
                self._dispatch(stream, route)
                for stage, worker in route.items():  # Others wait for it, so it must not wait for its reader.
                    self._mailbox.send(worker, Read(stream.id, stage, UNBOUNDED))
                return

    def _admit(self) -> None:
        avoid = self._trials.reserved
        for stream in self._waiting.offer():
            if stream.needs(self._gate.held):
                continue
            if why := self._why_not(stream):
                self._end(stream, UnavailableError(why))
            elif len(self._running) < self._deployment.max_num_requests:
                crowded = self._routes.crowded(stream.stages, stream.terms)
                if route := self._routes.choose(stream.stages, avoid | crowded):
                    self._waiting.discard(stream)
                    self._dispatch(stream, route)
                else:
                    avoid |= crowded  # Or requests for other stages could keep it out for ever.

    def _take(self, stream: Stream, stage: str, item: Output, now: float) -> None:
        # Until a request has begun to answer it may be retried, which must repeat nothing.
        stream.withheld.append((stage, item, self.version))
        if isinstance(item, Finished):
            stream.ends[stage] = now, item
            stream.unfinished.remove(stage)
            self._routes.load[stream.route[stage]] -= 1
            if any(leg.stage == stage and leg.output for leg in stream.legs):
                stream.legs = []
        else:
            stream.unread[stage] += 1
            stream.legs = []
            if isinstance(item, Audio):
                for admission in stream.admissions:
                    stream.is_held = admission.made(stream, len(item.samples) / self._sample_rate, now)
        has_more_sound = stream.stages[-1] in stream.unfinished or stream in self._unfollowed
        # With a stage's credits used up, the sound that it is held for might never come.
        if not has_more_sound or (stream.is_held and self._is_unread(stream)):
            stream.is_held = False
            for admission in stream.admissions:
                admission.release(stream, has_more_sound)
        if not stream.unfinished:
            self._trials.proven.update(stream.route.values())
            self._end(stream)
        elif not (stream.legs or stream.is_held):
            self._release(stream)

    def _age(self, stream: Stream, seconds: float) -> None:
        """Move a running request's clocks on, and end it if one has run out."""
        stall, limit = self._deployment.stall_timeout, self._deployment.request_timeout
        is_frozen = stream.needs(self._gate.frozen)
        is_unread = self._is_unread(stream)
        for admission in stream.admissions:
            admission.set_idle(stream, is_frozen or is_unread)
        stream.in_doubt += seconds
        if not is_frozen:
            stream.age += seconds
            stream.stalled += seconds * is_unread
        if stream.loss and stream.in_doubt > DOUBT_SECONDS:
            self._end(stream, stream.loss)
        elif stream.stalled > stall:
            message = f"The request was aborted: its output lay unread for {stall:g} s (stall_timeout)."
            self._end(stream, ListenerStalledError(message))
        elif stream.age > limit:
            message = f"The request was aborted after {limit:g} s (request_timeout)."
            self._end(stream, RequestTimeoutError(message))

    def _is_unread(self, stream: Stream) -> bool:
        """Whether a stage has run out of credit towards the caller."""
        return any(count >= self._windows[stage] for stage, count in stream.unread.items())

    def _is_awaited(self, piece: Stream) -> bool:
        """Whether its successor is due. Nobody waits for a listener that has stopped reading."""
        return piece.ended and not piece.error and piece.stalled <= self._deployment.stall_timeout

    def _why_not(self, stream: Stream) -> str:
        return self._gate.unfit or self._routes.hopeless(stream.stages)

    def _fail_unfit(self) -> None:
        for stream in list(self._running.values()):
            reasons = [self._gate.unfit, *(self._routes.barred.get(at) for at in stream.depends_on())]
            if (why := next(filter(None, reasons), "")) and not stream.needs(self._gate.frozen):
                self._end(stream, UnavailableError(why))

    def _dispatch(self, stream: Stream, route: dict[str, int]) -> None:
        # Ids are given here, because workers must hear of requests in the order of their ids.
        stream.id, stream.route, stream.unfinished = next(self._ids), route, set(route)
        stream.weight_version = stream.first_weight_version = self.version
        stream.dispatched, stream.ends = stream.dispatched or time.monotonic(), {}
        self._running[stream.id] = stream
        live, under_way = stream.terms.live, stream.terms.under_way
        stream.admissions = self._routes.take(route)
        gives_way = not (under_way or all(admission.is_prompt(live) for admission in stream.admissions))
        for admission in stream.admissions:
            admission.enter(stream, live, is_held=live and gives_way, has_lead=under_way)
        for worker in set(route.values()):
            legs = [
                msgspec.structs.replace(leg, worker=at, input=leg.input if at == worker else b"")
                for leg, at in zip(stream.legs, route.values(), strict=True)
            ]
            add = Add(stream.id, stream.rank[0], legs, self.traced, CUSHION_SECONDS * gives_way)
            self._mailbox.send(worker, add)

    def _open(self) -> list[Stream]:
        return [*self._running.values(), *self._trials.suspects, *self._waiting]

    def _release(self, stream: Stream) -> None:
        stream.items.extend(stream.withheld)
        stream.withheld.clear()
        self._news.add(stream)

    def _withdraw(self, stream: Stream) -> None:
        """Take a request back from the workers."""
        del self._running[stream.id]
        workers = [stream.route[stage] for stage in stream.unfinished]
        self._routes.load.subtract(workers)
        for worker in set(workers):
            self._mailbox.send(worker, Abort(stream.id))
        stream.unfinished = set()

    def _abort(self, stream: Stream) -> None:
        self._unfollowed.discard(stream)
        stream.aborted = True
        stream.stop_counting()
        self._end(stream)

    def _end(self, stream: Stream, error: OmniError | None = None) -> None:
        if stream.ended:
            return
        if stream.id in self._running:
            self._withdraw(stream)
        if error or stream not in self._unfollowed:
            stream.stop_counting()
        self._waiting.discard(stream)
        self._trials.discard(stream)
        self._release(stream)
        stream.legs, stream.error = [], error
        stream.ended = True

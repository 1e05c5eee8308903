"""The request table: it owns every request from its arrival until its end."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future

from omni_core.deployment import Deployment
from omni_core.errors import (
    InvalidRequestError,
    OmniError,
    OverloadedError,
    StageError,
    UnavailableError,
    WorkerDiedError,
)
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import ORCHESTRATOR, Failure, Report, StayAwake
from omni_core.orchestrator.requests.adapters import AdapterRegistry, AdapterVersion
from omni_core.orchestrator.requests.balancer import Balancer
from omni_core.orchestrator.requests.gate import Gate
from omni_core.orchestrator.requests.lookahead import Lookahead, segment_after
from omni_core.orchestrator.requests.prefills import prefill_route
from omni_core.orchestrator.requests.queue import RequestQueue
from omni_core.orchestrator.requests.retries import Retries
from omni_core.orchestrator.requests.running import Running
from omni_core.orchestrator.requests.state import (
    AdmissionPolicy,
    RequestState,
    Status,
    StreamState,
    Version,
    wake,
)
from omni_core.outputs import Output
from omni_core.request import Plan


class RequestTable:
    def __init__(
        self, mailbox: Mailbox, balancer: Balancer, windows: Mapping[str, int], deployment: Deployment
    ) -> None:
        self.version: Version = 0
        self.traced = False
        self.adapters = AdapterRegistry()
        self._mailbox, self._balancer, self._deployment = mailbox, balancer, deployment
        self._gate = Gate()
        self._by_id: dict[str, RequestState] = {}
        self._unsubmitted: set[RequestState] = set()
        self._idle_seconds = 0.0
        """Seconds since a stream was last open, or the gate last changed."""
        self._queue, self._retries = RequestQueue(deployment.max_num_requests), Retries()
        self._running = Running(mailbox, balancer, windows, deployment)
        self._lookahead = Lookahead(balancer, deployment.stall_timeout)
        self._arrivals = itertools.count()
        self._error: OmniError | None = None
        self._to_wake: set[StreamState] = set()
        # Reentrant, since a finalizer may abort a request in the middle of anything.
        self._lock = threading.RLock()

    def calibrate(self, sample_rate: int, batches: Mapping[int, int]) -> None:
        """Set what is known once the workers have loaded. `batches` has their largest batch sizes."""
        self._running.sample_rate = sample_rate
        for worker, batch in batches.items():
            self._balancer.admissions[worker].batch = batch

    def open(self, request_id: str | None, priority: int) -> RequestState:
        with self._lock:
            if request_id in self._by_id:
                message = f"A request with the id {request_id!r} is running already."
                raise InvalidRequestError(message, "request_id")
            self.require_open()
            request = RequestState(request_id, (priority, next(self._arrivals)))
            self._unsubmitted.add(request)
            if request_id is not None:
                self._by_id[request_id] = request
            return request

    def find(self, request_id: str) -> RequestState | None:
        return self._by_id.get(request_id)

    def counts(self) -> tuple[int, int]:
        """How many requests with an id have reached the workers, and how many have not."""
        requests = list(self._by_id.values())
        started = sum(
            any(one.dispatched or not one.is_first_segment for one in request.streams) for request in requests
        )
        return started, len(requests) - started

    def ask_to_prepare(self, request: RequestState) -> Future[None]:
        with self._lock:
            ticket = self._queue.ask_to_prepare(request)
            if request.aborted or self._error:
                self._queue.release(request)
            return ticket

    def release_slot(self, request: RequestState) -> None:
        with self._lock:
            self._queue.release(request)

    def submit(
        self, request: RequestState, plans: Sequence[Plan], policy: AdmissionPolicy, has_more: bool
    ) -> list[StreamState]:
        """Queue a stream for each plan. If the gate has closed since `open`, they wait until it opens."""
        assert not request.samples, "A request's samples are submitted together."
        priority = request.rank[0]
        streams = [
            StreamState(plan, (priority, next(self._arrivals)), policy, self.version) for plan in plans
        ]
        with self._changing():
            self.require_alive()
            for stream, plan in zip(streams, plans, strict=True):
                stream.lora = self.adapters.use(plan.lora, stream.stages) if plan.lora else None
            request.samples = [deque([stream]) for stream in streams]
            self._unsubmitted.discard(request)
            for stream, segments in zip(streams, request.samples, strict=True):
                if has_more:
                    self._lookahead.begin(segments)
                if request.aborted or stream.needs(request.aborted_stages):
                    self._abort(stream)
                elif policy.prefill_only:
                    self._prefill(stream)
                else:
                    self._queue.add(stream)
        return streams

    def submit_segment(self, request: RequestState, sample: int, plan: Plan, has_more: bool) -> StreamState:
        """Add a long text's next segment to those that are ahead of its reader."""
        segments = request.samples[sample]
        before = segments[-1]
        stream = segment_after(before, plan, has_more, self.version)
        with self._changing():
            self.require_alive()
            if before is not segments[-1] or not before.has_more:
                self._abort(stream)
            else:
                self._lookahead.add(segments, stream)
                self._advance(segments[0])
        return stream

    def rouse_workers(self, seconds: float) -> bool:
        """If no request is running, have the workers poll for one. Returns whether they were told to."""
        with self._lock:
            for worker in () if self._running else self._balancer.up:
                self._mailbox.send(worker, StayAwake(seconds))
            return not self._running

    def await_output(self, seconds: float) -> None:
        """If only one request is running, have the thread that takes the workers' reports poll for them."""
        if len(self._running) == 1:
            self._mailbox.send(ORCHESTRATOR, StayAwake(seconds))

    def require_alive(self) -> None:
        if self._error:
            raise type(self._error)(str(self._error))

    def require_open(self) -> None:
        self.require_alive()
        if self._gate.reject_reason:
            raise UnavailableError(self._gate.reject_reason)

    def deliver(self, report: Report) -> None:
        now = time.monotonic()
        with self._changing():
            for request, stage, item in report.items:
                if (stream := self._running.by_id.get(request)) is None or stream.loss:
                    continue
                if not isinstance(item, Failure):
                    self._take(stream, stage, item, now)
                elif item.in_transit:
                    stream.loss, stream.since_loss = item.error(), 0.0
                else:
                    self._end(stream, item.error())

    def read(self, stream: StreamState, stage: str) -> None:
        with self._lock:
            self._running.read(stream, stage)
            is_read_out = stream.has_more and stream.ended and not stream.unread.total()
        if is_read_out:
            with self._changing():
                self._advance(stream)

    def encoded(self, stream: StreamState, samples: int, seconds: float) -> None:
        """A frontend took `seconds` to get a chunk ready to send."""
        with self._lock:
            playing = samples / self._running.sample_rate / stream.policy.speed
            self._balancer.frontends.encoded(stream, playing, seconds, time.monotonic())

    def keep_alive(self, stream: StreamState) -> None:
        with self._lock:
            self._lookahead.head_of(stream).stalled = 0.0

    def abort(self, request: RequestState) -> None:
        """Abort a request and free its id. Its room in the workers is given out at the next tick."""
        with self._lock:
            if request.id is not None and self._by_id.get(request.id) is request:
                del self._by_id[request.id]
            self._abort_request(request)
            for stream in request.streams:
                self._balancer.frontends.leave(stream)
            streams = [
                one for one in request.streams if one.status is not Status.DONE or one.items or one.has_more
            ]
            for stream in streams:
                self._abort(stream)
                stream.error = None
                stream.items.clear()
        wake(streams)

    def abort_all(self, stages: Collection[str], undispatched: bool = False) -> None:
        """Abort what needs these stages and, with `undispatched`, all else that no worker has yet."""
        with self._changing():
            for request in list(self._unsubmitted):
                request.aborted_stages.update(stages)
                if undispatched:
                    self._abort_request(request)
            for stream in [*self._open(), *self._lookahead.unfinished()]:
                if stream.needs(stages) or (undispatched and stream.status is Status.QUEUED):
                    self._abort(stream)

    def busy(self, stages: Collection[str]) -> bool:
        """Whether a request that may need these stages is still making progress."""
        with self._lock:
            gate = self._gate
            # Not for ever, since the event loop that prepares a request may have stopped.
            is_expected = not gate.queued_stages and self._idle_seconds <= self._deployment.stall_timeout
            if self._unsubmitted and is_expected:
                return True
            # A queued stream may be waiting for one that is kept in the queue: for its room, or its retry.
            streams = self._running.streams() if gate.queued_stages else self._open()
            streams += self._lookahead.awaited()
            streams = [one for one in streams if not one.policy.prefill_only]
            return any(one.needs(stages) and not one.needs(gate.paused_stages) for one in streams)

    def tick(self, seconds: float) -> None:
        with self._changing():
            is_idle = not (self._running or self._queue or self._retries.suspects)
            self._idle_seconds = (self._idle_seconds + seconds) * is_idle
            paused = self._gate.paused_stages
            for segment in self._lookahead.age(seconds, paused):
                self._drop(segment, self._running.stall_error())
            for stream in self._running.streams():
                if error := self._running.age(stream, seconds, stream.needs(paused)):
                    self._end(stream, error)
            self._balancer.frontends.tick(seconds, time.monotonic())
            self._admit()
            limit = self._deployment.max_queue_wait
            for stream in [one for one in self._queue if one.policy.refusable]:
                # A pause and a restart are no overload, and have deadlines of their own.
                has_workers = self._balancer.choose(stream.stages, self._retries.reserved)
                if has_workers and not stream.needs(self._gate.queued_stages):
                    stream.queued_seconds += seconds
                if stream.queued_seconds > limit:
                    message = f"The server had no room for {limit:g} s (--max-queue-wait). Try again shortly."
                    self._end(stream, OverloadedError(message))

    def set_gate(self, gate: Gate) -> None:
        with self._changing():
            self._gate, self._idle_seconds = gate, 0.0
            for stream in list(self._running.prefills):
                self._abort(stream)
            self._fail_unservable()

    def set_adapter(self, name: str, version: AdapterVersion | None) -> None:
        with self._lock:
            self.adapters.set(name, version)

    def release_adapters(self) -> list[int]:
        """Forget the adapters that were replaced or removed and that no request has. Gives their keys."""
        with self._lock:
            streams = [*self._open(), *self._lookahead.texts] if self.adapters.retired else []
            return self.adapters.release(stream.lora for stream in streams)

    def open_worker(self, worker: int) -> None:
        with self._changing():
            self._balancer.up.add(worker)
            self._balancer.barred.pop(worker, None)

    def bar_worker(self, worker: int, why: str) -> None:
        with self._changing():
            self._balancer.up.discard(worker)
            self._balancer.barred[worker] = why
            self._fail_unservable()

    def crash_history(self, worker: int) -> tuple[bool, bool]:
        """Whether a worker has finished a request since its start, and whether it is running a retry."""
        with self._lock:
            return self._retries.history(worker)

    def lose_worker(self, worker: int, cause: str) -> None:
        with self._changing():
            is_crash_loop = self._retries.died(worker)
            self._balancer.up.discard(worker)
            for stream in self._running.streams():
                if worker not in stream.depends_on():
                    continue
                if stream.policy.prefill_only:
                    self._abort(stream)
                elif not stream.legs:
                    self._end(stream, WorkerDiedError(cause))
                elif stream.suspect_of is not None:
                    self._end(stream, StageError(f"{cause} It is the second death with this request."))
                else:
                    self._running.withdraw(stream)
                    stream.stop_counting()
                    stream.suspect_of, stream.withheld, stream.loss = worker, [], None
                    stream.status, self._retries.suspects[stream] = Status.RETRYING, None
            if is_crash_loop:
                for stream in [stream for stream in self._retries.suspects if stream.suspect_of == worker]:
                    self._end(stream, WorkerDiedError(f"{cause} It has died too often to retry more."))

    def fail_all(self, error: OmniError) -> None:
        """End every request, now and from now on."""
        with self._changing():
            self._error = self._error or error
            for stream in [*self._open(), *self._lookahead.waiting]:
                self._end(stream, type(error)(str(error)))
            while self._unsubmitted:
                self._queue.release(self._unsubmitted.pop())

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            if self._retries.suspects and not self._retries.isolated:
                self._retry()
            if self._queue:
                self._admit()
            if self._lookahead.waiting:
                self._start_ahead()
            streams, self._to_wake = self._to_wake, set()
        wake(streams)

    def _retry(self) -> None:
        for stream in list(self._retries.suspects):
            assert stream.suspect_of is not None
            if stream.needs(self._gate.queued_stages):
                continue
            if why := self._balancer.barred.get(stream.suspect_of) or self._fail_reason(stream):
                self._end(stream, UnavailableError(why))
            elif route := self._balancer.choose(stream.stages, (), stream.suspect_of):
                del self._retries.suspects[stream]
                self._retries.isolated = stream
                self._dispatch(stream, route)
                self._running.lift_credit(stream)  # Others wait for it, so it must not wait for its reader.
                return

    def _admit(self) -> None:
        avoid = self._retries.reserved
        for stream in self._queue.offer():
            if stream.needs(self._gate.queued_stages):
                continue
            if why := self._fail_reason(stream):
                self._end(stream, UnavailableError(why))
            elif self._queue.has_room(len(self._running) - len(self._running.prefills)):
                crowded = self._balancer.crowded(stream.stages, stream.policy)
                if route := self._balancer.choose(stream.stages, avoid | crowded):
                    self._queue.discard(stream)
                    self._dispatch(stream, route)
                else:
                    avoid |= crowded  # Or requests for other stages could keep it out for ever.

    def _prefill(self, stream: StreamState) -> None:
        route = prefill_route(stream, len(self._running.prefills), self._gate, self._retries, self._balancer)
        if route and not self._queue:
            self._dispatch(stream, route)
        else:
            self._abort(stream)

    def _start_ahead(self) -> None:
        """Give segments that are ahead what no other request waits for, up to half of `max_num_requests`."""
        if self._queue or self._retries.reserved or self._gate.queued_stages or self._gate.fail_reason:
            return
        while self._queue.has_room(2 * len(self._running) + 1) and (started := self._lookahead.start_next()):
            self._dispatch(*started)

    def _advance(self, head: StreamState) -> None:
        """Move on from segments that have been read, and start or queue one that has not been started."""
        if waiting := self._lookahead.advance(head, self._gate):
            stream, route = waiting
            if route:
                self._dispatch(stream, route)
            else:
                self._queue.add(stream)

    def _take(self, stream: StreamState, stage: str, item: Output, now: float) -> None:
        # Until a request has begun to answer it may be retried, which must repeat nothing.
        stream.withheld.append((stage, item, self.version))
        self._running.arrived(stream, stage, item, now)
        if not stream.unfinished:
            self._retries.has_served.update(stream.route.values())
            self._end(stream)
        elif not (stream.legs or stream.is_buffering):
            self._release(stream)

    def _fail_reason(self, stream: StreamState) -> str:
        return self._gate.fail_reason or self._balancer.unavailable_reason(stream.stages)

    def _fail_unservable(self) -> None:
        for stream in self._running.streams():
            reasons = [self._gate.fail_reason, *(self._balancer.barred.get(at) for at in stream.depends_on())]
            if (why := next(filter(None, reasons), "")) and not stream.needs(self._gate.paused_stages):
                self._end(stream, UnavailableError(why))

    def _dispatch(self, stream: StreamState, route: dict[str, int]) -> None:
        stream.version, stream.dispatched = self.version, stream.dispatched or time.monotonic()
        if stream.is_first_segment:
            stream.first_version = self.version
        self._running.start(stream, route, self.traced)
        if stream.forward or stream.has_more or not stream.is_first_segment:
            self._to_wake.add(stream)  # For `Stream.started`.

    def _open(self) -> list[StreamState]:
        return [*self._running.streams(), *self._retries.suspects, *self._queue]

    def _release(self, stream: StreamState) -> None:
        if not stream.items:
            stream.released_at = time.monotonic()
        stream.items.extend(stream.withheld)
        stream.withheld.clear()
        self._to_wake.add(stream)

    def _abort_request(self, request: RequestState) -> None:
        request.aborted = True
        self._unsubmitted.discard(request)
        self._queue.release(request)

    def _abort(self, stream: StreamState) -> None:
        stream.aborted = True
        self._cut(stream)
        self._end(stream)
        self._to_wake.add(stream)

    def _drop(self, stream: StreamState, error: OmniError | None = None) -> None:
        """End a segment that nobody will hear, and free its output. Without an error, it is aborted."""
        stream.aborted, stream.error = not error, error
        self._cut(stream)
        self._end(stream, error)
        stream.items.clear()
        self._to_wake.add(stream)

    def _cut(self, stream: StreamState) -> None:
        """Make a stream the last of its sample."""
        for later in self._lookahead.cut(stream):
            self._drop(later)
        stream.stop_counting()
        if stream.ended:
            stream.status = Status.DONE

    def _end(self, stream: StreamState, error: OmniError | None = None) -> None:
        if stream.ended:
            return
        if stream.status is Status.RUNNING:
            self._running.withdraw(stream)
        if error:
            self._cut(stream)
        elif stream.is_ahead or not stream.has_more:
            stream.stop_counting()
        self._queue.discard(stream)
        self._retries.discard(stream)
        self._release(stream)
        stream.legs, stream.error = [], error
        stream.status = Status.PREPARING if self._lookahead.awaits_next(stream) else Status.DONE
        self._advance(stream)

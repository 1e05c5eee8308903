"""Requests of a frontend in another process. The table stays their owner, and the frontend mirrors them.

Nothing on a request's way in waits for an answer. So what the table would have raised, because the engine
fell asleep or died a moment ago, ends the request's streams instead.

Each process that must wake up adds to the time to first audio. So those on the way of a request that is alone
are roused while it is planned, and poll for a few milliseconds.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from omni_core.adapters import LoraInfo
from omni_core.errors import OmniError, UnavailableError
from omni_core.ipc.messages import View, encode
from omni_core.ipc.rpc import RpcPeer, WireError
from omni_core.ipc.shared_arrays import SharedArrays
from omni_core.orchestrator.requests.state import (
    DEFAULT_POLICY,
    AdmissionPolicy,
    RequestState,
    Status,
    StreamState,
    Version,
)
from omni_core.orchestrator.requests.table import RequestTable
from omni_core.outputs import Finished, Output
from omni_core.request import Plan

PLAN_SECONDS, FIRST_AUDIO_SECONDS = 0.002, 0.01
"""How long to poll for each. Where they take longer, a wake-up adds too little to matter."""


class EngineStatus(msgspec.Struct, array_like=True):
    """What a frontend needs to know of the lifecycle."""

    version: Version = 0
    weight_updates: int = 0
    """How often the weights have changed."""
    may_change: bool = False
    """Whether a request that comes now may have to wait, and then run on other weights."""
    reject_reason: str = ""
    loras: dict[str, LoraInfo] = {}


class StreamUpdate(msgspec.Struct, array_like=True):
    """A stream's new items, and its present state."""

    key: int
    status: Status
    items: list[tuple[str, Output, Version]] = []
    error: WireError | None = None
    aborted: bool = False
    request_aborted: bool = False
    dispatched: float | None = None
    route: dict[str, int] = {}
    ends: dict[str, tuple[float, Finished]] = {}
    versions: tuple[Version, Version] | None = None
    cushion_samples: int = 0
    released_at: float = 0.0


class RemoteTable:
    """Stands in for the `RequestTable` behind a frontend's `OpenRequest`s and `Stream`s.

    The key of a request or a stream, on both sides, is its order of arrival in this frontend.
    """

    def __init__(self, peer: RpcPeer, shares_memory: bool) -> None:
        """`shares_memory` is whether every worker can read this process's `SharedArrays`."""
        self.status, self._shares_memory = EngineStatus(), shares_memory
        self._shared: dict[int, SharedArrays] = {}
        self._peer, self._keys = peer, itertools.count()
        self._streams: dict[int, tuple[StreamState, RequestState]] = {}
        peer.serve(self)

    def set_status(self, status: EngineStatus) -> None:
        self.status = status

    def update(self, updates: list[StreamUpdate]) -> None:
        for update in updates:
            if update.key not in self._streams:
                continue
            stream, request = self._streams[update.key]
            if not stream.items:
                stream.released_at = update.released_at
            stream.items.extend(update.items)
            stream.cushion_samples = update.cushion_samples
            stream.error, stream.aborted = update.error.error() if update.error else None, update.aborted
            stream.dispatched, stream.route, stream.ends = update.dispatched, update.route, update.ends
            if update.versions:
                stream.first_version, stream.version = update.versions
            stream.status = update.status
            request.aborted |= update.request_aborted
            stream.arrived.set()
            if stream.ended:
                self._unshare(update.key)
            if request.id is None and request.status is Status.DONE:  # Its caller need not abort it.
                self._forget(request)

    def require_alive(self) -> None:
        """A dead engine shows in the streams."""

    def require_open(self) -> None:
        if self.status.reject_reason:
            raise UnavailableError(self.status.reject_reason)

    def open(self, request_id: str | None, priority: int) -> RequestState:
        self.require_open()
        request = RequestState(request_id, (priority, next(self._keys)))
        (self._peer.post if self._streams else self._peer.send)(
            RequestHost.open, request.rank[1], request_id, priority
        )
        return request

    def ask_to_prepare(self, request: RequestState) -> Future[None]:
        """It may at once: the server's request slots bound how many are prepared."""
        ticket = Future[None]()
        ticket.set_result(None)
        return ticket

    def release_slot(self, request: RequestState) -> None:
        pass

    def submit(
        self, request: RequestState, plans: Sequence[Plan], policy: AdmissionPolicy, has_more: bool
    ) -> list[StreamState]:
        streams = [self._mirror(request, plan, policy) for plan in plans]
        request.samples = [deque([stream]) for stream in streams]
        keyed = [(one.rank[1], _for_wire(plan, one)) for plan, one in zip(plans, streams, strict=True)]
        self._peer.send(RequestHost.submit, request.rank[1], keyed, policy, has_more)
        if policy.live and len(self._streams) == 1:
            self._peer.stay_awake(FIRST_AUDIO_SECONDS)
        return streams

    def submit_segment(self, request: RequestState, sample: int, plan: Plan, has_more: bool) -> StreamState:
        request.samples[sample].append(stream := self._mirror(request, plan, DEFAULT_POLICY))
        keyed = stream.rank[1], _for_wire(plan, stream)
        self._peer.send(RequestHost.submit_segment, request.rank[1], sample, keyed, has_more)
        return stream

    def read(self, stream: StreamState, stage: str) -> None:
        self._peer.post(RequestHost.read, stream.rank[1], stage)

    def encoded(self, stream: StreamState, samples: int, seconds: float) -> None:
        self._peer.post(RequestHost.encoded, stream.rank[1], samples, seconds)

    def keep_alive(self, stream: StreamState) -> None:
        self._peer.post(RequestHost.keep_alive, stream.rank[1])

    def abort(self, request: RequestState) -> None:
        request.aborted = True
        self._forget(request)
        for stream in request.streams:
            if stream.status is not Status.DONE or stream.items:
                _abort(stream)

    def _forget(self, request: RequestState) -> None:
        self._peer.post(RequestHost.abort, request.rank[1])
        for stream in request.streams:
            self._streams.pop(stream.rank[1], None)
            self._unshare(stream.rank[1])

    def _unshare(self, key: int) -> None:
        if shared := self._shared.pop(key, None):
            shared.close()

    def _mirror(self, request: RequestState, plan: Plan, policy: AdmissionPolicy) -> StreamState:
        key = next(self._keys)
        if self._shares_memory and not request.aborted:
            shared = self._shared[key] = SharedArrays()
            inputs = (memoryview(encode(leg.input, shared=shared)) for leg in plan.legs)
            legs = [replace(leg, input=one) for leg, one in zip(plan.legs, inputs, strict=True)]
            plan = replace(plan, legs=legs)
        stream = StreamState(plan, (request.rank[0], key), policy, self.status.version)
        if request.aborted:
            _abort(stream)
        else:
            self._streams[stream.rank[1]] = stream, request
        return stream


def _abort(stream: StreamState) -> None:
    stream.items.clear()
    stream.aborted, stream.error, stream.status = True, None, Status.DONE
    if not stream.loop.is_closed():
        stream.loop.call_soon_threadsafe(stream.arrived.set)


def _for_wire(plan: Plan, stream: StreamState) -> Plan:
    """The plan with its inputs as the stream has encoded them, which only the workers decode."""
    encoded, stream.legs = stream.legs, []
    pairs = zip(plan.legs, encoded, strict=True)
    legs = [replace(leg, input=View(wire.input), sampling=wire.sampling) for leg, wire in pairs]
    return Plan(legs=legs, lora=plan.lora, cache_salt=plan.cache_salt)


@dataclass(slots=True)
class _Hosted:
    state: RequestState | WireError
    """The request, or why it could not be opened."""
    stream_keys: list[int] = field(default_factory=list)


class RequestHost:
    """Makes one frontend's calls on the table, and sends it the output from whichever thread delivers it."""

    def __init__(self, table: RequestTable, status: Callable[[], EngineStatus], peer: RpcPeer) -> None:
        self._table, self._status, self._peer = table, status, peer
        self._requests: dict[int, _Hosted] = {}
        self._streams: dict[int, StreamState] = {}
        self._keys: dict[StreamState, tuple[int, RequestState]] = {}
        self._sent_status: EngineStatus | None = None
        self._lock = threading.RLock()  # It keeps updates in order.
        peer.serve(self)

    def open(self, key: int, request_id: str | None, priority: int) -> None:
        try:
            self._requests[key] = _Hosted(self._table.open(request_id, priority))
        except OmniError as error:
            self._requests[key] = _Hosted(WireError.of(error))
            self.send_status()
        if request_id is not None and self._table.rouse_workers(PLAN_SECONDS):
            self._peer.stay_awake(PLAN_SECONDS)

    def submit(
        self, key: int, plans: list[tuple[int, Plan]], policy: AdmissionPolicy, has_more: bool
    ) -> None:
        def submit(request: RequestState) -> Sequence[StreamState]:
            return self._table.submit(request, [plan for _, plan in plans], policy, has_more)

        self._start(key, [stream_key for stream_key, _ in plans], submit)
        self._peer.stay_awake(0)
        if policy.live:
            self._table.await_output(FIRST_AUDIO_SECONDS)

    def submit_segment(self, key: int, sample: int, plan: tuple[int, Plan], has_more: bool) -> None:
        def submit(request: RequestState) -> Sequence[StreamState]:
            if not request.samples:  # The engine died before the first segment.
                self._table.require_alive()
            return [self._table.submit_segment(request, sample, plan[1], has_more)]

        self._start(key, [plan[0]], submit)

    def read(self, key: int, stage: str) -> None:
        if stream := self._streams.get(key):
            self._table.read(stream, stage)

    def encoded(self, key: int, samples: int, seconds: float) -> None:
        if stream := self._streams.get(key):
            self._table.encoded(stream, samples, seconds)

    def keep_alive(self, key: int) -> None:
        if stream := self._streams.get(key):
            self._table.keep_alive(stream)

    def abort(self, key: int) -> None:
        if (hosted := self._requests.pop(key, None)) and isinstance(hosted.state, RequestState):
            for stream_key in hosted.stream_keys:
                del self._keys[self._streams.pop(stream_key)]
            self._table.abort(hosted.state)

    def send_status(self) -> None:
        with self._lock:
            if (status := self._status()) != self._sent_status:
                self._sent_status = status
                self._peer.send(RemoteTable.set_status, status)

    def close(self) -> None:
        for key in list(self._requests):
            self.abort(key)

    def _start(
        self, key: int, stream_keys: list[int], submit: Callable[[RequestState], Sequence[StreamState]]
    ) -> None:
        """Submit streams and follow them, or end them with the error that the table gave."""
        if (hosted := self._requests.get(key)) is None:  # The frontend has aborted it.
            return
        request = hosted.state
        try:
            if isinstance(request, WireError):
                raise request.error()
            streams = submit(request)
        except OmniError as error:
            ends = [StreamUpdate(one, Status.DONE, error=WireError.of(error)) for one in stream_keys]
            return self._peer.send(RemoteTable.update, ends)
        hosted.stream_keys += stream_keys
        for stream_key, stream in zip(stream_keys, streams, strict=True):
            self._streams[stream_key], self._keys[stream] = stream, (stream_key, request)
            stream.forward = self._forward
        self._forward(streams)

    def _forward(self, streams: Sequence[StreamState]) -> None:
        with self._lock:
            updates = [_update(one, *known) for one in streams if (known := self._keys.get(one))]
            if updates:
                self._peer.send(RemoteTable.update, updates)


def _update(stream: StreamState, key: int, request: RequestState) -> StreamUpdate:
    status, items = stream.status, []  # Read first: the last item is queued before the status is set.
    try:
        while True:
            items.append(stream.items.popleft())
    except IndexError:
        return StreamUpdate(
            key,
            status,
            items,
            WireError.of(stream.error) if stream.error else None,
            stream.aborted,
            request.aborted,
            stream.dispatched,
            stream.route,
            stream.ends,
            (stream.first_version, stream.version),
            stream.cushion_samples,
            stream.released_at,
        )

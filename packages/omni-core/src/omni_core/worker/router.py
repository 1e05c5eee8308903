"""Carries chunks, credits and endings between a worker's stages, other workers and the front."""

import itertools
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_connectors import ConnectorError
from omni_core.errors import InvalidRequestError, StageError
from omni_core.links import LOCAL, Links
from omni_core.mailbox import Mailbox
from omni_core.messages import (
    FRONT,
    Abort,
    Add,
    Chunks,
    Credits,
    Failure,
    Fetched,
    Peer,
    Read,
    Report,
    convert,
    decode,
)
from omni_core.meters import BYTES, Meters
from omni_core.outputs import Audio, Finished, FinishReason, Text
from omni_core.pipeline import Pipeline
from omni_core.stage import EDGE_WINDOW, OUTPUT_WINDOW, UNBOUNDED, Consumed, Job, Notice, Sent, Stage


class Hop(NamedTuple):
    """A stage on a request's way, and the worker whose replica of it has the request."""

    stage: str
    worker: int


class _Transfer(NamedTuple):
    """One `put` or `get`."""

    chunks: int
    size: int
    began: float
    seconds: float
    in_flight: float = 0.0


_Got = tuple[list[Any], _Transfer | None]


class _LostChunkError(StageError):
    pass


@dataclass
class _Parcel:
    """What one flush sends along an edge that leaves the worker."""

    jobs: list[Job] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)
    ends: list[tuple[int, FinishReason]] = field(default_factory=list)


@dataclass
class _Lane:
    """The payloads being fetched from one sender, in the order it sent them."""

    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    fetches: deque[tuple[Chunks, Future[_Got]]] = field(default_factory=deque)


class Router:
    def __init__(
        self, index: int, pipeline: Pipeline, stages: Mapping[str, Stage], mailbox: Mailbox, links: Links
    ) -> None:
        self.meters = Meters()
        self._index, self._stages, self._mailbox, self._links = index, stages, mailbox, links
        self._specs = {spec.name: spec for spec in pipeline.stages}
        self._told = {
            name: links.deployment.options(name, pipeline.number(name)).input_connector
            for name in self._specs
        }
        self._machines: dict[int, str] = {}
        self._jobs: dict[tuple[int, str], Job] = {}
        self._neighbours: dict[Job, tuple[Hop | None, Hop | None]] = {}
        self._newest = -1
        self._early: defaultdict[int, list[tuple[str, str, Any, _Transfer | None]]] = defaultdict(list)
        self._outbox: list[tuple[Job, Notice]] = []
        self._report: list[tuple[int, str, Text | Audio | Finished | Failure]] = []
        self._parcels: defaultdict[tuple[str, Hop], _Parcel] = defaultdict(_Parcel)
        self._credits: defaultdict[Hop, list[tuple[int, int]]] = defaultdict(list)
        self._keys = itertools.count()
        self._lanes: defaultdict[tuple[int, int], _Lane] = defaultdict(_Lane)

    def receive(self, message: object, sender: tuple[int, int]) -> None:
        """`sender` is an address and its incarnation."""
        match message:
            case Add():
                self._add(message)
            case Abort(request):
                self._abort(request)
            case Read(request, stage, count):
                if job := self._jobs.get((request, stage)):
                    job.output_credit += count
            case Credits(stage, counts):
                for request, count in counts:
                    self._credit(request, Hop(stage, self._index), count)
            case Chunks():
                self._take(sender, message)
            case Fetched():
                for (worker, _), lane in self._lanes.items():
                    fetches = lane.fetches
                    while fetches and fetches[0][1].done():
                        chunks, fetch = fetches.popleft()
                        self._unpack(worker, chunks, fetch.result)
            case Peer():
                self._meet(message)

    def flush(self) -> None:
        """Pass on all that the stages have said. One message goes to each destination."""
        while self._outbox:
            notices = self._outbox.copy()
            self._outbox.clear()
            for job, notice in notices:
                if job in self._neighbours:
                    self._route(job, notice)
        while self._parcels:
            self._ship(*self._parcels.popitem())
        while self._credits:
            (stage, worker), counts = self._credits.popitem()
            self._mailbox.send(worker, Credits(stage, counts))
        if self._report:
            self._mailbox.send(FRONT, Report(self._report))
            self._report = []

    def _meet(self, peer: Peer) -> None:
        """Whatever was on its way to or from an earlier incarnation belongs to requests that have ended."""
        self._machines[peer.index] = peer.machine
        self._mailbox.connect(peer.index, peer.endpoint)
        self._links.cleanup(self._prefix(peer.index))
        for index, incarnation in list(self._lanes):
            if index == peer.index and incarnation < peer.incarnation:
                self._lanes.pop((index, incarnation)).thread.shutdown(wait=False, cancel_futures=True)

    def _add(self, message: Add) -> None:
        request = self._newest = message.request
        self.meters.tracing = message.traced
        hops = [None, *(Hop(leg.stage, leg.worker) for leg in message.legs), None]
        early = self._early.pop(request, ())
        for before, leg, after in zip(hops, message.legs, hops[2:], strict=False):
            if leg.worker != self._index:
                continue
            spec = self._specs[leg.stage]
            job = Job(request, None, leg.sampling, message.priority, bool(before), bool(after), leg.output)
            job.stage, job.outbox, job.send_credit = leg.stage, self._outbox, EDGE_WINDOW
            job.output_credit = OUTPUT_WINDOW[spec.output or "text"]
            if message.grace:
                job.playing_until = job.arrival + message.grace
            self._jobs[request, leg.stage], self._neighbours[job] = job, (before, after)
            try:
                job.input = decode(leg.input, spec.input)
                self._stages[leg.stage].add(job)
            except Exception as error:
                return self._fail(request, leg.stage, error)
        for delivery in early:
            self._deliver(request, *delivery)

    def _abort(self, request: int) -> None:
        for name, stage in self._stages.items():
            if job := self._jobs.pop((request, name), None):
                del self._neighbours[job]
                stage.abort(request)

    def _fail(self, request: int, stage: str, error: Exception) -> None:
        """The front, on hearing of it, aborts the request in the other workers."""
        self._abort(request)
        if isinstance(error, InvalidRequestError):
            failure = Failure("InvalidRequestError", str(error), error.param)
        else:
            if not isinstance(error, StageError | ConnectorError):
                traceback.print_exception(error)
            cause = str(error) if isinstance(error, StageError) else f"{type(error).__name__}: {error}"
            message = f"Stage '{stage}' failed on this request: {cause}"
            failure = Failure("StageError", message, None, isinstance(error, _LostChunkError))
        self._report.append((request, stage, failure))

    def _route(self, job: Job, notice: Notice) -> None:
        before, after = self._neighbours[job]
        if job.passage.first_output is None and isinstance(notice, Sent | Text | Audio):
            job.passage.first_output = time.monotonic() - job.arrival
        if isinstance(notice, Sent):
            assert after
            if after.worker == self._index:
                self._deliver(job.id, after.stage, "feed", notice.payload)
            else:
                parcel = self._parcels[job.stage, after]
                parcel.jobs.append(job)
                parcel.payloads.append(notice.payload)
        elif isinstance(notice, Consumed):
            self._credit(job.id, before, notice.count)
        elif isinstance(notice, Exception):
            self._fail(job.id, job.stage, notice)
        else:
            self._report.append((job.id, job.stage, notice))
        if isinstance(notice, Finished):
            notice.passage = job.passage  # Not a copy: its last chunks are yet to be shipped.
            del self._jobs[job.id, job.stage], self._neighbours[job]
            # The stage before may still be running, and nothing it sends from now on is held.
            self._credit(job.id, before, UNBOUNDED)
            if after and after.worker == self._index:
                self._deliver(job.id, after.stage, "end", notice.reason)
            elif after:
                self._parcels[job.stage, after].ends.append((job.id, notice.reason))

    def _credit(self, request: int, hop: Hop | None, count: int) -> None:
        if hop and hop.worker != self._index:
            self._credits[hop].append((request, count))
        elif hop and (job := self._jobs.get((request, hop.stage))):
            job.send_credit += count

    def _deliver(
        self, request: int, stage: str, action: str, value: Any, transfer: _Transfer | None = None
    ) -> None:
        if request > self._newest:
            # It overtook the orchestrator's `Add`.
            self._early[request].append((stage, action, value, transfer))
        elif (job := self._jobs.get((request, stage))) and not job.failed:
            if job.passage.first_input is None:
                job.passage.first_input = time.monotonic() - job.arrival
            if transfer:
                self._charge(job, transfer, sent=False)
            call: Callable[[int, Any], None] = getattr(self._stages[stage], action)
            try:
                call(request, value)
            except Exception as error:
                self._fail(request, stage, error)

    def _ship(self, edge: tuple[str, Hop], parcel: _Parcel) -> None:
        source, (target, worker) = edge
        key, metadata = f"{self._prefix(worker)}_{next(self._keys)}", None
        apart = self._machines[worker] != self._links.site.machine
        name = self._links.choose(self._told[target], apart)
        requests, began, sent = [job.id for job in parcel.jobs], time.monotonic(), None
        if parcel.payloads:
            try:
                _, size, metadata = self._links[name].put(source, target, key, parcel.payloads)
            except ConnectorError as error:
                parcel.ends = self._lose(requests, parcel.ends, source, error)
                requests = []
            else:
                sent = time.monotonic()
        chunks = Chunks(source, target, name, requests, key, metadata, parcel.ends, None if apart else sent)
        self._mailbox.send(worker, chunks)
        if sent:
            tallies = self.meters.edges[source, self._index, target, worker]
            tallies["size"].add(size, BYTES)
            tallies["tx"].add(sent - began)
            transfer = _Transfer(len(requests), size, began, sent - began)
            for job in parcel.jobs:
                self._charge(job, transfer, sent=True)

    def _charge(self, job: Job, transfer: _Transfer, sent: bool) -> None:
        """Give a request one chunk's share."""
        chunks, size, began, seconds, in_flight = transfer
        traffic = job.passage.sent if sent else job.passage.received
        traffic.add(1, size / chunks, seconds / chunks, in_flight / chunks)
        if self.meters.tracing:
            span = sent, began - job.arrival, seconds, size
            if span not in job.passage.transfers[-1:]:
                job.passage.transfers.append(span)

    def _prefix(self, worker: int) -> str:
        return f"{self._index}to{worker}"

    def _take(self, sender: tuple[int, int], chunks: Chunks) -> None:
        if chunks.connector in LOCAL:
            return self._unpack(sender[0], chunks, lambda: self._get(chunks))
        # Other transports wait for the sender, which may be stopped. That must hold up no one else.
        fetch = self._lanes[sender].thread.submit(self._get, chunks)
        self._lanes[sender].fetches.append((chunks, fetch))
        fetch.add_done_callback(lambda _: self._mailbox.send(self._index, Fetched()))

    def _get(self, chunks: Chunks) -> _Got:
        if not chunks.requests:
            return [], None
        began = time.monotonic()
        lost = f"a chunk from stage '{chunks.source}' was lost"
        try:
            got = self._links[chunks.connector].get(chunks.source, chunks.target, chunks.key, chunks.metadata)
        except ConnectorError as error:
            raise _LostChunkError(f"{lost} ({error})") from error
        if got is None:
            raise _LostChunkError(lost)
        in_flight = began - (chunks.sent or began)
        return got[0], _Transfer(len(chunks.requests), got[1], began, time.monotonic() - began, in_flight)

    def _unpack(self, sender: int, chunks: Chunks, get: Callable[[], _Got]) -> None:
        ends = chunks.ends
        try:
            payloads, transfer = get()
        except _LostChunkError as error:
            ends = self._lose(chunks.requests, ends, chunks.target, error)
        else:
            if transfer:
                tallies = self.meters.edges[chunks.source, sender, chunks.target, self._index]
                tallies["rx"].add(transfer.seconds)
                if chunks.sent:
                    tallies["in_flight"].add(transfer.in_flight)
            kind = self._specs[chunks.source].sends
            for request, payload in zip(chunks.requests, payloads, strict=True):
                self._deliver(request, chunks.target, "feed", convert(payload, kind), transfer)
        for request, reason in ends:
            self._deliver(request, chunks.target, "end", reason)

    def _lose(
        self, requests: list[int], ends: list[tuple[int, FinishReason]], stage: str, error: Exception
    ) -> list[tuple[int, FinishReason]]:
        """Fail the requests whose chunks did not get through. Their ends must not either."""
        lost = set(requests)
        for request in lost:
            self._fail(request, stage, error)
        return [end for end in ends if end[0] not in lost]

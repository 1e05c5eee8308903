"""The edges between this worker and others: a step's chunks of all requests go through a connector as one."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from omni_connectors import ConnectorError
from omni_core.errors import StageError
from omni_core.ipc.connectors import LOCAL, Connectors
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import Chunks, Fetched, Peer, convert
from omni_core.ipc.stats import BYTES, Meters
from omni_core.outputs import FinishReason
from omni_core.pipeline import Pipeline
from omni_core.stage import Job, Sent


class Hop(NamedTuple):
    """A stage on a request's way, and the worker whose replica of it has the request."""

    stage: str
    worker: int


class Transfer(NamedTuple):
    """One `put` or `get`."""

    sent: bool
    chunks: int
    size: int
    began: float
    seconds: float
    in_flight: float = 0.0

    def charge(self, job: Job, tracing: bool) -> None:
        """Give a request one chunk's share."""
        traffic = job.timing.sent if self.sent else job.timing.received
        traffic.add(1, self.size / self.chunks, self.seconds / self.chunks, self.in_flight / self.chunks)
        if tracing:
            span = self.sent, self.began - job.arrival, self.seconds, self.size
            if span not in job.timing.transfers[-1:]:
                job.timing.transfers.append(span)


class LostChunkError(StageError):
    pass


class Receiver(Protocol):
    def deliver(
        self, request: int, stage: str, item: Sent | FinishReason, transfer: Transfer | None = None
    ) -> None: ...

    def fail(self, request: int, stage: str, error: Exception) -> None: ...


_Got = tuple[list[Any], Transfer | None]
_Ends = list[tuple[int, FinishReason]]


@dataclass
class _Parcel:
    """What one flush sends along an edge."""

    jobs: list[Job] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)
    ends: _Ends = field(default_factory=list)


@dataclass
class _Lane:
    """The payloads being fetched from one sender, in the order it sent them."""

    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    fetches: deque[tuple[Chunks, Future[_Got]]] = field(default_factory=deque)


class Transfers:
    def __init__(
        self,
        index: int,
        pipeline: Pipeline,
        mailbox: Mailbox,
        links: Connectors,
        meters: Meters,
        to: Receiver,
    ) -> None:
        self._index, self._mailbox, self._links, self._meters, self._to = index, mailbox, links, meters, to
        self._kinds = {spec.name: spec.sends for spec in pipeline.stages}
        self._configured = {
            name: links.deployment.options(name, pipeline.number(name)).input_connector
            for name in self._kinds
        }
        self._machines: dict[int, str] = {}
        self._parcels: defaultdict[tuple[str, Hop], _Parcel] = defaultdict(_Parcel)
        self._keys = itertools.count()
        self._lanes: defaultdict[tuple[int, int], _Lane] = defaultdict(_Lane)

    def meet(self, peer: Peer) -> None:
        """Connect to a worker, and drop its earlier incarnations' transfers, whose requests have ended."""
        self._machines[peer.index] = peer.machine
        self._mailbox.connect(peer.index, peer.endpoint)
        self._links.cleanup(self._prefix(peer.index))
        for index, incarnation in list(self._lanes):
            if index == peer.index and incarnation < peer.incarnation:
                self._lanes.pop((index, incarnation)).thread.shutdown(wait=False, cancel_futures=True)

    def pack(self, job: Job, hop: Hop, item: Sent | FinishReason) -> None:
        """Queue a chunk or an end for the next `flush`."""
        parcel = self._parcels[job.stage, hop]
        if isinstance(item, Sent):
            parcel.jobs.append(job)
            parcel.payloads.append(item.payload)
        else:
            parcel.ends.append((job.id, item))

    def flush(self) -> None:
        while self._parcels:
            (source, hop), parcel = self._parcels.popitem()
            self._ship(source, hop, parcel)

    def take(self, sender: tuple[int, int], chunks: Chunks) -> None:
        """Fetch and deliver chunks. `sender` is a worker and its incarnation."""
        if chunks.connector in LOCAL:
            return self._unpack(sender[0], chunks, lambda: self._get(chunks))
        # Other transports wait for the sender, which may be stopped. That must hold up no one else.
        fetch = self._lanes[sender].thread.submit(self._get, chunks)
        self._lanes[sender].fetches.append((chunks, fetch))
        fetch.add_done_callback(lambda _: self._mailbox.send(self._index, Fetched()))

    def take_fetched(self) -> None:
        for (worker, _), lane in self._lanes.items():
            while lane.fetches and lane.fetches[0][1].done():
                chunks, fetch = lane.fetches.popleft()
                self._unpack(worker, chunks, fetch.result)

    def _prefix(self, worker: int) -> str:
        return f"{self._index}to{worker}"

    def _ship(self, source: str, hop: Hop, parcel: _Parcel) -> None:
        target, worker = hop
        key, metadata = f"{self._prefix(worker)}_{next(self._keys)}", None
        remote = self._machines[worker] != self._links.node.machine
        name = self._links.choose(self._configured[target], remote)
        requests, began, sent = [job.id for job in parcel.jobs], time.monotonic(), None
        if parcel.payloads:
            try:
                _, size, metadata = self._links[name].put(source, target, key, parcel.payloads)
            except ConnectorError as error:
                parcel.ends = self._lose(requests, parcel.ends, source, error)
                requests = []
            else:
                sent = time.monotonic()
        chunks = Chunks(source, target, name, requests, key, metadata, parcel.ends, None if remote else sent)
        self._mailbox.send(worker, chunks)
        if sent:
            histograms = self._meters.edges[source, self._index, target, worker]
            histograms["size"].add(size, BYTES)
            histograms["tx"].add(sent - began)
            transfer = Transfer(True, len(requests), size, began, sent - began)
            for job in parcel.jobs:
                transfer.charge(job, self._meters.tracing)

    def _get(self, chunks: Chunks) -> _Got:
        if not chunks.requests:
            return [], None
        began = time.monotonic()
        lost = f"a chunk from stage '{chunks.source}' was lost"
        try:
            got = self._links[chunks.connector].get(chunks.source, chunks.target, chunks.key, chunks.metadata)
        except ConnectorError as error:
            raise LostChunkError(f"{lost} ({error})") from error
        if got is None:
            raise LostChunkError(lost)
        seconds, in_flight = time.monotonic() - began, began - (chunks.sent or began)
        return got[0], Transfer(False, len(chunks.requests), got[1], began, seconds, in_flight)

    def _unpack(self, sender: int, chunks: Chunks, get: Callable[[], _Got]) -> None:
        ends = chunks.ends
        try:
            payloads, transfer = get()
        except LostChunkError as error:
            ends = self._lose(chunks.requests, ends, chunks.target, error)
        else:
            if transfer:
                histograms = self._meters.edges[chunks.source, sender, chunks.target, self._index]
                histograms["rx"].add(transfer.seconds)
                if chunks.sent:
                    histograms["in_flight"].add(transfer.in_flight)
            kind = self._kinds[chunks.source]
            for request, payload in zip(chunks.requests, payloads, strict=True):
                self._to.deliver(request, chunks.target, Sent(convert(payload, kind)), transfer)
        for request, reason in ends:
            self._to.deliver(request, chunks.target, reason)

    def _lose(self, requests: list[int], ends: _Ends, stage: str, error: Exception) -> _Ends:
        """Fail the requests whose chunks did not get through. Their ends must not either."""
        lost = set(requests)
        for request in lost:
            self._to.fail(request, stage, error)
        return [end for end in ends if end[0] not in lost]

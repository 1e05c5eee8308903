"""The queue in front of the workers, and the one place where `max_num_requests` is enforced.

That many streams may run, and as many requests may be prepared ahead. This keeps the workers fed and bounds
the memory that a large batch takes.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from concurrent.futures import Future

from omni_core.orchestrator.requests.state import Rank, RequestState, StreamState


def _position(stream: StreamState) -> tuple[int, bool, int]:
    """A stream's sort key. Audio that is playing goes before new requests of its priority."""
    priority, arrival = stream.rank
    return priority, not stream.policy.continuation, arrival


class RequestQueue:
    def __init__(self, max_num_requests: int) -> None:
        self._limit = max_num_requests
        self._to_prepare: list[tuple[Rank, Future[None]]] = []
        self._preparing: set[Future[None]] = set()
        self._streams: dict[tuple[str, ...], list[StreamState]] = {}
        """The queued streams by their stages, since those with the same stages wait for the same things."""

    def __bool__(self) -> bool:
        return bool(self._streams)

    def __iter__(self) -> Iterator[StreamState]:
        return itertools.chain(*self._streams.values())

    def ask_to_prepare(self, request: RequestState) -> Future[None]:
        """A future that is done once the request has a slot or is released. Slots go by rank."""
        request.ticket = ticket = Future[None]()
        ticket.set_running_or_notify_cancel()  # So that a cancelled waiter cannot cancel it.
        heapq.heappush(self._to_prepare, (request.rank, ticket))
        self._give_slots()
        return ticket

    def release(self, request: RequestState) -> None:
        """Free a request's slot, or end its wait for one. It may be repeated."""
        ticket, request.ticket = request.ticket, None
        if ticket is not None:
            if not ticket.done():
                ticket.set_result(None)
            self._preparing.discard(ticket)
            self._give_slots()

    def has_room(self, running: int) -> bool:
        return running < self._limit

    def add(self, stream: StreamState) -> None:
        insort(self._streams.setdefault(stream.stages, []), stream, key=_position)

    def discard(self, stream: StreamState) -> None:
        queue = self._streams.get(stream.stages, [])
        at = bisect_left(queue, _position(stream), key=_position)
        if queue[at : at + 1] == [stream]:
            del queue[at]
            if not queue:
                del self._streams[stream.stages]

    def offer(self) -> Iterator[StreamState]:
        """Yield the first stream in line, repeatedly. One left waiting blocks those with the same stages."""
        passed = set()
        while heads := [queue[0] for queue in self._streams.values() if queue[0] not in passed]:
            passed.add(first := min(heads, key=_position))
            yield first

    def _give_slots(self) -> None:
        while self._to_prepare and self.has_room(len(self._preparing)):
            _, ticket = heapq.heappop(self._to_prepare)
            if not ticket.done():
                self._preparing.add(ticket)
                ticket.set_result(None)

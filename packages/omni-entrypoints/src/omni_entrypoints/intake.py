"""Where requests wait before they are decoded and tokenized, so that a long batch takes little memory."""

import heapq
import itertools
import threading
from concurrent.futures import Future


class Intake:
    """Gives out places by priority, then age. Any thread may call it: an engine can serve many loops."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._inside: set[Future[None]] = set()
        self._waiting: list[tuple[int, int, Future[None]]] = []
        self._ages = itertools.count()
        self._lock = threading.RLock()

    def ask(self, priority: int) -> Future[None]:
        """Done once the caller has a place, or has left. It must `leave` in either case."""
        ticket: Future[None] = Future()
        ticket.set_running_or_notify_cancel()  # So that a cancelled waiter cannot cancel it.
        with self._lock:
            heapq.heappush(self._waiting, (priority, next(self._ages), ticket))
            self._admit()
        return ticket

    def leave(self, ticket: Future[None]) -> None:
        """Give up a place, or the wait for one. It may be repeated."""
        with self._lock:
            if not ticket.done():
                ticket.set_result(None)
            self._inside.discard(ticket)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._inside) < self._places:
            *_, ticket = heapq.heappop(self._waiting)
            if not ticket.done():
                self._inside.add(ticket)
                ticket.set_result(None)

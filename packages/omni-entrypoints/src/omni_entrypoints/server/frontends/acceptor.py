"""Spreads connections over the frontends.

All of them watch one listening socket, so a connection that waits there belongs to none and outlasts any.
Left to the kernel, the first to wake would take a whole burst. So only those with the fewest accept.
"""

import asyncio
import contextlib
import logging
import select
import socket
import ssl
from collections.abc import Callable
from typing import Any

RETRY_SECONDS = 0.001
PATIENCE = 10
"""How often a frontend leaves a connection to one with fewer, which may be hung, before it accepts."""
ERROR_SECONDS = 1
log = logging.getLogger("omni")


class Connections(set[Any]):
    """uvicorn's set of open connections, which keeps its size in a shared counter."""

    def __init__(self, counts: memoryview, index: int) -> None:
        super().__init__()
        self._counts, self._index, self._opening = counts, index, 0
        self._count()

    @property
    def are_fewest(self) -> bool:
        return self._counts[self._index] == min(self._counts)

    def expect(self, change: int) -> None:
        """Count connections that are accepted but not yet in the set, as during a TLS handshake."""
        self._opening += change
        self._count()

    def add(self, connection: Any) -> None:
        super().add(connection)
        self._count()

    def discard(self, connection: Any) -> None:
        super().discard(connection)
        self._count()

    def remove(self, connection: Any) -> None:
        super().remove(connection)
        self._count()

    def _count(self) -> None:
        self._counts[self._index] = len(self) + self._opening


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        connections: Connections,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener, self._connections, self._protocol, self._tls = listener, connections, protocol, tls
        self._loop = asyncio.get_running_loop()
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        self._opening: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._take_turn)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())

    def _take_turn(self, passes: int = 0) -> None:
        try:
            if passes >= PATIENCE:
                passes = 0
                self._accept()
            while self._connections.are_fewest:
                passes = 0
                self._accept()
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            log.error("Cannot accept a connection: %s.", error.strerror)
            return self._pause(ERROR_SECONDS, 0)
        if self._poll.poll(0):
            self._pause(RETRY_SECONDS, passes + 1)
        elif self._timer:
            self._timer = None
            self._loop.add_reader(self._listener.fileno(), self._take_turn)

    def _pause(self, seconds: float, passes: int) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._timer = self._loop.call_later(seconds, self._take_turn, passes)

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        self._connections.expect(1)
        self._opening.add(task := self._loop.create_task(self._open(client)))
        task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):  # The client has left, or failed its handshake.
                await self._loop.connect_accepted_socket(self._protocol, client, ssl=self._tls)
        finally:
            self._connections.expect(-1)

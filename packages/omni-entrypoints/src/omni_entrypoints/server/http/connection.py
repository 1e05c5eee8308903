"""A client's connection, with limits that uvicorn lacks: on slow or endless headers, and unread replies."""

import asyncio
import logging
import math
from functools import partial
from typing import Any

from starlette.types import Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from omni_entrypoints.telemetry.origin import ORIGIN, Origin

HEAD_SECONDS = 10
MAX_HEAD_BYTES = 64 << 10
TICK_SECONDS = 0.5
log = logging.getLogger("omni")


class Connection(HttpToolsProtocol):
    def __init__(self, stall_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.app = partial(_with_origin, self.app)
        self._stall_timeout = stall_timeout
        self._head_bytes: int | None = None
        """The header bytes received so far. None unless a request's headers are arriving."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None, 0.0)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def _watch(self, before: object, seconds: float) -> None:
        """Cut off an idle or stalled client. It counts ticks, so a pause of this process does not count."""
        if self not in self.connections:
            return
        unsent = self.transport.get_write_buffer_size()
        idle = self.cycle is None or self.cycle.response_complete
        state = self.cycle, idle, unsent
        seconds = seconds + TICK_SECONDS if state == before else 0.0
        if seconds < (self._stall_timeout if unsent else HEAD_SECONDS if idle else math.inf):
            self.loop.call_later(TICK_SECONDS, self._watch, state, seconds)
            return
        if unsent:
            log.warning("A client that read nothing for %g s was cut off.", self._stall_timeout)
        self.transport.abort()  # `close` would wait for the client to read the rest.


async def _with_origin(app: Any, scope: Scope, receive: Receive, send: Any) -> None:
    """Set `ORIGIN`. The request id joins uvicorn's own headers, so no reply needs a `send` wrapper."""
    cycle = send.__self__
    cycle.default_headers = list(cycle.default_headers)
    ORIGIN.set(Origin(scope, cycle.default_headers))
    await app(scope, receive, send)

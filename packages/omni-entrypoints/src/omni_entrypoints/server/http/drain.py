"""How the server stops: it takes no new work, lets open work finish, and ends what is left at a deadline."""

import asyncio
import logging
import signal
import ssl
import time
from collections.abc import Collection
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_entrypoints.server.http.connection import Connection
from omni_entrypoints.server.http.errors import SHUTTING_DOWN, HttpError, error_response
from omni_entrypoints.server.http.sockets import MAX_MESSAGE_BYTES, SERVICE_RESTART

GRACE_SECONDS = 1
"""The time allowed for shutdown errors to reach the clients of unfinished requests."""
log = logging.getLogger("omni")


class Drain:
    """Wraps an ASGI app and knows its open work, of any scope type. The paths in `probes` are no work.

    It is in each scope as `drain`, since a WebSocket's handler must itself refuse new work, and close.
    """

    def __init__(self, app: ASGIApp, probes: Collection[str] = ()) -> None:
        self.begun = False
        self.open: set[asyncio.Task[Any]] = set()
        self.announced = asyncio.Event()
        """Set soon after `begun`, which a signal handler sets."""
        self._app, self._probes = app, probes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._probes:
            return await self._app(scope, receive, send)
        if self.begun:
            refusal = error_response(HttpError(503, SHUTTING_DOWN), {"connection": "close"})
            return await refusal(scope, receive, send)
        task = asyncio.current_task()
        assert task is not None
        self.open.add(task)
        scope["drain"] = self
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            # Not raised again: the task ends here, and uvicorn would log a traceback.
            if scope["type"] == "websocket":
                await send({"type": "websocket.close", "code": SERVICE_RESTART, "reason": SHUTTING_DOWN})
        finally:
            self.open.remove(task)


class Server(uvicorn.Server):
    """A uvicorn server that keeps answering after a signal, until it has drained."""

    def __init__(
        self,
        drain: Drain,
        drain_timeout: float,
        stall_timeout: float,
        log_level: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        connection: Any = partial(Connection, stall_timeout)
        config = uvicorn.Config(
            drain,
            http=connection,
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level=log_level,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._drain, self._timeout, self._deadline = drain, drain_timeout, 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patient = sig == signal.SIGTERM and not self._drain.begun
        self._deadline = time.monotonic() + (self._timeout if patient else 0)
        self._drain.begun = True

    def has_work(self) -> bool:
        # A reply that the app has finished may still be on its way to a slow reader.
        unsent = (one.transport.get_write_buffer_size() for one in self.server_state.connections)
        return bool(self._drain.open) or any(unsent)

    async def on_tick(self, counter: int) -> bool:
        if self._drain.begun:
            self._drain.announced.set()
        if self._drain.begun and (time.monotonic() > self._deadline or not self.has_work()):
            log.info("Stopping, with %d requests unfinished.", len(self._drain.open))
            for task in self._drain.open:
                task.cancel()
            return True
        return await super().on_tick(counter)

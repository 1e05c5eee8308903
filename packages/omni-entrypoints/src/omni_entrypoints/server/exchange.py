"""One HTTP request and its reply, straight on ASGI: a chunk costs one `send`, and no task or thread."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from omni_core import ListenerStalledError, OmniError
from omni_entrypoints.media.sources import REFERENCE_SECONDS
from omni_entrypoints.server.errors import HttpError, error_response

MAX_BODY_BYTES = 32 << 20
BODY_SECONDS = 60
log = logging.getLogger("omni")


class Reply:
    def __init__(self, send: Send, stall_timeout: float, request_type: bytes = b"") -> None:
        self.started = False
        self.request_type = request_type
        """The Content-Type of the request that this answers."""
        self._send = send
        self._stall_timeout = stall_timeout

    async def start(self, media_type: str, headers: Mapping[str, object]) -> None:
        self.started = True
        pairs = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        pairs.append((b"content-type", media_type.encode()))
        await self._deliver({"type": "http.response.start", "status": 200, "headers": pairs})

    async def write(self, data: bytes, last: bool = False) -> None:
        await self._deliver({"type": "http.response.body", "body": data, "more_body": not last})

    async def whole(self, media_type: str, data: bytes, headers: Mapping[str, object] | None = None) -> None:
        await self.start(media_type, {"content-length": len(data), **(headers or {})})
        await self.write(data, last=True)

    async def _deliver(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._stall_timeout):
                await self._send(message)
        except TimeoutError:
            raise ListenerStalledError(f"The client read nothing for {self._stall_timeout:g} s.") from None


class Exchange:
    """An ASGI app that gives a handler the body, and cancels it when the client leaves. An error
    becomes an error reply or, once a reply has begun, a broken transfer."""

    def __init__(
        self, handler: Callable[[bytes, Reply], Coroutine[Any, Any, None]], stall_timeout: float
    ) -> None:
        self._handler = handler
        self._stall_timeout = stall_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send, self._stall_timeout, dict(scope["headers"]).get(b"content-type", b""))
        task = asyncio.current_task()
        assert task is not None
        watcher = None
        try:
            body = await _read_body(scope, receive)
            if body is not None:
                watcher = asyncio.create_task(_cancel_on_disconnect(receive, task))
                await self._handler(body, reply)
            return
        except asyncio.CancelledError:
            if watcher is not None and watcher.done():
                return
            # Only uvicorn cancels otherwise, and it would log a traceback if this were raised again.
            failure: OmniError = HttpError(503, "The server is shutting down.")
        except OmniError as error:
            failure = error
        finally:
            if watcher is not None:
                watcher.cancel()
        if reply.started or failure.status_code >= 500:
            log.error("A request failed: %r", str(failure))
        if not reply.started:
            await error_response(failure)(scope, receive, send)


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client left."""
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    pieces, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while declared <= MAX_BODY_BYTES:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                pieces.append(message["body"])
                size += len(pieces[-1])
                if size > MAX_BODY_BYTES:
                    break
                if not message["more_body"]:
                    return b"".join(pieces)
    except TimeoutError:
        raise HttpError(408, f"The request body took over {BODY_SECONDS} s to arrive.") from None
    raise HttpError(
        400,
        f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. "
        f"Send less media, or shorter: ref_audio may last {REFERENCE_SECONDS} s.",
    )

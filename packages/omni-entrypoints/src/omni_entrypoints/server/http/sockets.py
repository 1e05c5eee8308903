"""WebSocket plumbing: a request slot for each socket, and a deadline on every wait for the client."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from omni_core import OmniError
from omni_entrypoints.server.http.auth import SECRET_SESSION
from omni_entrypoints.server.http.endpoint import RequestSlots
from omni_entrypoints.server.http.errors import error_response

MAX_MESSAGE_BYTES = 16 << 20
POLICY_VIOLATION = 1008
SERVICE_RESTART = 1012


class Socket:
    """A WebSocket whose calls raise `WebSocketDisconnect` once the client has left or stopped reading."""

    def __init__(self, websocket: WebSocket, stall_timeout: float) -> None:
        self.query = websocket.query_params
        self.openai: bool = websocket.scope.get("openai", False)
        """Whether it came under `/openai/v1`."""
        self.secret_session: bytes | None = websocket.scope.get(SECRET_SESSION)
        """The session, as JSON, of the client secret that opened the socket."""
        self.close_code = 1000
        """The code that the socket is closed with when its handler returns."""
        self._websocket, self._stall_timeout = websocket, stall_timeout

    @property
    def is_draining(self) -> bool:
        """Whether the server is stopping, so that no new work may start."""
        return self._websocket.scope["drain"].begun

    async def wait_for_drain(self) -> None:
        await self._websocket.scope["drain"].announced.wait()

    async def receive(self, timeout: float | None) -> bytes:
        """A text or binary message. Raises `TimeoutError`. With None, the caller has its own deadline."""
        async with asyncio.timeout(timeout):
            message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"])
        return message.get("bytes") or (message.get("text") or "").encode()

    async def send(self, message: bytes | dict[str, Any]) -> None:
        """Bytes as a binary message; a dict as JSON, with any bytes in it as base64."""
        try:
            async with asyncio.timeout(self._stall_timeout):
                if isinstance(message, bytes):
                    await self._websocket.send_bytes(message)
                else:
                    await self._websocket.send_text(msgspec.json.encode(message).decode())
        except (TimeoutError, WebSocketDisconnected):
            raise WebSocketDisconnect(POLICY_VIOLATION) from None


class SocketEndpoint:
    """An ASGI app that gives a handler an open socket, and closes it afterwards."""

    def __init__(
        self,
        handler: Callable[[Socket], Coroutine[Any, Any, None]],
        slots: RequestSlots,
        stall_timeout: float,
    ) -> None:
        self._handler, self._slots, self._stall_timeout = handler, slots, stall_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        websocket = WebSocket(scope, receive, send)
        socket = Socket(websocket, self._stall_timeout)
        try:
            self._slots.claim(socket, 1)
        except OmniError as error:
            return await error_response(error)(scope, receive, send)
        try:
            # A browser that offers subprotocols, as OpenAI's clients do, hangs up unless one is chosen.
            await websocket.accept("realtime" if "realtime" in scope.get("subprotocols", ()) else None)
            await self._handler(socket)
            async with asyncio.timeout(self._stall_timeout):
                await websocket.close(socket.close_code)
        except* (WebSocketDisconnect, WebSocketDisconnected, TimeoutError):
            pass
        finally:
            self._slots.release(socket)

"""What a request gets for a path that no route serves."""

import asyncio
from collections.abc import Sequence

from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket

from omni_entrypoints.server.http.errors import HttpError, error_response
from omni_entrypoints.server.http.sockets import POLICY_VIOLATION

LINGER_SECONDS = 5
MISSING_SOCKETS = {
    "/v1/video/chat/stream": "Streamed video is not supported. Send a video_url to /v1/chat/completions.",
    "/v1/realtime/video": "Video generation is not supported.",
    "/v1/realtime/robot/openpi": "Robot policies are not supported.",
    "/v1/duplex": "Duplex sessions are not supported. /v1/realtime has turns with interruption.",
}
"""vLLM-Omni's sockets that Omni lacks. Its clients show an `error` event, but not a refused handshake."""


def no_route(status: int, method: str, path: str, routes: Sequence[BaseRoute]) -> HttpError:
    listed = ", ".join(
        f"{min(getattr(route, 'methods', None) or ['WS'])} {getattr(route, 'path_format', '')}"
        for route in routes
    )
    return HttpError(status, f"{method} {path!r:.200} is not supported. The routes are {listed}.")


def other_sockets(routes: Sequence[BaseRoute]) -> BaseRoute:
    """The last route. Without it, Starlette refuses a handshake with a bare 403."""

    async def refuse(socket: WebSocket) -> None:
        path = socket.scope["path"]
        if message := MISSING_SOCKETS.get(path):
            await socket.accept()
            await socket.send_json({"type": "error", "message": message, "code": "unsupported"})
            # They send their frames before they read, and would fail in a send if the socket closed first.
            try:
                async with asyncio.timeout(LINGER_SECONDS):
                    while (await socket.receive())["type"] != "websocket.disconnect":
                        pass
            except TimeoutError:
                await socket.close(POLICY_VIOLATION, message)
        else:
            await socket.send_denial_response(error_response(no_route(404, "WS", path, routes)))

    return WebSocketRoute("/{path:path}", refuse)

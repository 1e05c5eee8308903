"""Which requests need the API key, and where they may carry it."""

import hmac
import logging
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from omni_entrypoints.server.http.errors import HttpError, error_response

SUBPROTOCOL = "openai-insecure-api-key."
"""The prefix of a subprotocol that carries the key. A browser can set no other WebSocket header."""
SECRET_SESSION = "secret_session"
"""The scope key of a socket with a valid client secret, which needs no key or allowed origin."""


def offered_keys(scope: Scope) -> list[bytes]:
    scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    given = [token] if scheme.lower() == b"bearer" else []
    # Only the first, so that one handshake cannot try many keys.
    offered = [name for name in scope.get("subprotocols", ()) if name.startswith(SUBPROTOCOL)][:1]
    return given + [name.removeprefix(SUBPROTOCOL).encode() for name in offered]


def is_allowed(scope: Scope, keys: Collection[str]) -> bool:
    return not keys or any(
        hmac.compare_digest(one, key.encode()) for one in offered_keys(scope) for key in keys
    )


def hide_keys(record: logging.LogRecord) -> bool:
    """A log filter. At the debug level, the websockets library logs each header of a handshake."""
    match record.args:
        case (str(name), _) if name.lower() in ("authorization", "sec-websocket-protocol"):
            record.args = (name, "(hidden)")
    return True


def require_key(app: ASGIApp, keys: Collection[str], probes: Collection[str]) -> ASGIApp:
    """Require an API key on every path but `probes` and the playground's files."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["path"] == "/" or scope["path"].startswith("/playground/")
        if scope["path"] in probes or is_page or SECRET_SESSION in scope or is_allowed(scope, keys):
            await app(scope, receive, send)
        else:
            message = "Missing or wrong API key. Send it as `Authorization: Bearer KEY`."
            await unauthorized(message)(scope, receive, send)

    logging.getLogger("uvicorn.error").addFilter(hide_keys)
    return guarded if keys else app


def unauthorized(message: str) -> ASGIApp:
    return error_response(HttpError(401, message), {"www-authenticate": "Bearer"})

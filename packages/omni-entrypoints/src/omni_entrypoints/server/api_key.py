"""Which requests need the API key, and where they may carry it."""

import hmac
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from omni_entrypoints.server.errors import HttpError, error_response

SUBPROTOCOL = "openai-insecure-api-key."
"""Followed by the key. A browser cannot give a WebSocket any other header."""


def is_allowed(scope: Scope, keys: Collection[str]) -> bool:
    scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    given = [token] if scheme.lower() == b"bearer" else []
    # Only the first, so that one handshake cannot try many keys.
    offered = [name for name in scope.get("subprotocols", ()) if name.startswith(SUBPROTOCOL)][:1]
    given += [name.removeprefix(SUBPROTOCOL).encode() for name in offered]
    return not keys or any(hmac.compare_digest(one, key.encode()) for one in given for key in keys)


def require_key(app: ASGIApp, keys: Collection[str], probes: Collection[str]) -> ASGIApp:
    """On every path but `probes` and the playground's files."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["path"] == "/" or scope["path"].startswith("/playground/")
        if scope["path"] in probes or is_page or is_allowed(scope, keys):
            await app(scope, receive, send)
        else:
            error = HttpError(401, "Missing or wrong API key. Send it as `Authorization: Bearer KEY`.")
            await error_response(error, {"www-authenticate": "Bearer"})(scope, receive, send)

    return guarded if keys else app

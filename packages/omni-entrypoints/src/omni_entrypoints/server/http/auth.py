"""Who may use the server: API keys, and the origins of web pages."""

import hmac
import logging
from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_core import ConfigError
from omni_entrypoints.server.http.errors import HttpError, error_response
from omni_entrypoints.server.settings import Settings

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


def read_origins(entries: Collection[str]) -> tuple[str, ...]:
    """Parse `--allowed-origins` values, each a JSON list or a comma-separated list."""
    origins = []
    for entry in entries:
        try:
            names = msgspec.json.decode(entry, type=list[str]) if entry.startswith("[") else entry.split(",")
            for name in (name.strip().lower().removesuffix("/") for name in names):
                parts = urlsplit(name)
                if name != "*" and (
                    not parts.netloc or "*" in name or name != f"{parts.scheme}://{parts.netloc}"
                ):
                    raise ValueError(f"{name!r:.80} is no origin")
                origins.append(name)
        except ValueError as error:
            raise ConfigError(
                f"Bad --allowed-origins: {error}. Give * or origins such as http://localhost:3000."
            ) from None
    return tuple(origins)


def guard_origins(app: ASGIApp, settings: Settings, changing: Collection[str]) -> ASGIApp:
    """Apply CORS, and refuse foreign origins on WebSockets and on writes to paths that begin with one of
    `changing`: a browser opens a socket or posts a form for any page without a preflight.

    A page that holds a client secret was given it by someone who may use the server, so its origin is free.
    """
    allowed = settings.allowed_origins

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        acts = scope["type"] == "websocket" or (
            scope["method"] not in ("GET", "HEAD", "OPTIONS") and scope["path"].startswith(tuple(changing))
        )
        is_exempt = not acts or SECRET_SESSION in scope or "*" in allowed
        if origin is None or is_exempt or origin.lower() in allowed:
            return await app(scope, receive, send)
        host = headers.get("host", "").lower()
        is_own = origin.lower() in (f"http://{host}", f"https://{host}")
        if is_own and not _may_be_rebound(scope, host, settings):
            return await app(scope, receive, send)
        message = f"Pages of {origin!r:.200} may not use this route. Name that origin in --allowed-origins."
        await error_response(HttpError(403, message))(scope, receive, send)

    if not allowed:
        return guarded
    return CORSMiddleware(guarded, allowed, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])


def _may_be_rebound(scope: Scope, host: str, settings: Settings) -> bool:
    """Whether this may be DNS rebinding: a foreign name that points at loopback looks same-origin."""
    if settings.api_keys or not ip_address(scope["server"][0]).is_loopback:
        return False
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name != "localhost" and not name.endswith(".localhost"):
            ip_address(name)
    except ValueError:
        return True
    return False

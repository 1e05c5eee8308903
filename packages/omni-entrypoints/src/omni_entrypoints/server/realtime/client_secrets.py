"""`POST /v1/realtime/client_secrets`: short-lived keys for browsers, which open realtime sockets only."""

import hashlib
import heapq
import secrets
import time
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.auth import SECRET_SESSION, is_allowed, offered_keys, unauthorized
from omni_entrypoints.server.http.body import read, require
from omni_entrypoints.server.http.endpoint import Reply, send_json
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.realtime.dialogue import Dialogue
from omni_entrypoints.server.realtime.history import History
from omni_entrypoints.server.realtime.openai_session import SessionConfig
from omni_entrypoints.server.realtime.openai_shapes import Strict

SOCKET_PATH = "/v1/realtime"
PATH = f"{SOCKET_PATH}/client_secrets"
PREFIX = "ek_"
"""The prefix of OpenAI's secrets. Its browser clients refuse any other key."""
DEFAULT_SECONDS = 600
MAX_SESSION_BYTES = 1 << 20
MAX_STORE_BYTES = 64 << 20
ENTRY_BYTES = 512
"""The memory that a secret is counted as using, beside its session."""


class Expiry(Strict):
    anchor: Literal["created_at"] | None = None
    seconds: Annotated[int, msgspec.Meta(ge=10, le=7200)] | None = None


class ClientSecretBody(Strict):
    expires_after: Expiry | None = None
    session: dict[str, Any] | None = None


class ClientSecrets:
    """The secrets that have not expired, each with its session as JSON. Only their digests are kept.

    A signed secret would need no store, but instructions and tools do not fit in a handshake's header.
    """

    def __init__(self) -> None:
        self._sessions: dict[bytes, bytes] = {}
        self._expiries: list[tuple[int, bytes]] = []
        self._bytes = 0

    async def create(self, session: bytes, seconds: int) -> tuple[str, int]:
        """A new secret, and the Unix time at which it expires."""
        self._drop_expired()
        if self._bytes + len(session) + ENTRY_BYTES > MAX_STORE_BYTES:
            raise HttpError(
                429,
                f"Unexpired client secrets fill {MAX_STORE_BYTES >> 20} MiB. Try again later, "
                "and ask for a shorter expires_after.",
            )
        secret, expires_at = PREFIX + secrets.token_hex(24), int(time.time()) + seconds
        digest = hashlib.sha256(secret.encode()).digest()
        self._sessions[digest] = session
        self._bytes += len(session) + ENTRY_BYTES
        heapq.heappush(self._expiries, (expires_at, digest))
        return secret, expires_at

    async def session_of(self, secret: bytes) -> bytes | None:
        self._drop_expired()
        return self._sessions.get(hashlib.sha256(secret).digest())

    def _drop_expired(self) -> None:
        while self._expiries and self._expiries[0][0] <= time.time():
            _, digest = heapq.heappop(self._expiries)
            self._bytes -= len(self._sessions.pop(digest)) + ENTRY_BYTES


def routes(context: ServerContext, store: ClientSecrets) -> list[BaseRoute]:
    async def create(context: ServerContext, data: bytes, reply: Reply) -> None:
        body = await read(data or b"{}", ClientSecretBody)
        given = {key: value for key, value in (body.session or {}).items() if (key, value) != ("type", None)}
        session = msgspec.json.encode(given)
        require([("session", len(session) <= MAX_SESSION_BYTES, f"may take {MAX_SESSION_BYTES >> 20} MiB")])
        config = SessionConfig(Dialogue(context.engine, History()), context.settings)
        await config.apply(await config.checked(given))
        seconds = (body.expires_after or Expiry()).seconds or DEFAULT_SECONDS
        secret, expires_at = await store.create(session, seconds)
        created = {"value": secret, "expires_at": expires_at, "session": config.shown}
        await send_json(reply, created, {"cache-control": "no-store"})

    return [context.post(PATH, create, ClientSecretBody)]


def admit_secrets(app: ASGIApp, store: ClientSecrets, keys: Collection[str]) -> ASGIApp:
    """Marks a realtime socket that has a valid secret for the guards in `app`, and refuses any other use.

    A server without `keys` does so too, or an expired secret would open a session without its options.
    """

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        secret = next((key for key in offered_keys(scope) if key.startswith(PREFIX.encode())), None)
        if secret is None or (keys and is_allowed(scope, keys)):
            answer = app
        elif (scope["type"], scope["path"]) != ("websocket", SOCKET_PATH):
            answer = unauthorized(f"A client secret opens only the WebSocket {SOCKET_PATH}. Use the API key.")
        elif (session := await store.session_of(secret)) is None:
            answer = unauthorized(
                f"The client secret is wrong or has expired. Get a new one from POST {PATH}."
            )
        else:
            answer, scope[SECRET_SESSION] = app, session
        await answer(scope, receive, send)

    return guarded

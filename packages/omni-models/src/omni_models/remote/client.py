"""The HTTP calls to a chat server, and its failures as Omni's errors."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from omni_core.errors import (
    ConfigError,
    InvalidRequestError,
    OmniError,
    OverloadedError,
    RequestTimeoutError,
    UpstreamError,
    first_line,
)
from omni_models.remote.reply import Reply, error_message
from omni_models.remote.server import KEY_VARIABLE, ChatServer

CONNECT_SECONDS = 10
END_SECONDS = 0.02
MAX_EVENT_BYTES = 1 << 20
MAX_ERROR_BYTES = 1 << 14

logger = logging.getLogger(__name__)


class _Model(msgspec.Struct):
    id: str
    parent: str | None = None
    """Set for an adapter."""


class _Models(msgspec.Struct):
    data: list[_Model]


class _WouldSpeak(Exception):
    """The reply's end would wait for speech that nobody wants, and none of its text has been used yet."""


def open_session(server: ChatServer) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers=server.headers,
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),  # One caller's turn must leave nothing for another's.
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
        read_bufsize=MAX_EVENT_BYTES // 2,  # A line may fill it twice.
        trust_env=True,
    )


async def only_model(server: ChatServer) -> str:
    """The name of the one model that the server lists."""
    try:
        async with (
            asyncio.timeout(CONNECT_SECONDS),
            open_session(server) as session,
            session.get(f"{server.base_url}/models", allow_redirects=False) as response,
        ):
            await _check(server, response)
            models = msgspec.json.decode(await response.read(), type=_Models).data
    except (aiohttp.ClientError, OSError, ValueError, OmniError) as error:
        cause = str(error) if isinstance(error, OmniError) else server.without_key(first_line(error))
        raise ConfigError(
            f"Cannot list the models at {server.base_url} ({cause}). Check the thinker's URL and start its "
            "server first, or name its model with --remote-model."
        ) from None
    if len(names := [model.id for model in models if not model.parent]) != 1:
        listed = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
        raise ConfigError(
            f"{server.base_url} lists {len(names)} models ({listed:.400}). Name one with --remote-model."
        )
    return names[0]


async def complete(
    server: ChatServer,
    session: aiohttp.ClientSession,
    body: bytes,
    timeout: float,
    write: Callable[[str], None],
) -> Reply:
    """Stream a reply's text to `write`. Cancelling this closes the connection, which aborts the request."""
    reply, is_told = Reply(), server.may_speak
    # Some hosted APIs refuse this field, so only a server that needs it gets it.
    sent = body[:-1] + b', "modalities": ["text"]}' if is_told else body
    try:
        async with asyncio.timeout(timeout) as deadline, await _post(server, session, sent) as response:
            await _check(server, response)
            if response.content_type != "text/event-stream":
                raise UpstreamError(
                    f"The thinker's server answered with {response.content_type:.80}, and no stream. "
                    "Check the thinker's URL."
                )
            async for line in response.content:
                if not line.startswith(b"data:") or not (data := line[5:].strip()):
                    continue
                if data == b"[DONE]":
                    break
                size, text = reply.size, reply.add(data)
                server.may_speak |= reply.has_modalities
                if reply.has_modalities and not (is_told or size):
                    raise _WouldSpeak
                if text:
                    write(text)
                if reply.size > size:  # Comments and empty chunks could keep a stalled stream open for ever.
                    deadline.reschedule(asyncio.get_running_loop().time() + timeout)
            else:
                if not reply.reason:
                    raise UpstreamError("The thinker's server ended its stream before the answer. Try again.")
            if text := reply.finish():
                write(text)
            with suppress(TimeoutError, aiohttp.ClientError):  # Only then is the connection used again.
                await asyncio.wait_for(response.content.wait_eof(), END_SECONDS)
    except _WouldSpeak:
        return await complete(server, session, body, timeout, write)
    except (aiohttp.ClientError, HttpProcessingError) as error:
        # The cause names the host, which is not for the caller to know.
        logger.warning("The thinker at %s failed: %s", server.base_url, server.without_key(first_line(error)))
        raise UpstreamError("The connection to the thinker's server failed. Try again.") from None
    except TimeoutError:
        raise RequestTimeoutError(
            f"The thinker's server wrote nothing for {timeout:g} s. Try again, or raise step_timeout."
        ) from None
    except OmniError as error:
        raise type(error)(f"{server.without_key(str(error)):.500}", error.param) from None
    return reply


async def _post(server: ChatServer, session: aiohttp.ClientSession, body: bytes) -> aiohttp.ClientResponse:
    url, headers = f"{server.base_url}/chat/completions", {"Content-Type": "application/json"}
    try:
        return await session.post(url, data=body, headers=headers, allow_redirects=False)
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
        if isinstance(error, aiohttp.ClientConnectorError):
            raise
        # Servers close a connection after a few idle seconds, which is just when the next turn comes.
        return await session.post(url, data=body, headers=headers, allow_redirects=False)


async def _check(server: ChatServer, response: aiohttp.ClientResponse) -> None:
    if (status := response.status) == 200:
        return
    if status in (401, 403):  # Such a reply often quotes part of the key.
        raise UpstreamError(f"The thinker's server refused the key ({status}). Check {KEY_VARIABLE}.")
    said = server.without_key(error_message(await _start_of(response)))
    if status == 429:
        raise OverloadedError(f"The thinker's server is rate-limited. Try again later. It says: {said:.400}")
    if status in (400, 413, 422):
        raise InvalidRequestError(f"The thinker's server refused the request: {said:.400}")
    raise UpstreamError(f"The thinker's server answered {status}: {said or response.reason!s:.400}")


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial

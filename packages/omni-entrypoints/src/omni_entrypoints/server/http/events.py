"""The ways to reply: one JSON object, a stream of bytes, or server-sent events."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec

from omni_core import OmniError
from omni_entrypoints.server.http.endpoint import Reply
from omni_entrypoints.server.http.errors import describe

SSE = "text/event-stream"
# The second keeps nginx from holding chunks back.
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
Json = dict[str, Any]
"""A JSON object. msgspec writes any bytes in it as base64."""


async def send_json(reply: Reply, value: Json, headers: Mapping[str, object] | None = None) -> None:
    await reply.whole("application/json", msgspec.json.encode(value), headers)


async def send_stream(
    reply: Reply,
    media_type: str,
    chunks: AsyncGenerator[bytes, None],
    headers: Mapping[str, object] | None = None,
    error_event: Callable[[OmniError], bytes] | None = None,
) -> None:
    async with aclosing(chunks):
        # The headers wait for the first piece, so that an early failure still gets its status code.
        first = await anext(chunks, b"")
        await reply.start(media_type, {**STREAM_HEADERS, **(headers or {})})
        reply.error_event = error_event
        await reply.write(first)
        async for chunk in chunks:
            await reply.write(chunk)
    await reply.write(b"", last=True)


async def send_events(reply: Reply, events: AsyncGenerator[Json, None]) -> None:
    """Send server-sent events as OpenAI's text routes do, ending with `[DONE]`."""

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            async for event in events:
                yield data_line(event)
        yield b"data: [DONE]\n\n"

    await send_stream(reply, SSE, lines(), error_event=lambda error: data_line({"error": describe(error)}))


def named_event(kind: str, **fields: object) -> bytes:
    """An event whose `event:` line repeats its type."""
    return b"event: %s\n%s" % (kind.encode(), data_line({"type": kind, **fields}))


def data_line(event: Json) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(event)

"""Replies in JSON: one object, or server-sent events as OpenAI's text routes send them."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec

from omni_entrypoints.server.errors import describe
from omni_entrypoints.server.exchange import Reply

# The second keeps nginx from holding chunks back.
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
Json = dict[str, Any]
"""msgspec writes bytes in it as base64."""


async def send_json(reply: Reply, value: Json, headers: Mapping[str, object] | None = None) -> None:
    await reply.whole("application/json", msgspec.json.encode(value), headers)


async def send_events(reply: Reply, events: AsyncGenerator[Json, None]) -> None:
    async with aclosing(events):
        # The headers wait for the first event, so that an early failure still gets its status code.
        event = await anext(events, None)
        await reply.start("text/event-stream", STREAM_HEADERS)
        reply.error_event = lambda error: _line({"error": describe(error)})
        while event is not None:
            await reply.write(_line(event))
            event = await anext(events, None)
    await reply.write(b"data: [DONE]\n\n", last=True)


def _line(event: Json) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(event)

"""Reads and checks a speech or chat reply, and times its chunks."""

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
import msgspec

from omni_entrypoints.bench.formats import METERS, BadReplyError
from omni_entrypoints.bench.stats import Chunk
from omni_entrypoints.bench.workload import Chat, Workload


class RefusedError(Exception):
    """429: the server is full."""

    def __init__(self, retry_after: str) -> None:
        # The header may also be a date, or missing.
        self.seconds = float(retry_after) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", retry_after) else 1.0


@dataclass
class Received:
    chunks: list[Chunk] = field(default_factory=list)
    texts: list[float] = field(default_factory=list)
    tokens: int = 0


async def read(response: aiohttp.ClientResponse, workload: Workload) -> Received:
    if response.status == 429:
        await _cause(response)  # Read to its end, the connection can be used again.
        raise RefusedError(response.headers.get("Retry-After", ""))
    if response.status != 200:
        raise BadReplyError(f"HTTP {response.status}: {await _cause(response) or response.reason}")
    if workload.chat:
        return await _read_chat(response, workload.chat, workload.sample_rate)
    return Received(await _read_audio(response, workload))


async def _cause(response: aiohttp.ClientResponse) -> str:
    try:
        body = await response.content.readexactly(4096)
    except asyncio.IncompleteReadError as short:
        body = short.partial
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:300]
    except (msgspec.DecodeError, ValueError, KeyError, TypeError, RecursionError):
        return body.decode(errors="replace")[:300]


async def _read_audio(response: aiohttp.ClientResponse, workload: Workload) -> list[Chunk]:
    meter = METERS[workload.body["response_format"]](workload.sample_rate)
    if response.content_type not in meter.media_types:
        raise BadReplyError(f"the reply is {response.content_type}, not {meter.name}")
    totals = [(0.0, 0)]
    # Unlike `iter_any`, this never joins two of the server's chunks, so the first keeps its size.
    async for data, _ in response.content.iter_chunks():
        arrived = time.monotonic()
        meter.add(data)
        if meter.samples > totals[-1][1]:
            totals.append((arrived, meter.samples))
    meter.finish()
    if not meter.samples:
        raise BadReplyError("the reply holds no audio")
    expected = workload.expected_samples(meter.rate) or meter.samples
    # A codec's own rate may differ from the one that the length was rounded at.
    if not expected - meter.padding // 100 <= meter.samples <= expected + meter.padding:
        raise BadReplyError(f"expected {expected} samples, got {meter.samples}")
    return [
        Chunk(arrived, (min(total, expected) - before) / meter.rate)
        for (_, before), (arrived, total) in pairwise(totals)
        if before < expected  # The rest is the encoder's padding.
    ]


class _AudioData(msgspec.Struct):
    data: bytes | None = None
    transcript: str | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    audio: _AudioData | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    token_ids: list[int] | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Error(msgspec.Struct):
    message: str


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    modality: str | None = None
    usage: _Usage | None = None
    error: _Error | None = None


async def _read_chat(response: aiohttp.ClientResponse, chat: Chat, sample_rate: int) -> Received:
    """Read a chat stream in OpenAI's format or vLLM-Omni's."""
    if response.content_type != "text/event-stream":
        raise BadReplyError(f"the reply is {response.content_type}, not a stream of events")
    received, done = Received(), False
    async for data in _events(response):
        if done := data == b"[DONE]":
            continue
        try:
            _note(msgspec.json.decode(data, type=_Event), received, sample_rate)
        except (ValueError, RecursionError) as error:
            raise BadReplyError(f"an event is not a chat chunk: {error!s:.200}") from None
    if not done:
        raise BadReplyError("the stream ended without [DONE]")
    if not received.texts:
        raise BadReplyError("the reply holds no text")
    if chat.speaks and not received.chunks:
        raise BadReplyError("the reply holds no audio")
    if chat.tokens not in (None, received.tokens):
        raise BadReplyError(f"expected {chat.tokens} tokens, got {received.tokens}")
    return received


def _note(event: _Event, received: Received, sample_rate: int) -> None:
    if event.error:
        raise BadReplyError(f"in mid-stream: {event.error.message:.300}")
    if event.usage:
        received.tokens = event.usage.completion_tokens
    for choice in event.choices:
        content, audio = choice.delta.content, choice.delta.audio or _AudioData()
        if event.modality == "audio":
            content, audio = None, _AudioData(base64.b64decode(content or ""))
        # A token may have no text: part of a character, or an id of random weights that no word has.
        if content or audio.transcript or choice.token_ids:
            received.texts.append(time.monotonic())
        if audio.data:
            received.chunks.append(Chunk(time.monotonic(), len(audio.data) // 2 / sample_rate))


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield each event's data. aiohttp's `readline` refuses a line as long as a chunk of audio."""
    pending: list[bytes] = []
    async for data in response.content.iter_any():
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, pending = b"".join([*pending, end]), []
            if line.startswith(b"data:"):
                yield line[5:].strip()
        pending.append(rest)

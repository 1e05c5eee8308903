"""A client process: it sends its share of the load, checks each reply, and times its chunks."""

import asyncio
import base64
import contextlib
import gc
import os
import random
import re
import signal
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from multiprocessing import parent_process
from multiprocessing.connection import Connection

import aiohttp
import msgspec
import uvloop

from omni_entrypoints.bench.stats import Chunk, Record
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Chat, Workload, arrivals
from omni_entrypoints.server.http import open_files

_LEAST_PAUSE = 0.05  # seconds before a refused request is sent again, whatever Retry-After says
_PCM_TYPES = {"audio/pcm", "audio/x-pcm", "audio/raw", "audio/x-raw", "audio/l16", "application/octet-stream"}


def main(workload: Workload, process: int, pipe: Connection) -> None:
    """Report ready, then twice wait for a start time and send back records: warm-up, and the timed run."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends this process
    open_files.raise_limit()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        uvloop.run(_run(workload, process, pipe))


async def _run(workload: Workload, process: int, pipe: Connection) -> None:
    if parent := parent_process():
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if workload.api_key is not None:
        headers["Authorization"] = f"Bearer {workload.api_key}"
    # Idle connections are dropped sooner than servers drop them (uvicorn: 5 s), or a request could race that.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(total=None)
    ) as session:
        client = _Client(workload, session)
        clients = workload.clients(process)
        # Negative indices give the warm-up texts of its own, so that it fills no cache for the timed run.
        warmup = [-1 - index for index in workload.share(process, workload.warmup)]
        timed = workload.share(process, workload.requests)
        offsets = arrivals(workload.rate, workload.requests, workload.seed) if workload.rate else None
        client.prepare([*warmup, *timed])
        gc.freeze()  # a full collection over the imported modules would show as the server's latency
        pipe.send(None)

        await _sleep_until(await asyncio.to_thread(pipe.recv))
        pipe.send(await client.by_concurrency(iter(warmup), clients))

        start = await asyncio.to_thread(pipe.recv)
        await _sleep_until(start)
        cpu = time.process_time()
        if offsets is None:
            records = await client.by_concurrency(iter(timed), clients)
        else:
            records = await client.by_schedule({index: start + offsets[index] for index in timed})
        pipe.send((records, time.process_time() - cpu))


async def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:  # the loop's timers round to milliseconds
        await asyncio.sleep(left)


class _Client:
    def __init__(self, workload: Workload, session: aiohttp.ClientSession) -> None:
        self._workload, self._session = workload, session
        self._prepared: dict[int, bytes] = {}

    def prepare(self, indices: list[int]) -> None:
        """Build bodies with media in advance: encoding them later would delay reading other replies."""
        if self._workload.clip_seconds or (self._workload.chat and self._workload.chat.media):
            self._prepared = {index: self._body(index) for index in indices}

    async def by_concurrency(self, indices: Iterator[int], clients: int) -> list[Record]:
        async def one_after_another() -> list[Record]:
            return [await self._request(index) for index in indices]

        batches = await asyncio.gather(*(one_after_another() for _ in range(clients)))
        return [record for batch in batches for record in batch]

    async def by_schedule(self, due: dict[int, float]) -> list[Record]:
        tasks = []
        for index, moment in due.items():
            await _sleep_until(moment)
            tasks.append(asyncio.create_task(self._request(index, moment)))
        return await asyncio.gather(*tasks)

    async def _request(self, index: int, due: float | None = None) -> Record:
        """After a 429, a request that was `due` at a set time is given up, and any other is sent again."""
        workload = self._workload
        body = self._prepared.pop(index, None) or self._body(index)
        received, failure, refusals = None, None, 0
        sent = time.monotonic()
        try:
            async with asyncio.timeout(workload.timeout):
                while received is None:
                    try:
                        async with self._session.post(
                            workload.url, data=body, allow_redirects=False
                        ) as reply:
                            received = await read(reply, workload)
                    except RefusedError as refusal:
                        refusals += 1
                        if due is not None:
                            return Record(
                                sent, time.monotonic(), [], lag=sent - due, refusals=1, turned_away=True
                            )
                        # Clients that were refused together must not all come back together.
                        await asyncio.sleep(max(refusal.seconds, _LEAST_PAUSE) * random.uniform(1, 1.5))
        except BadReplyError as error:
            failure = str(error)
        except TimeoutError:
            failure = f"not finished within --timeout ({workload.timeout:g} s)"
            failure += ", after HTTP 429" if refusals else ""
        except aiohttp.ClientPayloadError:
            failure = "the stream broke off"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            failure = f"{type(error).__name__}: {error}"
        received, lag = received or Received(), 0.0 if due is None else sent - due
        return Record(
            sent, time.monotonic(), received.chunks, failure, lag, received.texts, received.tokens, refusals
        )

    def _body(self, index: int) -> bytes:
        workload = self._workload
        own: dict[str, object] = {}
        if workload.chat or workload.clip_seconds:
            from omni_entrypoints.bench import media  # other clients need no NumPy
        if workload.chat:
            own["messages"] = media.messages(workload.chat, workload.seed, index)
        else:
            own["input"] = text(workload.seed, index)
        if workload.clip_seconds:
            own |= media.voice_to_clone(workload.clip_seconds, workload.seed, index)
        if workload.voices:
            own["voice"] = workload.voices[index % len(workload.voices)]
        return msgspec.json.encode(workload.body | own)


class BadReplyError(Exception):
    pass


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
    if response.content_type not in _PCM_TYPES:
        raise BadReplyError(f"the reply is {response.content_type}, not raw pcm")
    return Received(await _read_audio(response, workload.sample_rate, workload.expected_samples))


async def _cause(response: aiohttp.ClientResponse) -> str:
    try:
        body = await response.content.readexactly(4096)
    except asyncio.IncompleteReadError as short:
        body = short.partial
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:300]
    except (msgspec.DecodeError, ValueError, KeyError, TypeError, RecursionError):
        return body.decode(errors="replace")[:300]


async def _read_audio(
    response: aiohttp.ClientResponse, sample_rate: int, expected: int | None
) -> list[Chunk]:
    chunks, size, head = [], 0, b""
    # Unlike `iter_any`, this never joins two of the server's chunks, so the first keeps its size.
    async for data, _ in response.content.iter_chunks():
        if samples := (size + len(data)) // 2 - size // 2:
            chunks.append(Chunk(time.monotonic(), samples / sample_rate))
        if size < 4:
            head += data[:4]
        size += len(data)
    if head.startswith(b"RIFF"):
        raise BadReplyError("the reply is a WAV file, not raw pcm")
    if size % 2:
        raise BadReplyError("the reply ends in the middle of a sample")
    if not size:
        raise BadReplyError("the reply holds no audio")
    if expected is not None and size // 2 != expected:
        raise BadReplyError(f"expected {expected} samples, got {size // 2}")
    return chunks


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

"""A live call in OpenAI's Realtime API: a caller speaks in real time, commits, and hears the answer."""

import asyncio
import random
import time
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from omni_entrypoints.bench.formats import BadReplyError
from omni_entrypoints.bench.stats import Chunk, Record
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Workload
from omni_entrypoints.telemetry.playback import Player

RATE = 8000
PACKET = 160
"""Samples in one message: 20 ms, as a telephone line sends them."""
_SOFTER = bytes(code | 0x20 for code in range(256))
"""Keeps random mu-law codes within a quarter of full scale."""


class _Error(msgspec.Struct):
    message: str = ""


class _Details(msgspec.Struct):
    error: _Error | None = None


class _Response(msgspec.Struct):
    status: str = ""
    status_details: _Details | None = None


class _Event(msgspec.Struct):
    type: str
    delta: str = ""
    error: _Error | None = None
    response: _Response | None = None


async def sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:  # the loop's timers round to milliseconds
        await asyncio.sleep(max(left, 0.001))


def _message(type: str, **fields: Any) -> str:
    return msgspec.json.encode({"type": type, **fields}).decode()


class Caller:
    """One call, whose messages are made in advance. A warm-up's is one turn, sent all at once."""

    def __init__(self, workload: Workload, index: int) -> None:
        assert workload.call
        call, draw = workload.call, random.Random(f"{workload.seed}/{index}")
        self._workload, self._paced = workload, index >= 0
        session = workload.body | {"instructions": text(workload.seed, index, workload.words)}
        self._update = _message("session.update", session=session)
        self._turns = [
            [
                _message("input_audio_buffer.append", audio=draw.randbytes(PACKET).translate(_SOFTER))
                for _ in range(round(call.seconds * RATE / PACKET))
            ]
            for _ in range(call.turns if self._paced else 1)
        ]
        self._events: asyncio.Queue[tuple[float, _Event] | BadReplyError] = asyncio.Queue()

    async def call(self, session: aiohttp.ClientSession) -> list[Record]:
        """A record for each turn, from its commit. A call that breaks off fails all its remaining turns."""
        records: list[Record] = []
        failure, began = None, time.monotonic()
        try:
            async with (
                asyncio.timeout(self._workload.timeout),
                session.ws_connect(self._workload.url) as socket,
            ):
                reading = asyncio.create_task(self._read(socket))
                try:
                    await self._converse(socket, records)
                finally:
                    reading.cancel()
                    with suppress(asyncio.CancelledError):
                        await reading
        except BadReplyError as error:
            failure = str(error)
        except TimeoutError:
            failure = f"not finished within --timeout ({self._workload.timeout:g} s)"
        except aiohttp.WSServerHandshakeError as error:
            failure = f"HTTP {error.status} in place of a WebSocket"
        except (aiohttp.ClientError, OSError) as error:
            failure = f"{type(error).__name__}: {error}"
        return records + [Record(began, time.monotonic(), [], failure)] * (len(self._turns) - len(records))

    async def _converse(self, socket: aiohttp.ClientWebSocketResponse[Any], records: list[Record]) -> None:
        await socket.send_str(self._update)
        while (await self._next())[1].type != "session.updated":
            pass
        due = time.monotonic()
        for packets in self._turns:
            for packet in packets:
                if self._paced:
                    await sleep_until(due := due + PACKET / RATE)
                await socket.send_str(packet)
            committed = time.monotonic()
            await socket.send_str(_message("input_audio_buffer.commit"))
            await socket.send_str(_message("response.create"))
            chunks, failure = await self._answer()
            records.append(Record(committed, time.monotonic(), chunks, failure, lag=committed - due))
            player = Player(rate=1)
            for arrived, seconds in chunks:
                player.play(seconds, arrived)
            due = max(player.due, time.monotonic())

    async def _answer(self) -> tuple[list[Chunk], str | None]:
        chunks = []
        while True:
            arrived, event = await self._next()
            if event.type == "response.output_audio.delta":
                if samples := len(event.delta.rstrip("=")) * 3 // 4:
                    chunks.append(Chunk(arrived, samples / RATE))
            elif event.type == "response.done" and (response := event.response):
                if response.status in ("completed", "incomplete"):
                    return chunks, None if chunks else "the reply holds no audio"
                error = (response.status_details and response.status_details.error) or _Error()
                return [], f"the response is {response.status:.20}: {error.message:.300}"

    async def _next(self) -> tuple[float, _Event]:
        if isinstance(item := await self._events.get(), BadReplyError):
            raise item
        if item[1].type == "error":
            raise BadReplyError(f"an error event: {(item[1].error or _Error()).message:.300}")
        return item

    async def _read(self, socket: aiohttp.ClientWebSocketResponse[Any]) -> None:
        """Reads while the caller speaks too, which answers the server's pings."""
        cause = "the server closed the socket"
        try:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.ERROR:
                    break
                self._events.put_nowait((time.monotonic(), msgspec.json.decode(message.data, type=_Event)))
        except (ValueError, RecursionError) as error:
            cause = f"a message is not a realtime event: {error!s:.200}"
        self._events.put_nowait(BadReplyError(cause))

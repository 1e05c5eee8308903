"""A live call in OpenAI's Realtime API: a caller speaks in real time, and hears the answer."""

import asyncio
import itertools
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec

from omni_entrypoints.bench.formats import BadReplyError
from omni_entrypoints.bench.recordings import PACKET_SECONDS, Line
from omni_entrypoints.bench.stats import Chunk, Record
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import Workload
from omni_entrypoints.telemetry.playback import Player

ANSWER_SECONDS = 20
"""How long after a caller's last word a server with turn detection may take to begin a response."""
AUDIO = ("response.output_audio.delta", "response.audio.delta")
"""The second is the name in OpenAI's beta, which some servers still send."""
TEXT = ("response.output_audio_transcript.delta", "response.audio_transcript.delta")
_Socket = aiohttp.ClientWebSocketResponse[Any]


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
    session: Any = None


async def sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:  # the loop's timers round to milliseconds
        await asyncio.sleep(max(left, 0.001))


def _message(type: str, **fields: Any) -> str:
    return msgspec.json.encode({"type": type, **fields}).decode()


def _appends(packets: list[bytes]) -> list[str]:
    return [_message("input_audio_buffer.append", audio=packet) for packet in packets]


def _played(chunks: list[Chunk]) -> float:
    """When a caller has heard an answer out."""
    player = Player(rate=1)
    for arrived, seconds in chunks:
        player.play(seconds, arrived)
    return player.due


class Caller:
    """One call, whose messages are made in advance. A warm-up's is one turn, and if the caller commits it is
    sent all at once."""

    def __init__(self, workload: Workload, index: int) -> None:
        assert workload.call
        self._workload, self._paced = workload, index >= 0
        self._detection = workload.body["audio"]["input"]["turn_detection"]
        session = workload.body | {"instructions": text(workload.seed, index, workload.words)}
        self._update = _message("session.update", session=session)
        line, count = Line(workload, index), workload.call.turns if self._paced else 1
        self._turns = [(_appends(packets), seconds) for packets, seconds in map(line.turn, range(count))]
        self._quiet = _appends(line.quiet()) if self._detection else []
        self._bytes_per_second = line.bytes_per_second
        self._events: asyncio.Queue[tuple[float, _Event] | BadReplyError] = asyncio.Queue()

    async def call(self, session: aiohttp.ClientSession) -> list[Record]:
        """A record for each turn, from its speech's end. A call that breaks off fails its remaining turns."""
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

    async def _converse(self, socket: _Socket, records: list[Record]) -> None:
        await socket.send_str(self._update)
        while (event := (await self._next())[1]).type != "session.updated":
            pass
        if not self._detection:
            return await self._commit_turns(socket, records)
        match event.session:
            case {"audio": {"input": {"turn_detection": {"type": used}}}} if used != self._detection["type"]:
                raise BadReplyError(f"the server runs {used!s:.40} in place of {self._detection['type']}")
        await self._stream_turns(socket, records)

    async def _commit_turns(self, socket: _Socket, records: list[Record]) -> None:
        due = time.monotonic()
        for packets, _ in self._turns:
            for packet in packets:
                if self._paced:
                    await sleep_until(due := due + PACKET_SECONDS)
                await socket.send_str(packet)
            committed = time.monotonic()
            await socket.send_str(_message("input_audio_buffer.commit"))
            await socket.send_str(_message("response.create"))
            records.append(replace(await self._answer(committed), lag=committed - due))
            due = max(_played(records[-1].chunks), time.monotonic())

    async def _stream_turns(self, socket: _Socket, records: list[Record]) -> None:
        """Packets flow all the time, as from a microphone. Each leaves when its last sample is spoken."""
        due = time.monotonic()
        for number, (packets, speech_seconds) in enumerate(self._turns, 1):
            answer = asyncio.create_task(self._detected_answer(due + speech_seconds))
            lag, heard_at = 0.0, math.inf
            try:
                for count, packet in enumerate(itertools.chain(packets, itertools.cycle(self._quiet))):
                    if answer.done() and heard_at == math.inf:
                        heard_at = _played(answer.result().chunks) if number < len(self._turns) else due
                    if count >= len(packets) and due >= heard_at:
                        break
                    await sleep_until(due := due + PACKET_SECONDS)
                    lag = max(lag, time.monotonic() - due)
                    await socket.send_str(packet)
            finally:
                answer.cancel()
            records.append(replace(answer.result(), lag=lag))

    async def _detected_answer(self, spoken: float) -> Record:
        """The first response that begins after the last word, and that the end of the speech does not cancel.
        One that begins sooner answers a part of the turn."""
        ended, cut_off = None, False
        while True:
            try:
                async with asyncio.timeout(spoken + ANSWER_SECONDS - time.monotonic()):
                    arrived, event = await self._next()
            except TimeoutError:
                failure = f"no response began within {ANSWER_SECONDS} s of the last word"
                return Record(spoken, time.monotonic(), [], failure)
            if event.type == "input_audio_buffer.speech_stopped":
                cut_off, ended = cut_off or ended is not None, arrived
            elif event.type == "response.created" and arrived >= spoken:
                record = await self._answer(spoken)
                if not (record.failure or "").startswith("the response is cancelled"):
                    return replace(record, turn_ended=ended, cut_off=cut_off)

    async def _answer(self, spoken: float) -> Record:
        chunks, texts = [], []
        while True:
            arrived, event = await self._next()
            if event.type in AUDIO:
                if size := len(event.delta.rstrip("=")) * 3 // 4:
                    chunks.append(Chunk(arrived, size / self._bytes_per_second))
            elif event.type in TEXT:
                texts.append(arrived)
            elif event.type == "response.done" and (response := event.response):
                if response.status in ("completed", "incomplete"):
                    failure = None if chunks else "the reply holds no audio"
                    return Record(spoken, time.monotonic(), chunks, failure, texts=texts)
                error = (response.status_details and response.status_details.error) or _Error()
                failure = f"the response is {response.status:.20}: {error.message:.300}"
                return Record(spoken, time.monotonic(), [], failure)

    async def _next(self) -> tuple[float, _Event]:
        if isinstance(item := await self._events.get(), BadReplyError):
            raise item
        if item[1].type == "error":
            raise BadReplyError(f"an error event: {(item[1].error or _Error()).message:.300}")
        return item

    async def _read(self, socket: _Socket) -> None:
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

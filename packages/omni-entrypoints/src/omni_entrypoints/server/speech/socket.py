"""`WS /v1/audio/speech/stream`: speaks text while it is still being written."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from omni_core import InvalidRequestError, OmniError
from omni_core.request import Request
from omni_entrypoints.audio.writer import AudioFormat, Writer
from omni_entrypoints.engine.call import Call
from omni_entrypoints.engine.segments import MAX_CHARACTERS, saying
from omni_entrypoints.engine.speech_times import Timestamps
from omni_entrypoints.server.context import ServerContext, choose_model
from omni_entrypoints.server.http.body import decode, require
from omni_entrypoints.server.http.errors import SHUTTING_DOWN, HttpError
from omni_entrypoints.server.http.sockets import POLICY_VIOLATION, SERVICE_RESTART, Socket
from omni_entrypoints.server.speech.body import Fields, clips, default_format, parse, to_request
from omni_entrypoints.server.speech.chunks import AudioChunks
from omni_entrypoints.server.speech.speech import blocks, finish_reason, live_file, spool, word_timestamps
from omni_entrypoints.threads import offload, planning_seconds
from omni_models.processing.speech.plain import plain_text
from omni_models.processing.speech.sentences import Sentence, Splitter

CONFIG_SECONDS = 10
MAX_CONFIG_BYTES, MAX_TEXT_BYTES = 4 << 20, 128 << 10
MAX_UTTERANCES = 1024
"""The most utterances that may wait to be spoken."""
TYPES = ("session.config", "input.text", "input.done", "input.cancel", "session.close")
SLICE = 2048
"""Characters that are split without letting other work run."""
log = logging.getLogger("omni")


class Envelope(msgspec.Struct):
    type: str


class Signal(Envelope, forbid_unknown_fields=True):
    pass


class InputText(Signal):
    text: str


class Config(Fields, kw_only=True):
    type: str
    stream_audio: bool | None = None
    split_granularity: Literal["none", "sentence", "clause"] | None = None


@dataclass
class SessionOptions:
    """A checked `session.config`."""

    request: Request
    """The request template. Once something has been spoken, it holds what keeps the voice the same."""
    form: AudioFormat
    streams: bool
    granularity: str
    times_words: bool


@dataclass
class Utterance:
    """The text up to an `input.done` or an `input.cancel`."""

    index: int
    options: SessionOptions
    splitter: Splitter
    text: str = ""
    """The text so far, if it is not split into sentences."""
    sentences: deque[Sentence] = field(default_factory=deque)
    characters: int = 0
    """The number of characters received and not yet spoken."""
    has_speech: bool = False
    """Whether `text` has anything to say."""
    started: int = 0
    ended: bool = False
    cancelled: bool = False
    has_sent_audio: bool = False

    def queue(self, sentences: list[Sentence]) -> None:
        if self.options.granularity == "none":
            self.has_speech = self.has_speech or any(plain_text(sentence.text) for sentence in sentences)
            return
        for sentence in sentences:
            if plain_text(sentence.text):
                self.sentences.append(sentence)
            else:
                self.characters -= len(sentence.text)

    def end(self) -> None:
        self.queue(self.splitter.flush())
        if self.has_speech:
            self.sentences.append(Sentence(self.text))
        else:
            self.characters -= len(self.text)
        self.ended = True


async def speech_socket(context: ServerContext, socket: Socket) -> None:
    await _Session(context, socket).run()


class _Session:
    """One task listens while another speaks, so that a cancel is heard at once."""

    _options: SessionOptions

    def __init__(self, context: ServerContext, socket: Socket) -> None:
        self._engine, self._settings, self._socket = context.engine, context.settings, socket
        self._sampling = context.sampling
        self._utterances: deque[Utterance] = deque()
        self._count = 0
        self._call: Call | None = None
        self._changed = asyncio.Event()
        self._closing = self._handling = False

    async def run(self) -> None:
        try:
            data = await self._socket.receive(CONFIG_SECONDS)
            require([("session.config", _type(data) == "session.config", "must be the first message")])
            await self._configure(data)
        except TimeoutError:
            return await self._give_up(f"No session.config came within {CONFIG_SECONDS} s.")
        except OmniError as error:
            return await self._give_up(str(error))
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(self._listen()), group.create_task(self._wake_for_drain())
            await self._speak()
            for task in tasks:
                task.cancel()

    async def _wake_for_drain(self) -> None:
        await self._socket.wait_for_drain()
        self._changed.set()

    async def _give_up(self, message: str, code: int = POLICY_VIOLATION) -> None:
        self._socket.close_code = code
        await self._socket.send({"type": "error", "message": message})

    async def _listen(self) -> None:
        while True:
            data = await self._socket.receive(None)  # `_speak` has the deadline.
            self._handling = True
            try:
                await self._handle(data)
            except OmniError as error:
                await self._socket.send({"type": "error", "message": str(error)})
            self._handling = False
            self._changed.set()

    async def _handle(self, data: bytes) -> None:
        kind = _type(data)
        is_open = bool(self._utterances) and not self._utterances[-1].ended
        if kind == "session.config":
            require([(kind, not is_open, "must come between utterances: send input.done first")])
            return await self._configure(data)
        if kind == "input.text":
            return await self._add(decode(data, InputText).text)
        decode(data, Signal)
        if kind == "input.done":
            self._open().end()
        elif kind == "input.cancel":
            for utterance in self._utterances or [self._open()]:
                utterance.sentences.clear()
                utterance.ended = utterance.cancelled = True
                utterance.text, utterance.characters = "", 0
            if self._call:
                self._call.abort()
        else:
            self._closing = True

    async def _configure(self, data: bytes) -> None:
        config, engine = parse(data, Config), self._engine
        lora = choose_model(engine, self._settings, config.model, config.lora_scale).lora
        streams = bool(config.stream_audio)
        form = config.form("pcm" if streams else default_format(self._socket.openai))
        require([("stream_audio", form.is_raw or not streams, "needs response_format pcm, mulaw or alaw")])
        require([("word_timestamps", streams or not config.word_timestamps, "needs stream_audio")])
        reader, load = engine.pipeline.reader, clips(self._settings.access)
        request = await to_request(config, "Hello.", self._sampling, reader, load, lora)
        request = await engine.voices.resolve(request)
        await offload(planning_seconds(request), engine.orchestrator.plan, request)  # A bad field fails now.
        self._options = SessionOptions(
            request, form, streams, config.split_granularity or "none", bool(config.word_timestamps)
        )

    def _open(self) -> Utterance:
        if not self._utterances or self._utterances[-1].ended:
            if self._socket.is_draining:
                raise HttpError(503, SHUTTING_DOWN)
            if len(self._utterances) >= MAX_UTTERANCES:
                raise InvalidRequestError(f"{MAX_UTTERANCES} utterances are waiting. Wait for session.done.")
            splitter = Splitter(clauses=self._options.granularity == "clause")
            self._utterances.append(Utterance(self._count, self._options, splitter))
            self._count += 1
        return self._utterances[-1]

    async def _add(self, text: str) -> None:
        if len(text) + sum(one.characters for one in self._utterances) > MAX_CHARACTERS:
            raise InvalidRequestError(
                f"This text was not taken: at most {MAX_CHARACTERS:,} characters may wait to be spoken."
            )
        if not text:
            return
        utterance = self._open()
        utterance.characters += len(text)
        if utterance.options.granularity == "none":
            utterance.text += text
        for start in range(0, len(text), SLICE):
            if utterance.has_speech:
                break
            utterance.queue(utterance.splitter.add(text[start : start + SLICE]))
            await asyncio.sleep(0)

    async def _speak(self) -> None:
        idle = self._settings.socket_idle_timeout
        while True:
            first = self._utterances[0] if self._utterances else None
            if first and first.sentences:
                await self._say(first)
            elif first and first.ended:
                self._utterances.popleft()
                done = {"utterance_index": first.index, "total_sentences": first.started}
                await self._socket.send({"type": "session.done", **done, **_cancelled(first)})
            elif self._closing:
                return
            elif first is None and self._socket.is_draining:
                return await self._give_up(SHUTTING_DOWN, SERVICE_RESTART)
            else:
                self._changed.clear()
                try:
                    await asyncio.wait_for(self._changed.wait(), idle)
                except TimeoutError:
                    if not self._handling:
                        return await self._give_up(f"No message came for {idle:g} s (--socket-idle-timeout).")

    async def _say(self, utterance: Utterance) -> None:
        text, starts_paragraph = utterance.sentences.popleft()
        options, send = utterance.options, self._socket.send
        utterance.characters -= len(text)
        place = {"utterance_index": utterance.index, "sentence_index": utterance.started}
        utterance.started += 1
        rate, text = self._engine.pipeline.sample_rate, text.strip()
        start = {"type": "audio.start", **place, "sentence_text": text, "format": options.form.format}
        chunks = AudioChunks(place, options.form, rate) if options.times_words else None
        start |= {"word_timestamps": True} if chunks else {}
        await send(start | ({"sample_rate": options.form.rate(rate)} if options.streams else {}))
        done: dict[str, Any] = {"type": "audio.done", **place, "total_bytes": 0, "error": False}
        try:
            with self._engine.call() as call, spool() as file:
                self._call, writer = call, Writer(options.form, rate)
                if utterance.cancelled:
                    call.abort()
                request = saying(options.request, text)
                live, speed, follows = options.streams, options.form.speed, utterance.has_sent_audio
                await call.start(request, series=True, live=live, speed=speed, follows=follows)
                if call.segmented_text:
                    call.segmented_text.owes_pause = starts_paragraph and utterance.has_sent_audio
                if not options.streams:
                    await writer.save(call.audio(), file)
                async for data in live_file(call, writer) if options.streams else blocks(file):
                    if utterance.cancelled:
                        break
                    await send(chunks.audio(data) if chunks else data)
                    utterance.has_sent_audio = True
                    done["total_bytes"] += len(data)
                if call.complete:
                    done["finish_reason"] = finish_reason(call)
                    if chunks and not utterance.cancelled:
                        await send(chunks.end(await self._timestamps(call, utterance)))
        except OmniError as error:
            if not utterance.cancelled:
                done["error"] = True
                await send({"type": "error", "message": str(error), "partial_audio": done["total_bytes"] > 0})
        if self._call and self._call.segmented_text:
            options.request = self._call.segmented_text.request
        self._call = None
        await send(done | _cancelled(utterance))

    async def _timestamps(self, call: Call, utterance: Utterance) -> Timestamps | None:
        """None if the aligner has failed. The sentence itself has not, since all its audio was sent."""
        try:
            return await word_timestamps(call, utterance.options.form)
        except OmniError as error:
            if not utterance.cancelled:
                log.warning("A sentence on the speech socket got no word times: %s", error)
            return None


def _type(data: bytes) -> str:
    require([("A message", len(data) <= MAX_CONFIG_BYTES, f"may have {MAX_CONFIG_BYTES >> 20} MiB at most")])
    kind = decode(data, Envelope).type
    fits = kind == "session.config" or len(data) <= MAX_TEXT_BYTES
    require([("type", kind in TYPES, f"must be one of {', '.join(TYPES)}")])
    require([(kind, fits, f"may have {MAX_TEXT_BYTES >> 10} KiB at most")])
    return kind


def _cancelled(utterance: Utterance) -> dict[str, bool]:
    return {"cancelled": True} if utterance.cancelled else {}

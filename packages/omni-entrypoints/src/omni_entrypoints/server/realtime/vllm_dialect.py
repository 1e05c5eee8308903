"""vLLM-Omni's events: audio between two commits, then its answer."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import msgspec
import numpy as np

from omni_core import OmniError
from omni_entrypoints.server.context import choose_model
from omni_entrypoints.server.http.body import read
from omni_entrypoints.server.realtime.channel import Channel, Refusal, reported
from omni_entrypoints.server.realtime.dialogue import Dialogue, ReplyConfig
from omni_entrypoints.server.realtime.formats import PCM, Reader, Writer
from omni_entrypoints.server.realtime.history import AudioPart, History, Item
from omni_entrypoints.server.realtime.microphone import RATE, Microphone
from omni_entrypoints.server.realtime.prefill import Prefiller
from omni_entrypoints.server.realtime.reply import Reply

APPEND, COMMIT, UPDATE = "input_audio_buffer.append", "input_audio_buffer.commit", "session.update"


class Event(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    event_id: str | None = None
    model: str | None = None
    audio: bytes = b""
    final: bool = False


class VllmDialect:
    def __init__(self, channel: Channel) -> None:
        self._dialogue = Dialogue(channel.engine, History())
        self._microphone = Microphone()
        self._channel = channel
        self._reader = Reader(PCM, RATE, RATE)
        self._answering: asyncio.Task[None] | None = None
        self._config = ReplyConfig(speaks=self._dialogue.speaks)
        self._lora_scale: float | None = None
        self._prefiller = Prefiller(self._dialogue, self._microphone, channel.tasks, self._next_reply)

    def use_model(self, name: str | None, lora_scale: float | None) -> None:
        lora = choose_model(self._channel.engine, self._channel.settings, name, lora_scale).lora
        self._config, self._lora_scale = replace(self._config, lora=lora), lora_scale

    async def handle(self, data: bytes) -> bytes:
        """Handle an event, and return the audio that it added."""
        event = await read(data, Event)
        if event.type == UPDATE:
            try:
                if event.model:
                    self.use_model(event.model, self._lora_scale)
            except OmniError as error:
                raise Refusal("model_not_found", str(error)) from None
        elif event.type == APPEND:
            if not event.audio:
                raise Refusal("invalid_audio", "audio is empty. Send base64 of 16-bit mono PCM at 16 kHz.")
            self._microphone.require_room(len(event.audio) / self._reader.bytes_per_second)
            self._microphone.add(self._reader.read(event.audio))
            self._prefiller.update(changed=False)
            return event.audio
        elif event.type != COMMIT:
            message = f"Unknown event {event.type!r:.80}. The events are {UPDATE}, {APPEND} and {COMMIT}."
            raise Refusal("unknown_event", message)
        elif event.final:
            self._microphone.add(self._reader.read(b"", last=True))
            if not self._microphone.seconds:
                raise Refusal("invalid_audio", "There is no audio to answer. Append some before the commit.")
            if self._answering:
                await asyncio.wait([self._answering])  # No deadline of its own: the engine ends every stream.
            audio = AudioPart(self._microphone.take())
            if self._channel.engine.pipeline.only_transcribes:
                self._answering = self._channel.tasks.create_task(self._transcribe(audio))
                return b""
            self._dialogue.history.add(Item("user", [audio]))
            self._prefiller.update()
            self._answering = self._channel.tasks.create_task(self._answer())
        return b""

    def fail(self, error: OmniError, event_id: str | None = None) -> None:
        general = "invalid_request" if error.status_code < 500 else "processing_error"
        self._channel.post({"type": "error", "error": str(error), "code": getattr(error, "code", general)})

    def close(self) -> None:
        if self._answering:
            self._answering.cancel()
        self._prefiller.cancel()

    def _next_reply(self) -> ReplyConfig | None:
        return None if self._answering and not self._answering.done() else self._config

    async def _transcribe(self, audio: AudioPart) -> None:
        """A recogniser's answer is the transcript."""
        with reported(self.fail):
            if text := await self._dialogue.words(audio):
                self._channel.post({"type": "transcription.delta", "delta": text})
            self._channel.post({"type": "transcription.done", "text": text, "usage": None})
        self._post_audio("done", has_audio=False)

    async def _answer(self) -> None:
        channel, rate = self._channel, self._channel.engine.pipeline.sample_rate
        reply = Reply(self._dialogue, self._config)
        writer = Writer(PCM, rate, rate)
        with reported(self.fail):
            async with aclosing(reply.outputs()) as outputs:
                async for piece in outputs:
                    if isinstance(piece, str):
                        channel.post({"type": "transcription.delta", "delta": piece})
                    elif isinstance(piece, np.ndarray):
                        audio = {"audio": writer.write(piece), "format": "pcm16", "sample_rate_hz": rate}
                        self._post_audio("delta", **audio)
                    await channel.flush()
            text = reply.message.text if reply.message else ""
            channel.post({"type": "transcription.done", "text": text, "usage": reply.usage})
        # Also after an error: it is what clients wait for.
        has_audio = bool(reply.message and reply.message.seconds)
        self._post_audio("done", has_audio=has_audio)
        reply.mark_incomplete()
        self._prefiller.update()

    def _post_audio(self, verb: str, **fields: object) -> None:
        """Post an event under vLLM-Omni 0.20's name and 0.30's. Their clients send the same events, and skip
        the names that they do not know."""
        for name in ("audio", "output_audio"):
            self._channel.post({"type": f"response.{name}.{verb}", **fields})

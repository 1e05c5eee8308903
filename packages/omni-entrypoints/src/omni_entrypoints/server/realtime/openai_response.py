"""Replies and transcripts, as OpenAI's `response.*` and `input_audio_transcription.*` events."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

import msgspec
import numpy as np

from omni_core import OmniError
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.realtime.channel import Channel, reported
from omni_entrypoints.server.realtime.dialogue import Dialogue, reply_to
from omni_entrypoints.server.realtime.history import AudioPart, Item, new_id
from omni_entrypoints.server.realtime.openai_items import show_item
from omni_entrypoints.server.realtime.openai_shapes import ResponseOptions

MAX_PENDING = 4
"""The most items that may await a transcript. They hold their audio even after eviction."""


def emit(channel: Channel, type: str, /, **fields: object) -> None:
    channel.post({"type": type, "event_id": new_id("event"), **fields})


def describe(error: OmniError) -> Json:
    return {"type": error.error_type, "code": getattr(error, "code", None), "message": str(error)}


class Response:
    """A response, which starts when it is created. `ended` is called when it ends by itself.

    A failure is told in `response.done` alone: Pipecat ends the call at an `error` event.
    """

    def __init__(
        self,
        channel: Channel,
        dialogue: Dialogue,
        options: ResponseOptions,
        given: list[Item] | None,
        ended: Callable[["Response"], None],
    ) -> None:
        self.id, self.active = new_id("resp"), True
        self._channel, self._history, self._options, self._ended = channel, dialogue.history, options, ended
        config = options.reply_config
        self.in_conversation, self._speaks = options.conversation == "auto", config.speaks
        self.reply = reply_to(dialogue, config, self.in_conversation, given)
        self._writer = options.audio.output.format.writer(channel.engine.pipeline.sample_rate)
        emit(channel, "response.created", response=self._shown("in_progress"))
        self._task = channel.tasks.create_task(self._run())

    def cancel(self, reason: str) -> None:
        """Cancel the response. Nothing here awaits, so no delta can follow."""
        if self.active:
            self._task.cancel()
            self._end("cancelled", reason=reason)

    async def _run(self) -> None:
        errors: list[OmniError] = []
        with reported(errors.append):
            async with aclosing(self.reply.outputs()) as outputs:
                async for piece in outputs:
                    if isinstance(piece, Item):
                        self._open(piece)
                    elif isinstance(piece, str):
                        kind = "audio_transcript" if self._speaks else "text"
                        self._content(f"output_{kind}.delta", delta=piece)
                    else:
                        self._send_audio(piece)
                    await self._channel.flush()
            self._send_audio(np.zeros(0, np.float32), last=True)
        if errors:
            self._end("failed", error=describe(errors[0]))
        elif self.reply.cut_short:
            self._end("incomplete", reason="max_output_tokens")
        else:
            self._end("completed")
        self._ended(self)

    def _send_audio(self, samples: np.ndarray, last: bool = False) -> None:
        if data := self._writer.write(samples, last):
            self._content("output_audio.delta", delta=data)

    def _open(self, item: Item) -> None:
        empty: Json = {"arguments": ""} if item.call else {"content": []}
        self._tell(item, "added", show_item(item) | {"status": "in_progress"} | empty)
        if item.call:
            call = {"item_id": item.id, "call_id": item.call_id}
            self._emit(item, "function_call_arguments.delta", **call, delta=item.call.arguments)
            self._emit(item, "function_call_arguments.done", **call, **msgspec.structs.asdict(item.call))
            self._tell(item, "done", show_item(item))
        else:
            self._content("content_part.added", part=self._part(""))

    def _end(self, status: str, **details: object) -> None:
        self.active = False
        self.reply.mark_incomplete()
        if message := self.reply.message:
            if self._speaks:
                self._content("output_audio.done")
                self._content("output_audio_transcript.done", transcript=message.text)
            else:
                self._content("output_text.done", text=message.text)
            self._content("content_part.done", part=self._part(message.text))
            self._tell(message, "done", show_item(message))
        counts, heard = self.reply.usage, self.reply.audio_tokens
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "output_tokens": counts["completion_tokens"],
            "total_tokens": counts["total_tokens"],
            "input_token_details": {"text_tokens": counts["prompt_tokens"] - heard, "audio_tokens": heard},
            "output_token_details": {"text_tokens": counts["completion_tokens"]},
        }
        why = {"status_details": {"type": status, **details}} if details else {}
        emit(self._channel, "response.done", response=self._shown(status) | {"usage": usage} | why)

    def _tell(self, item: Item, verb: str, shown: Json) -> None:
        self._emit(item, f"output_item.{verb}", item=shown)
        if self.in_conversation:
            before = self._history.before(item)
            emit(self._channel, f"conversation.item.{verb}", previous_item_id=before, item=shown)

    def _part(self, text: str) -> Json:
        return {"type": "audio", "transcript": text} if self._speaks else {"type": "text", "text": text}

    def _content(self, type: str, **fields: object) -> None:
        message = self.reply.message
        assert message
        self._emit(message, type, item_id=message.id, content_index=0, **fields)

    def _emit(self, item: Item, type: str, /, **fields: object) -> None:
        index = self.reply.items.index(item)
        emit(self._channel, f"response.{type}", response_id=self.id, output_index=index, **fields)

    def _shown(self, status: str) -> Json:
        options = self._options
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [show_item(item) for item in self.reply.items],
            "output_modalities": ["audio" if self._speaks else "text"],
            "max_output_tokens": options.max_output_tokens,
            "audio": {"output": {"format": options.audio.output.format, "voice": options.audio.output.name}},
            "metadata": options.metadata,
            "usage": None,
        }


class Transcripts:
    def __init__(self, channel: Channel, dialogue: Dialogue) -> None:
        self._channel, self._dialogue = channel, dialogue
        self._pending: dict[Item, asyncio.Task[None]] = {}

    async def wait_for_room(self) -> None:
        """Holds up a client that sends a recording faster than it is transcribed, so that no turn is lost."""
        if len(self._pending) < MAX_PENDING:
            return
        seconds = self._channel.engine.orchestrator.deployment.stall_timeout
        done, _ = await asyncio.wait(
            self._pending.values(), timeout=seconds, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            raise HttpError(
                503, f"No earlier turn was transcribed in {seconds:g} s. Send this one again later."
            )

    def start(self, item: Item, wanted: bool) -> None:
        """Start transcribing an item. The client is sent the transcript only if it is `wanted`."""
        task = self._pending[item] = self._channel.tasks.create_task(self._transcribe(item, wanted))
        task.add_done_callback(lambda _: self._pending.pop(item))

    def cancel(self, item: Item) -> None:
        if task := self._pending.get(item):
            task.cancel()

    def close(self) -> None:
        for task in self._pending.values():
            task.cancel()

    async def _transcribe(self, item: Item, wanted: bool) -> None:
        def tell(index: int, verb: str, **fields: object) -> None:
            if wanted:
                type = f"conversation.item.input_audio_transcription.{verb}"
                emit(self._channel, type, item_id=item.id, content_index=index, **fields)

        def failed(index: int, error: OmniError) -> None:
            tell(index, "failed", error=describe(error))

        for index, part in enumerate(item.parts):
            if isinstance(part, AudioPart):
                with reported(partial(failed, index)):
                    words = await self._dialogue.words(part)
                    usage = {"type": "duration", "seconds": part.clip.seconds}
                    if words:
                        tell(index, "delta", delta=words)
                    tell(index, "completed", transcript=words, usage=usage)

"""Transcripts of the user's audio, as OpenAI's `input_audio_transcription.*` events."""

import asyncio
from functools import partial

from omni_core import OmniError
from omni_entrypoints.server.http.errors import HttpError
from omni_entrypoints.server.realtime.channel import Channel, reported
from omni_entrypoints.server.realtime.dialogue import Dialogue
from omni_entrypoints.server.realtime.history import AudioPart, Item
from omni_entrypoints.server.realtime.openai_response import describe, emit

MAX_PENDING = 4
"""The most items that may await a transcript. They hold their audio even after eviction."""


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

    def start(self, item: Item, wanted: bool, begun: asyncio.Task[None] | None = None) -> None:
        """Start transcribing an item, if anything needs that. The client is told only if it is `wanted`.
        A recognition that has `begun` ends with this one."""
        if not (item.audio_parts and (wanted or self._channel.engine.pipeline.has_recogniser)):
            return
        task = self._pending[item] = self._channel.tasks.create_task(self._transcribe(item, wanted))
        task.add_done_callback(lambda _: self._pending.pop(item))
        if begun:
            task.add_done_callback(lambda _: begun.cancel())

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

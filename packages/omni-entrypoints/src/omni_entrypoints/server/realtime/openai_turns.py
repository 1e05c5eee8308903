"""The user's side of a session in OpenAI's events: appended audio becomes turns, and their answers start."""

import asyncio
import time
from dataclasses import dataclass, replace
from functools import partial

from omni_core.request import Clip
from omni_entrypoints.server.realtime import turn_model
from omni_entrypoints.server.realtime.channel import Channel, Refusal, reported
from omni_entrypoints.server.realtime.dialogue import Dialogue, ReplyConfig
from omni_entrypoints.server.realtime.history import AudioPart, Item, new_id
from omni_entrypoints.server.realtime.microphone import Detection, Microphone, TurnBoundary
from omni_entrypoints.server.realtime.openai_items import show_item
from omni_entrypoints.server.realtime.openai_response import Response, Responses, announce, emit
from omni_entrypoints.server.realtime.openai_session import SessionConfig
from omni_entrypoints.server.realtime.openai_shapes import Format
from omni_entrypoints.server.realtime.openai_transcripts import Transcripts
from omni_entrypoints.server.realtime.prefill import Prefiller
from omni_entrypoints.threads import PER_SAMPLE, offload
from omni_entrypoints.transcription.reading import DETECTION_SECONDS
from omni_models.processing import smart_turn

MIN_COMMIT_SECONDS = 0.1
PACKET_BYTES = 16384
"""Up to this much audio is decoded sooner than a thread is woken."""
IDLE_CUE = "(The user has been silent for a while. Ask briefly whether they are still there.)"
MAX_EARLY_SECONDS = 30
"""A longer turn gets no early start, since each of its pauses would have all of it heard again."""
LIVE_SPEED = 4.0
"""Audio that comes this many times faster than it plays is a recording, whose pauses take no time."""


@dataclass
class EarlyStart:
    """The work on a turn that began in its pause, and that no event has shown."""

    end_ms: int
    item: Item
    hints: tuple[str | None, str | None]
    """What the recogniser was told."""
    recognition: asyncio.Task[None] | None
    response: Response | None

    def discard(self) -> None:
        if self.recognition:
            self.recognition.cancel()
        if self.response:
            self.response.cancel()


class Turns:
    def __init__(
        self,
        channel: Channel,
        dialogue: Dialogue,
        config: SessionConfig,
        responses: Responses,
        transcripts: Transcripts,
    ) -> None:
        self._channel, self._dialogue, self._config = channel, dialogue, config
        self._responses, self._transcripts = responses, transcripts
        self._emit = partial(emit, channel)
        self._microphone, self._reader = Microphone(), config.input.format.reader()
        self.prefiller = Prefiller(dialogue, self._microphone, channel.tasks, self._next_reply)
        self.item_id = new_id("item")
        """The id that the next turn's item will have."""
        self._idle_since_ms = 0
        """Where in the input audio the last turn ended, or the last answer will have been played."""
        self._began_at, self._began_ms = 0.0, 0
        """When the turn began, on the clock and in the input audio."""
        self._early: EarlyStart | None = None
        self._verdict: asyncio.Task[bool] | None = None
        self._asked_ms: int | None = None

    async def change_format(self, format: Format) -> None:
        await self._hear(b"", last=True)
        self._reader = format.reader()

    def follow_config(self) -> None:
        self._microphone.detection = self._config.detection
        if self._early and self._early.hints != self._dialogue.hints:
            self.discard_early()
        self.prefiller.update()

    async def append(self, audio: bytes) -> None:
        microphone, seconds = self._microphone, len(audio) / self._reader.bytes_per_second
        if not microphone.has_room(seconds):
            await offload(microphone.seconds * DETECTION_SECONDS, microphone.drop_silence)
        microphone.require_room(seconds)
        await self._hear(audio)
        await self._check_idle()

    async def commit(self) -> None:
        await self._hear(b"", last=True)
        if (seconds := self._microphone.seconds) < MIN_COMMIT_SECONDS:
            raise Refusal(
                "input_audio_buffer_commit_empty",
                f"The input buffer holds {seconds:.3f} s. Append at least {MIN_COMMIT_SECONDS} s first.",
            )
        item = self._item(self._microphone.take())
        self._follow_pause()
        await self._commit(item)

    async def clear(self) -> None:
        detection, self._microphone.detection = self._microphone.detection, None
        await self._hear(b"", last=True)
        self._microphone.take()
        self._microphone.detection, self.item_id = detection, new_id("item")
        self._emit("input_audio_buffer.cleared")

    def answered(self, seconds: float) -> None:
        """An answer has been sent, and plays for this long."""
        self._idle_since_ms = self._microphone.ms + round(1000 * seconds)
        self.prefiller.update()

    def playback_stopped(self) -> None:
        self._idle_since_ms = min(self._idle_since_ms, self._microphone.ms)

    def discard_early(self) -> None:
        if self._early:
            self._early.discard()
        self._early = None

    def close(self) -> None:
        self.discard_early()
        self._ask(None)
        self.prefiller.cancel()

    def _next_reply(self) -> ReplyConfig | None:
        is_expected = self._config.answers and not self._responses.answering
        return self._config.reply_config(self._config.for_response({})) if is_expected else None

    async def _hear(self, audio: bytes, last: bool = False) -> None:
        microphone, seconds = self._microphone, len(audio) * PER_SAMPLE
        boundaries = await self._add(audio, last, seconds)
        while True:
            for boundary in boundaries:
                self.prefiller.update()
                if boundary.clip:
                    await self._end_turn(boundary, boundary.clip)
                else:
                    self._begin_turn(boundary.ms)
            self._follow_pause()
            if not (self._verdict and microphone.needs_verdict):
                return
            boundaries = await offload(seconds, microphone.decide, await self._verdict)

    async def _add(self, audio: bytes, last: bool, seconds: float) -> list[TurnBoundary]:
        """Add audio to the buffer. A packet goes to a thread only for turn detection."""
        microphone = self._microphone
        if len(audio) > PACKET_BYTES:
            return await offload(seconds, lambda: microphone.add(self._reader.read(audio, last)))
        samples = self._reader.read(audio, last)
        if microphone.would_judge(len(samples)):
            return await offload(seconds, microphone.add, samples)
        return microphone.add(samples)

    def _begin_turn(self, ms: int) -> None:
        self._began_at, self._began_ms = time.monotonic(), self._microphone.ms
        self._emit("input_audio_buffer.speech_started", audio_start_ms=ms, item_id=self.item_id)
        if (self._microphone.detection or Detection()).interrupt_response:
            self._responses.interrupt("turn_detected")

    async def _end_turn(self, end: TurnBoundary, clip: Clip) -> None:
        if self._early and self._early.end_ms != end.ms:
            self.discard_early()
        self._emit("input_audio_buffer.speech_stopped", audio_end_ms=end.ms, item_id=self.item_id)
        early = self._early
        await self._commit(early.item if early else self._item(clip), early.recognition if early else None)
        self._early = None
        self._idle_since_ms = end.ms + end.waited_ms
        self._answer((self._microphone.detection or Detection()).create_response, early)

    def _follow_pause(self) -> None:
        """Start the work that a pause allows, and discard that of a pause which is over."""
        microphone, end_ms = self._microphone, self._microphone.pause_ms
        self._ask(microphone.question_ms)
        if self._early and self._early.end_ms != end_ms:
            self.discard_early()
        if end_ms is None or self._early or microphone.seconds > MAX_EARLY_SECONDS:
            return
        if microphone.ms - self._began_ms <= LIVE_SPEED * 1000 * (time.monotonic() - self._began_at):
            self._start_early(end_ms)

    def _ask(self, ms: int | None) -> None:
        """Have the turn model judge the audio up to `ms`, in place of any earlier question."""
        if ms == self._asked_ms:
            return
        if self._verdict:
            self._verdict.cancel()
        self._asked_ms, self._verdict = ms, None
        if ms is not None and (model := self._config.turn_model):
            asking = turn_model.is_finished(model, self._microphone.peek(ms, smart_turn.SAMPLES))
            self._verdict = self._channel.tasks.create_background_task(asking)

    def _start_early(self, end_ms: int) -> None:
        item, recognition, response = self._item(self._microphone.peek(end_ms)), None, None
        if self._channel.engine.pipeline.has_recogniser:
            recognition = self._channel.tasks.create_background_task(self._recognise(item))
        if (self._microphone.detection or Detection()).create_response:
            response = self._responses.start_early(item)
        self._early = EarlyStart(end_ms, item, self._dialogue.hints, recognition, response)

    async def _recognise(self, item: Item) -> None:
        with reported(lambda _: None):  # The committed turn's transcript reports a failure.
            await self._dialogue.words(item.audio_parts[0])

    async def _check_idle(self) -> None:
        """Commits the silence and prompts the user after `idle_timeout_ms`. The input audio is the clock."""
        rules, start, now = self._microphone.detection, self._idle_since_ms, self._microphone.ms
        if not (rules and rules.idle_timeout_ms) or self._responses.answering:
            self._idle_since_ms = max(start, now)
        elif self._microphone.is_quiet and now - start >= rules.idle_timeout_ms:
            times = {"audio_start_ms": start, "audio_end_ms": now}
            self._emit("input_audio_buffer.timeout_triggered", item_id=self.item_id, **times)
            await self._commit(self._item(self._microphone.take(start), IDLE_CUE))
            self._answer(rules.create_response or rules.interrupt_response)

    def _item(self, clip: Clip, cue: str = "") -> Item:
        return Item("user", [AudioPart(clip)], self.item_id, cue=cue)

    async def _commit(self, item: Item, recognition: asyncio.Task[None] | None = None) -> None:
        await self._transcripts.wait_for_room()
        history, self.item_id = self._dialogue.history, new_id("item")
        history.add(item)
        self._idle_since_ms = self._microphone.ms
        self._emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=history.before(item))
        # Without a transcript that was made early, or LiveKit would hold it twice.
        bare = replace(item, parts=[AudioPart(item.audio_parts[0].clip)])
        announce(self._channel, history, item, show_item(bare))
        self._transcripts.start(item, self._config.input.transcription is not None, recognition)

    def _answer(self, wanted: bool, early: EarlyStart | None = None) -> None:
        self._responses.answer_turn(wanted, early.response if early else None)
        if self._responses.answering:
            self.prefiller.cancel()

"""OpenAI's events: what each of a client's does to the conversation."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from omni_core import InvalidRequestError, OmniError
from omni_core.request import Clip
from omni_entrypoints.checks import unknown
from omni_entrypoints.engine.threads import PER_BYTE, PER_SAMPLE, offload
from omni_entrypoints.server.body import read, require, served_name
from omni_entrypoints.server.events import Json
from omni_entrypoints.server.realtime import openai_shapes as shapes
from omni_entrypoints.server.realtime.dialogue import Dialogue
from omni_entrypoints.server.realtime.history import History, Item, Sound, new_id
from omni_entrypoints.server.realtime.line import Line, Refusal, reported
from omni_entrypoints.server.realtime.microphone import Detection, Edge, Microphone
from omni_entrypoints.server.realtime.openai_response import Response, describe, emit
from omni_entrypoints.server.realtime.openai_shapes import convert, patched, show_item

MIN_COMMIT_SECONDS = 0.1
FIELDS: dict[str, list[Any]] = {
    "session.update": [("session", dict)],
    "input_audio_buffer.append": [("audio", bytes)],
    "input_audio_buffer.commit": [],
    "input_audio_buffer.clear": [],
    "conversation.item.create": [("item", dict), ("previous_item_id", str | None, None)],
    "conversation.item.delete": [("item_id", str)],
    "conversation.item.retrieve": [("item_id", str)],
    "conversation.item.truncate": [
        ("item_id", str),
        ("content_index", Literal[0]),
        ("audio_end_ms", Annotated[int, msgspec.Meta(ge=0)]),
    ],
    "response.create": [("response", dict | None, None)],
    "response.cancel": [("response_id", str | None, None)],
}
"""Of each event. The method with the event's name takes them."""
_COMMON: list[Any] = [("type", str), ("event_id", str | None, None)]
EVENTS = {
    name: msgspec.defstruct(name, _COMMON + fields, kw_only=True, forbid_unknown_fields=True)
    for name, fields in FIELDS.items()
}


class OpenAIDialect:
    def __init__(self, line: Line) -> None:
        self.id = new_id("sess")
        self._line, self._emit = line, partial(emit, line)
        self._history = History(self._forget)
        self.dialogue = Dialogue(line.engine, self._history)
        self._options = options = shapes.SessionOptions(model=line.settings.names[0])
        options.output_modalities = ["audio" if self.dialogue.speaks else "text"]
        self._microphone, self._reader = Microphone(), options.audio.input.format.reader()
        self._microphone.detection = options.audio.input.turn_detection = Detection()
        self._turn_id = new_id("item")
        self._response: Response | None = None
        self._owes_response = False
        self._transcribing: dict[Item, asyncio.Task[None]] = {}

    @property
    def session(self) -> Json:
        return msgspec.to_builtins(self._options) | {"id": self.id, "object": "realtime.session"}

    async def handle(self, type: str, data: bytes) -> None:
        if type not in EVENTS:
            raise Refusal("unknown_event", unknown("event", type, list(EVENTS)), "type")
        event = await read(data, EVENTS[type])
        method: Callable[..., Awaitable[None]] = getattr(self, type.replace(".", "_"))
        await method(*(getattr(event, name) for name, *_ in FIELDS[type]))

    def fail(self, error: OmniError, event_id: str | None = None) -> None:
        self._emit("error", error=describe(error) | {"param": error.param, "event_id": event_id})

    def close(self) -> None:
        self._cancel("client_cancelled")
        for task in self._transcribing.values():
            task.cancel()

    def check_model(self, model: str | None) -> None:
        served_name(model, self._line.settings)

    async def session_update(self, session: Json) -> None:
        # A client may send back the session that it was given.
        changed = patched(self.session, session)
        changed = {key: value for key, value in changed.items() if key not in ("id", "object")}
        options = convert(changed, shapes.SessionOptions, "session")
        heard = options.audio.input
        asked = heard.transcription or shapes.Transcription()
        self.check_model(options.model)
        self.check_model(asked.model)
        hints = asked.language and asked.language.lower(), asked.prompt
        await self.dialogue.check(options.style, *hints)
        if heard.format != self._options.audio.input.format:
            await self._hear(b"", last=True)
            self._reader = heard.format.reader()
        self._options, self._microphone.detection = options, heard.turn_detection
        self.dialogue.language, self.dialogue.spelling = hints
        self._emit("session.updated", session=self.session)

    async def input_audio_buffer_append(self, audio: bytes) -> None:
        self._microphone.require_room(len(audio) / self._reader.bytes_per_second)
        await self._hear(audio)

    async def input_audio_buffer_commit(self) -> None:
        await self._hear(b"", last=True)
        if (seconds := self._microphone.seconds) < MIN_COMMIT_SECONDS:
            raise Refusal(
                "input_audio_buffer_commit_empty",
                f"The input buffer holds {seconds:.3f} s. Append at least {MIN_COMMIT_SECONDS} s first.",
            )
        self._commit(self._microphone.take())

    async def input_audio_buffer_clear(self) -> None:
        detection, self._microphone.detection = self._microphone.detection, None
        await self._hear(b"", last=True)
        self._microphone.take()
        self._microphone.detection, self._turn_id = detection, new_id("item")
        self._emit("input_audio_buffer.cleared")

    async def conversation_item_create(self, given: Json, previous: str | None) -> None:
        size = len(msgspec.json.encode(given))
        item = await offload(size * PER_BYTE, shapes.read_item, given, self._options.audio.input.format)
        items = self._history.items
        is_asked = any(one.call and one.call_id == item.call_id for one in items)
        can_call = self._line.engine._calls_tools
        require(
            [
                ("item.id", item.id != self._turn_id and not self._history.get(item.id), "is taken"),
                ("item.type", can_call or not item.call_id, "must be message: the model has no tool format"),
                ("item.call_id", item.role != "tool" or is_asked, "must be that of a function_call item"),
            ]
        )
        if previous is None or previous == "root":
            self._history.add(item, 0 if previous else None)
        else:
            self._history.add(item, items.index(self._find(previous, "previous_item_id")) + 1)
        self._announce(item)

    async def conversation_item_delete(self, id: str) -> None:
        self._history.drop({self._find(id)})

    async def conversation_item_retrieve(self, id: str) -> None:
        item = self._find(id, code="item_retrieve_invalid_item_id")
        size = sum(len(sound.clip.samples) for sound in item.sounds)
        shown = await offload(size * PER_SAMPLE, show_item, item, self._options.audio.input.format)
        self._emit("conversation.item.retrieved", item=shown)

    async def conversation_item_truncate(self, id: str, index: int, end_ms: int) -> None:
        item = self._find(id)
        if item.seconds is None:
            raise InvalidRequestError("item_id must name an answer that was spoken.", "item_id")
        length = round(1000 * item.seconds)
        require([("audio_end_ms", end_ms <= length + 1, f"is past the item's {length} ms of audio")])
        self._stop_making(item)
        item.cut(min(end_ms / 1000, item.seconds))
        self._emit("conversation.item.truncated", item_id=id, content_index=index, audio_end_ms=end_ms)

    async def response_create(self, given: Json | None = None) -> None:
        if self._response and self._response.active:
            raise Refusal(
                "conversation_already_has_active_response",
                f"The response {self._response.id} is still running. Wait for response.done, or cancel it.",
            )
        self._respond(given or {})

    async def response_cancel(self, id: str | None) -> None:
        if not (self._response and self._response.active and id in (None, self._response.id)):
            raise Refusal("response_cancel_not_active", "There is no such response running to cancel.")
        self._cancel("client_cancelled")

    async def _hear(self, audio: bytes, last: bool = False) -> None:
        def work() -> list[Edge]:
            return self._microphone.add(self._reader.read(audio, last))

        rules = self._microphone.detection or Detection()
        for ms, clip in await offload(len(audio) * PER_SAMPLE, work):
            if clip is None:
                self._emit("input_audio_buffer.speech_started", audio_start_ms=ms, item_id=self._turn_id)
                if rules.interrupt_response:
                    self._cancel("turn_detected")
                continue
            self._emit("input_audio_buffer.speech_stopped", audio_end_ms=ms, item_id=self._turn_id)
            self._commit(clip)
            self._owes_response = rules.create_response
            self._go_on()

    def _commit(self, clip: Clip) -> None:
        item, self._turn_id = Item("user", [Sound(clip)], self._turn_id), new_id("item")
        self._history.add(item)
        before = self._history.before(item)
        self._emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=before)
        self._announce(item)

    def _announce(self, item: Item) -> None:
        before = self._history.before(item)
        for verb in ("added", "done"):
            self._emit(f"conversation.item.{verb}", previous_item_id=before, item=show_item(item))
        wanted = self._options.audio.input.transcription is not None
        if item.sounds and (wanted or self._line.engine._pipeline.has_recogniser):
            self._transcribing[item] = self._line.tasks.create_task(self._transcribe(item, wanted))

    async def _transcribe(self, item: Item, wanted: bool) -> None:
        def tell(index: int, verb: str, **fields: object) -> None:
            if wanted:
                type = f"conversation.item.input_audio_transcription.{verb}"
                self._emit(type, item_id=item.id, content_index=index, **fields)

        def failed(index: int, error: OmniError) -> None:
            tell(index, "failed", error=describe(error))

        for index, part in enumerate(item.parts):
            if isinstance(part, Sound):
                with reported(partial(failed, index)):
                    words = await self.dialogue.words(part)
                    usage = {"type": "duration", "seconds": part.clip.seconds}
                    tell(index, "delta", delta=words)
                    tell(index, "completed", transcript=words, usage=usage)

    def _respond(self, given: Json) -> None:
        audio = given.get("audio")
        require(
            [("response.audio.input", not (isinstance(audio, dict) and "input" in audio), "is a session's")]
        )
        inherited = {
            key: value for key, value in self.session.items() if key in shapes.Options.__struct_fields__
        }
        own = {key: value for key, value in given.items() if value is not None}
        options = convert(patched(inherited, own), shapes.ResponseOptions, "response")
        self._owes_response = False
        self._response = Response(self._line, self.dialogue, options, self._go_on)

    def _go_on(self, error: OmniError | None = None) -> None:
        """A turn that ends during a response is answered after it."""
        if error:
            self.fail(error)
        if self._owes_response and not (self._response and self._response.active):
            self._respond({})

    def _cancel(self, reason: str) -> None:
        self._owes_response = False
        if self._response:
            self._response.cancel(reason)

    def _stop_making(self, item: Item) -> None:
        if self._response and item is self._response.reply.message:
            self._response.cancel("client_cancelled")

    def _forget(self, item: Item) -> None:
        self._stop_making(item)
        if task := self._transcribing.pop(item, None):
            task.cancel()
        self._emit("conversation.item.deleted", item_id=item.id)

    def _find(self, id: str, param: str = "item_id", code: str = "item_not_found") -> Item:
        if item := self._history.get(id):
            return item
        raise Refusal(code, f"The conversation has no item {id!r:.80}. It may have been dropped.", param)

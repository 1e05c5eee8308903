"""Handles the client events of OpenAI's Realtime API."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from omni_core import InvalidRequestError, OmniError
from omni_entrypoints.inputs.validate import unknown
from omni_entrypoints.server.http.body import read, require
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.realtime.channel import Channel, Refusal
from omni_entrypoints.server.realtime.dialogue import Dialogue, ReplyConfig
from omni_entrypoints.server.realtime.history import MAX_BYTES, History, Item
from omni_entrypoints.server.realtime.openai_items import decode_images, read_input, read_item, show_item
from omni_entrypoints.server.realtime.openai_response import Response, Responses, announce, describe, emit
from omni_entrypoints.server.realtime.openai_session import SessionConfig
from omni_entrypoints.server.realtime.openai_transcripts import Transcripts
from omni_entrypoints.server.realtime.openai_turns import Turns
from omni_entrypoints.threads import PER_BYTE, PER_SAMPLE, offload

FIELDS: dict[str, list[Any]] = {
    "session.update": [("session", dict)],
    "input_audio_buffer.append": [("audio", bytes)],
    "input_audio_buffer.commit": [],
    "input_audio_buffer.clear": [],
    "output_audio_buffer.clear": [],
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
"""The fields of each event. The method with the event's name takes them as arguments."""
UNCHANGING = ("input_audio_buffer.append", "conversation.item.retrieve")
"""The events that leave the history and the settings as they are, unless a turn begins or ends."""
_COMMON: list[Any] = [("type", str), ("event_id", str | None, None)]
EVENTS = {
    name: msgspec.defstruct(name, _COMMON + fields, kw_only=True, forbid_unknown_fields=True)
    for name, fields in FIELDS.items()
}


class OpenAIDialect:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._emit = channel, partial(emit, channel)
        self._history = History(self._forget)
        self._dialogue = Dialogue(channel.engine, self._history)
        self.config = SessionConfig(self._dialogue, channel.settings)
        self._transcripts = Transcripts(channel, self._dialogue)
        self._responses = Responses(channel, self._dialogue, self.config, self._ended)
        self.turns = Turns(channel, self._dialogue, self.config, self._responses, self._transcripts)

    async def handle(self, type: str, data: bytes) -> None:
        if type not in EVENTS:
            raise Refusal("unknown_event", unknown("event", type, list(EVENTS)), "type")
        event = await read(data, EVENTS[type])
        method: Callable[..., Awaitable[None]] = getattr(self, type.replace(".", "_"))
        await method(*(getattr(event, name) for name, *_ in FIELDS[type]))
        self.turns.prefiller.update(changed=type not in UNCHANGING)

    def fail(self, error: OmniError, event_id: str | None = None) -> None:
        self._emit("error", error=describe(error) | {"param": error.param, "event_id": event_id})

    def close(self) -> None:
        self._responses.close()
        self._transcripts.close()
        self.turns.close()

    async def configure(self, session: Json) -> None:
        options = await self.config.checked(session)
        if options.audio.input.format != self.config.input.format:
            await self.turns.change_format(options.audio.input.format)
        await self.config.apply(options)
        self.turns.follow_config()

    async def session_update(self, session: Json) -> None:
        await self.configure(session)
        self._emit("session.updated", session=self.config.shown)

    async def input_audio_buffer_append(self, audio: bytes) -> None:
        await self.turns.append(audio)

    async def input_audio_buffer_commit(self) -> None:
        await self.turns.commit()

    async def input_audio_buffer_clear(self) -> None:
        await self.turns.clear()

    async def output_audio_buffer_clear(self) -> None:
        raise Refusal(
            "unsupported",
            "output_audio_buffer.clear is for WebRTC. On a WebSocket, stop the playback yourself, and send "
            "response.cancel and conversation.item.truncate.",
            "type",
        )

    async def conversation_item_create(self, given: Json, previous: str | None) -> None:
        size = len(msgspec.json.encode(given))
        item = await offload(size * PER_BYTE, read_item, given, self.config.input.format)
        if item.audio_parts:
            await self._transcripts.wait_for_room()
        if item.image_parts:
            await decode_images([item], self._channel.engine.media, "item.content")
            # An image that the model refuses would fail every later answer.
            await self._dialogue.check(ReplyConfig(speaks=False), item)
        history = self._history
        if item.id == self.turns.item_id or history.get(item.id):
            raise Refusal("item_create_duplicate_item_id", "item.id is taken.", "item.id")
        is_asked = any(one.call and one.call_id == item.call_id for one in history.items)
        is_asked |= history.was_evicted(item.call_id)
        can_call = self._channel.engine.calls_tools
        require(
            [
                ("item.type", can_call or not item.call_id, "must be message: the model has no tool format"),
                ("item.call_id", item.role != "tool" or is_asked, "must be that of a function_call item"),
            ]
        )
        if previous is None or previous == "root":
            history.add(item, 0 if previous else None)
        elif before := self._find_unless_evicted(previous, "previous_item_id"):
            history.add(item, history.items.index(before) + 1)
        else:
            history.add(item, 0)
        announce(self._channel, history, item)
        self._transcripts.start(item, self.config.input.transcription is not None)

    async def conversation_item_delete(self, id: str) -> None:
        if item := self._find_unless_evicted(id):
            self._responses.stop_making(item)
            self._transcripts.cancel(item)
            self._history.items.remove(item)
        self._emit("conversation.item.deleted", item_id=id)

    async def conversation_item_retrieve(self, id: str) -> None:
        item = self._find(id, code="item_retrieve_invalid_item_id")
        size = sum(len(audio.clip.samples) for audio in item.audio_parts)
        shown = await offload(size * PER_SAMPLE, show_item, item, self.config.input.format)
        self._emit("conversation.item.retrieved", item=shown)

    async def conversation_item_truncate(self, id: str, index: int, end_ms: int) -> None:
        if item := self._find_unless_evicted(id):
            if item.seconds is None:
                raise InvalidRequestError("item_id must name an answer that was spoken.", "item_id")
            # A client that counts by its clock overshoots when speech is made slower than it is played.
            end_ms = min(end_ms, round(1000 * item.seconds))
            self._responses.stop_making(item)
            item.cut(min(end_ms / 1000, item.seconds))
            self.turns.playback_stopped()
        self._emit("conversation.item.truncated", item_id=id, content_index=index, audio_end_ms=end_ms)

    async def response_create(self, given: Json | None) -> None:
        options, items = self.config.for_response(given or {}), None
        if options.input is not None:
            size = len(msgspec.json.encode(options.input))
            found = await offload(size * PER_BYTE, read_input, options.input, self.config.input.format)
            items = [self._find(one, "response.input") if isinstance(one, str) else one for one in found]
            fits = sum(item.size for item in items) <= MAX_BYTES  # References may repeat a large item.
            require([("response.input", fits, f"may hold {MAX_BYTES >> 20} MiB, as the conversation may")])
            await decode_images(items, self._channel.engine.media, "response.input")
        self._responses.create(options, items)

    async def response_cancel(self, id: str | None) -> None:
        self._responses.cancel(id)

    def _ended(self, response: Response) -> None:
        message = response.reply.message
        self.turns.answered(message.seconds or 0 if message else 0)

    def _forget(self, item: Item) -> None:
        self._responses.stop_making(item)
        self._emit("conversation.item.deleted", item_id=item.id)

    def _find_unless_evicted(self, id: str, param: str = "item_id") -> Item | None:
        """Find an item, or return None if it was evicted, which is no mistake of the client's."""
        is_gone = self._history.was_evicted(id) and not self._history.get(id)
        return None if is_gone else self._find(id, param)

    def _find(self, id: str, param: str = "item_id", code: str = "item_not_found") -> Item:
        if item := self._history.get(id):
            return item
        raise Refusal(code, f"The conversation has no item {id!r:.80}. It may have been dropped.", param)

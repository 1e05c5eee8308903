"""A session's replies, as OpenAI's `response.*` events."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

import msgspec
import numpy as np

from omni_core import OmniError
from omni_entrypoints.server.http.endpoint import Json
from omni_entrypoints.server.realtime.channel import Channel, Refusal, reported
from omni_entrypoints.server.realtime.dialogue import Dialogue, ReplyConfig
from omni_entrypoints.server.realtime.history import History, Item, new_id
from omni_entrypoints.server.realtime.openai_items import show_item
from omni_entrypoints.server.realtime.openai_session import SessionConfig
from omni_entrypoints.server.realtime.openai_shapes import ResponseOptions
from omni_entrypoints.server.realtime.reply import Reply, reply_to

MAX_OUT_OF_BAND = 4
"""Responses outside the conversation that one session may run at once."""
HOLD_SECONDS = 8
"""How long an early response waits for its turn to end. A client may stop sending audio in a pause."""


def emit(channel: Channel, type: str, /, **fields: object) -> None:
    channel.post({"type": type, "event_id": new_id("event"), **fields})


def describe(error: OmniError) -> Json:
    return {"type": error.error_type, "code": getattr(error, "code", None), "message": str(error)}


def announce(channel: Channel, history: History, item: Item, shown: Json | None = None) -> None:
    """Tell of an item that has joined the history whole."""
    fields = {"previous_item_id": history.before(item), "item": shown or show_item(item)}
    for verb in ("added", "done"):
        emit(channel, f"conversation.item.{verb}", **fields)


class Response:
    """A response, which starts when it is created. `ended` is called when it ends by itself.

    One to a `turn` that has not ended is *early*: the client learns nothing of it before `release`.

    A failure is told in `response.done` alone: Pipecat ends the call at an `error` event.
    """

    def __init__(
        self,
        channel: Channel,
        dialogue: Dialogue,
        options: ResponseOptions,
        config: ReplyConfig,
        given: list[Item] | None,
        ended: Callable[["Response"], None],
        turn: Item | None = None,
    ) -> None:
        self.id, self.active = new_id("resp"), True
        self._channel, self._history, self._options, self._ended = channel, dialogue.history, options, ended
        self.in_conversation, self._speaks = options.conversation == "auto", config.speaks
        self.reply = (
            Reply(dialogue, config, turn=turn)
            if turn
            else reply_to(dialogue, config, self.in_conversation, given)
        )
        self._writer = options.audio.output.format.writer(channel.engine.pipeline.sample_rate)
        self._task = channel.tasks.create_task(self._run())
        self._expiry: asyncio.TimerHandle | None = None
        """Set for as long as the response is early."""
        if turn:
            self._basis = _basis(options, config, [*self._history.items, turn])
            self._expiry = asyncio.get_running_loop().call_later(HOLD_SECONDS, self.cancel)
        else:
            emit(channel, "response.created", response=self._shown("in_progress"))

    def release(self, options: ResponseOptions, config: ReplyConfig) -> bool:
        """Make an early response known, if it is what one with these settings would give now."""
        is_usable = self.active and not self.reply.has_broken_off
        if not (self._expiry and is_usable and self._basis == _basis(options, config, self._history.items)):
            return False
        self._expiry.cancel()
        self._expiry = None
        emit(self._channel, "response.created", response=self._shown("in_progress"))
        self.reply.release()
        return True

    def cancel(self, reason: str = "client_cancelled") -> None:
        """Cancel the response. Nothing here awaits, so no delta can follow."""
        if not self.active:
            return
        self._task.cancel()
        if self._expiry:
            self._expiry.cancel()
            self.active = False
        else:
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
        if self._expiry:  # It failed early. The turn gets a response of its own.
            return self.cancel()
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


def _basis(options: ResponseOptions, config: ReplyConfig, items: list[Item]) -> object:
    """All that an answer depends on and that a client can change. A truncation changes an item's text."""
    return options, config, [(item, item.text) for item in items]


class Responses:
    """A session's running responses. `ended` is called when one in the conversation ends by itself."""

    def __init__(
        self, channel: Channel, dialogue: Dialogue, config: SessionConfig, ended: Callable[[Response], None]
    ) -> None:
        self._channel, self._dialogue, self._config, self._on_end = channel, dialogue, config, ended
        self._started: list[Response] = []
        self._owes_answer = False

    @property
    def answering(self) -> Response | None:
        """The running response that writes to the conversation."""
        return next((one for one in self._running if one.in_conversation), None)

    def create(self, options: ResponseOptions, items: list[Item] | None = None) -> None:
        in_conversation = options.conversation == "auto"
        rivals = [one for one in self._running if one.in_conversation == in_conversation]
        if len(rivals) >= (1 if in_conversation else MAX_OUT_OF_BAND):
            raise Refusal(
                "conversation_already_has_active_response",
                f"The response {rivals[0].id} is still running. Wait for response.done, or cancel it.",
            )
        self._add(self._start(options, items))

    def start_early(self, turn: Item) -> Response | None:
        if self.answering or not self._config.answers:
            return None
        return self._start(self._config.for_response({}), None, turn)

    def answer_turn(self, wanted: bool, early: Response | None = None) -> None:
        """Answer a finished turn, after the running response if there is one."""
        self._owes_answer = wanted and self._config.answers
        if self._owes_answer and not self.answering:
            options = self._config.for_response({})
            if early and early.release(options, self._config.reply_config(options)):
                return self._add(early)
            self.create(options)
        if early:
            early.cancel()

    def cancel(self, id: str | None) -> None:
        named = [one for one in self._running if id in (None, one.id)]
        if not named:
            # LiveKit knows this error by its first two words, and Pipecat by its code.
            raise Refusal("response_cancel_not_active", "Cancellation failed: no such response is running.")
        if self.answering in named:
            self.interrupt("client_cancelled")
        else:
            named[-1].cancel()

    def interrupt(self, reason: str) -> None:
        self._owes_answer = False
        if response := self.answering:
            response.cancel(reason)

    def stop_making(self, item: Item) -> None:
        if (response := self.answering) and item is response.reply.message:
            response.cancel()

    def close(self) -> None:
        for response in self._running:
            response.cancel()

    @property
    def _running(self) -> list[Response]:
        return [one for one in self._started if one.active]

    def _start(
        self, options: ResponseOptions, items: list[Item] | None, turn: Item | None = None
    ) -> Response:
        config = self._config.reply_config(options)
        return Response(self._channel, self._dialogue, options, config, items, self._ended, turn)

    def _add(self, response: Response) -> None:
        self._started = [*self._running, response]
        self._owes_answer &= not response.in_conversation

    def _ended(self, response: Response) -> None:
        if response.in_conversation:
            self._on_end(response)
            self.answer_turn(self._owes_answer)

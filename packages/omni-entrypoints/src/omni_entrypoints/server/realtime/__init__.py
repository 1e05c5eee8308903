"""`WS /v1/realtime`: one conversation, in the dialect that the client turns out to speak."""

import asyncio
import time
from functools import partial
from typing import Any

import msgspec

from omni_core import InvalidRequestError, OmniError
from omni_entrypoints.server.context import ServerContext
from omni_entrypoints.server.http.body import read
from omni_entrypoints.server.http.errors import SHUTTING_DOWN, HttpError
from omni_entrypoints.server.http.sockets import POLICY_VIOLATION, SERVICE_RESTART, Socket
from omni_entrypoints.server.realtime.channel import Channel, Refusal, reported
from omni_entrypoints.server.realtime.openai_dialect import EVENTS, OpenAIDialect
from omni_entrypoints.server.realtime.openai_response import emit
from omni_entrypoints.server.realtime.vllm_dialect import APPEND, COMMIT, UPDATE, VllmDialect

IDLE_SECONDS = 3600
"""The idle limit, as long as an OpenAI session lasts, because a muted client sends nothing."""
BACKLOG = 8
"""The unsent events at which reading pauses. Below it, a slow link delays no interruption."""
NEW_WORK = (COMMIT, "conversation.item.create", "response.create")
"""The events that are refused while the server drains."""


class Head(msgspec.Struct):
    """The fields of an event that are read before its dialect is known."""

    type: str
    event_id: str | None = None
    session: Any = None
    final: Any = None


async def converse(context: ServerContext, socket: Socket) -> None:
    async with asyncio.TaskGroup() as tasks:
        await _Session(Channel(context, socket, tasks), socket).run(tasks)


def _lora_scale(given: str | None) -> float | None:
    try:
        return msgspec.convert(given, float | None, strict=False)
    except msgspec.ValidationError:
        raise InvalidRequestError("lora_scale must be a number.", "lora_scale") from None


class _Session:
    def __init__(self, channel: Channel, socket: Socket) -> None:
        self._channel, self._socket = channel, socket
        self._openai, self._vllm = OpenAIDialect(channel), VllmDialect(channel)
        is_known = socket.openai or "intent" in socket.query or socket.secret_session is not None
        # OpenAI's clients name the model in the address, and vLLM-Omni's in an event.
        is_openai = is_known or "model" in socket.query
        self._dialect: OpenAIDialect | VllmDialect = self._openai if is_openai else self._vllm
        self._early = None if is_known else bytearray()
        """The audio that has come while its rate is in doubt; None once the dialect is known."""

    async def run(self, group: asyncio.TaskGroup) -> None:
        channel = self._channel
        try:
            await self._open()
        except OmniError as error:
            return await self._end(error, POLICY_VIOLATION)
        session = self._openai.config.shown
        emit(channel, "session.created", id=session["id"], created=int(time.time()), session=session)
        endings = [group.create_task(self._listen()), group.create_task(self._drain())]
        done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for task in endings:
            task.cancel()
        await self._end(*await done.pop())

    async def _drain(self) -> tuple[OmniError, int]:
        """Returns once the server is stopping and the session has nothing in flight."""
        await self._socket.wait_for_drain()
        self._openai.turns.discard_early()  # No more audio is taken, so its turn cannot end.
        await self._channel.tasks.wait_until_idle()
        return HttpError(503, SHUTTING_DOWN), SERVICE_RESTART

    async def _listen(self) -> tuple[OmniError, int]:
        """Handles events until the client has been silent for too long."""
        channel = self._channel
        timeout = max(IDLE_SECONDS, channel.settings.socket_idle_timeout)
        while True:
            await channel.flush(BACKLOG)
            try:
                data = await self._socket.receive(timeout)
            except TimeoutError:
                message = f"Nothing was sent for {timeout:g} s, so the session ends. Connect again."
                return Refusal("session_expired", message), 1000
            with channel.tasks.busy(), reported(self._fail):
                head = await read(data, Head)
                with reported(partial(self._fail, event_id=head.event_id)):
                    await self._handle(head, data)

    async def _open(self) -> None:
        query = self._socket.query
        for name in ("duplex", "call_id"):
            if query.get(name, "").lower() not in ("", "0", "false"):
                if name == "duplex" and not self._socket.openai:
                    self._dialect = self._vllm
                raise Refusal("unsupported", f"{name} is not supported. Leave it out of the address.", name)
        if (intent := query.get("intent", "")) not in ("", "transcription"):
            raise Refusal("unsupported", "intent must be transcription, or be left out.", "intent")
        model, scale = query.get("model"), _lora_scale(query.get("lora_scale"))
        self._vllm.use_model(model, scale)
        adapter = model if model in self._channel.engine.orchestrator.loras else None
        self._openai.config.adapter, self._openai.config.lora_scale = adapter, scale
        session = msgspec.json.decode(self._socket.secret_session or b"{}")
        usual = "transcription" if self._channel.engine.pipeline.only_transcribes else "realtime"
        session = {"type": intent or usual} | session
        named = {"model": adapter} if adapter and session["type"] == "realtime" else {}
        await self._openai.configure(named | session)

    async def _handle(self, head: Head, data: bytes) -> None:
        if self._socket.is_draining:
            if head.type == APPEND:  # A microphone sends these all the time, and an error would end the call.
                return
            if head.type in NEW_WORK:
                raise HttpError(503, SHUTTING_DOWN)
        if self._is_openais(head):
            self._vllm.close()
            early, self._dialect, self._early = self._early, self._openai, None
            if early:
                await self._openai.input_audio_buffer_append(bytes(early))
        elif self._early is not None and head.type in (UPDATE, COMMIT):
            self._dialect, self._early = self._vllm, None
        if self._dialect is self._openai:
            await self._openai.handle(head.type, data)
        elif (audio := await self._vllm.handle(data)) and self._early is not None:
            self._early += audio

    def _is_openais(self, head: Head) -> bool:
        if head.type == UPDATE:
            return head.session is not None
        if head.type == APPEND:
            return self._dialect is self._openai
        if head.type == COMMIT:
            # A bare commit opens a turn in one dialect, and ends it in the other.
            return head.final is None and (self._dialect is self._openai or bool(self._early))
        return head.type in EVENTS

    def _fail(self, error: OmniError, event_id: str | None = None) -> None:
        self._dialect.fail(error, event_id)

    async def _end(self, error: OmniError, code: int) -> None:
        self._dialect.close()
        self._fail(error)
        self._socket.close_code = code
        await self._channel.close()

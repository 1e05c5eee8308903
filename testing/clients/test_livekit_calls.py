"""LiveKit's agent session and OpenAI plugin with their default settings, in a call with the cascade."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from livekit import rtc
from livekit.agents import Agent, AgentSession, utils
from livekit.agents.voice import io
from livekit.plugins import openai

from testing.clients.client_caller import FRANCE, INSTRUCTIONS, ITALY, RATE


class Microphone(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="caller")
        self._frames = caller.microphone()

    async def __anext__(self):
        frame = await anext(self._frames)
        return rtc.AudioFrame(frame, RATE, 1, len(frame) // 2)


class Speaker(io.AudioOutput):
    def __init__(self, caller):
        super().__init__(
            label="caller", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE
        )
        self._caller = caller

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._caller.is_playing:
            self._caller.is_playing = True
            self.on_playback_started(created_at=time.time())
        self._caller.played += frame.data.tobytes()

    def flush(self):
        super().flush()
        if self._caller.is_playing and not self._caller.is_stuck:
            self._caller.is_playing = False
            self.on_playback_finished(
                playback_position=len(self._caller.played) / 2 / RATE, interrupted=False
            )

    def clear_buffer(self):
        if self._caller.is_playing:
            self._caller.interrupted()
            self.on_playback_finished(playback_position=0.5, interrupted=True)


@asynccontextmanager
async def running(caller, agent=None, **models):
    def transcribed(event):
        if event.is_final:
            caller.heard.append(event.transcript)

    def added(event):
        if getattr(event.item, "role", None) == "assistant":
            caller.answers.append(event.item.text_content)

    def changed(event):
        # To learn its own echo, a session is deaf while it speaks, for some seconds from its first word on.
        if event.new_state == "speaking" and not caller.may_interrupt_at:
            caller.may_interrupt_at = time.monotonic() + session.options.aec_warmup_duration

    async with utils.http_context.open(), AgentSession(**models) as session:
        session.input.audio, session.output.audio = Microphone(caller), Speaker(caller)
        session.on("user_input_transcribed", transcribed)
        session.on("conversation_item_added", added)
        session.on("agent_state_changed", changed)
        session.on("error", lambda event: caller.errors.append(event.error))
        await session.start(agent or Agent(instructions=INSTRUCTIONS), record=False)
        yield session


@pytest.fixture
def address(cascade):
    return {"base_url": f"{cascade.url}/v1", "api_key": "none"}


def test_the_realtime_model(address, caller):
    async def call():
        async with running(caller, llm=openai.realtime.RealtimeModel(**address)) as session:

            async def end_turn():
                session.commit_user_turn()
                await caller.until(lambda: caller.heard == [""])

            await caller.converse(end_turn)
            answers = [item for item in session.history.messages() if item.role == "assistant"]
            assert [item.interrupted for item in answers] == [False, True, False]

    asyncio.run(call())


def test_speech_to_text_a_language_model_and_speech(address, caller):
    async def call():
        models = {"stt": openai.STT(**address), "llm": openai.LLM(**address), "tts": openai.TTS(**address)}
        async with running(caller, **models):
            await caller.converse()

    asyncio.run(call())


@pytest.mark.parametrize("options", [{"use_realtime": True}, {"model": "gpt-live-transcribe"}], ids=str)
def test_speech_to_text_over_a_socket(address, caller, options):
    """The server ends the first one's turns, and the client the second's."""

    async def call():
        async with running(caller, stt=openai.STT(**address, **options)):
            await caller.cough()
            await caller.say(FRANCE)
            await caller.say(ITALY)
        assert len(caller.heard) == 2 and not caller.errors

    asyncio.run(call())

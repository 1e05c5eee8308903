"""The OpenAI Agents SDK's realtime runner and voice pipeline with their default settings, on the cascade."""

import asyncio
from contextlib import asynccontextmanager

import agents
import numpy as np
import pytest
from agents.realtime import RealtimeAgent, RealtimeRunner
from agents.voice import AudioInput, SingleAgentVoiceWorkflow, StreamedAudioInput, VoicePipeline

from testing.clients.client_caller import FRANCE, INSTRUCTIONS, ITALY, letters
from testing.harness.manual import names_from


@pytest.fixture(autouse=True)
def manual(cascade):
    """The manual's settings, which point the SDK at the server and turn its tracing off."""
    return names_from("docs/guide/clients.md", "set_tracing_disabled", cascade)


@asynccontextmanager
async def beside(*works):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
        yield
        for task in tasks:
            task.cancel()


def test_the_realtime_runner(manual, caller):
    history = []

    async def send_audio(session):
        async for frame in caller.microphone():
            await session.send_audio(frame)

    async def receive(session):
        async for event in session:
            if event.type == "audio":
                caller.played += event.audio.data
                caller.is_playing = True
            elif event.type == "audio_end":
                caller.is_playing = caller.is_stuck
            elif event.type == "audio_interrupted":
                caller.interrupted()
            elif event.type == "error":
                caller.errors.append(event.error)
            elif event.type == "history_updated":
                history[:] = event.history
                caller.answers = [
                    text_of(item) for item in history if getattr(item, "role", "") == "assistant"
                ]
            elif event.type == "raw_model_event" and event.data.type == "input_audio_transcription_completed":
                caller.heard.append(event.data.transcript)

    async def call():
        runner = RealtimeRunner(RealtimeAgent(name="Assistant", instructions=INSTRUCTIONS))
        config = manual["model_config"]
        async with (
            await runner.run(model_config=config) as session,
            beside(send_audio(session), receive(session)),
        ):

            async def end_turn():
                await session.send_audio(bytes(2), commit=True)
                await caller.until(lambda: caller.heard == [""])

            await caller.converse(end_turn)

    asyncio.run(call())


def text_of(item):
    return "".join(part.transcript or "" for part in item.content)


@pytest.fixture
def pipeline(caller):
    class Workflow(SingleAgentVoiceWorkflow):
        async def run(self, transcription):
            caller.heard.append(transcription)
            pieces = []
            async for piece in super().run(transcription):
                pieces.append(piece)
                yield piece
            caller.answers.append("".join(pieces))

    return VoicePipeline(workflow=Workflow(agents.Agent(name="Assistant", instructions=INSTRUCTIONS)))


async def play(caller, result):
    async for event in result.stream():
        if event.type == "voice_stream_event_audio":
            caller.played += event.data.tobytes()
        elif event.type == "voice_stream_event_lifecycle":
            caller.is_playing = event.event == "turn_started"


def test_the_voice_pipeline_speaks_exactly_its_answer_to_a_recording(pipeline, caller):
    async def call():
        await play(caller, await pipeline.run(AudioInput(np.frombuffer(caller.speech(FRANCE), np.int16))))
        assert caller.heard == [FRANCE] and "Paris" in caller.answers[0]
        assert letters(await caller.words(caller.played)) == letters(caller.answers[0])

    asyncio.run(call())


def test_the_voice_pipeline_on_a_live_microphone(pipeline, caller):
    """It has no interruptions of its own."""

    async def call():
        audio = StreamedAudioInput()

        async def send_audio():
            async for frame in caller.microphone():
                await audio.add_audio(np.frombuffer(frame, np.int16))

        playing = asyncio.create_task(play(caller, await pipeline.run(audio)))
        playing.add_done_callback(lambda task: caller.errors.extend(filter(None, [task.exception()])))
        async with beside(send_audio()):
            await caller.cough()
            await caller.ask(FRANCE)
            await caller.ask(ITALY)
        await audio.add_audio(None)  # It commits the silence that is left, and waits for its transcript.
        await caller.until(playing.done)
        await playing
        assert len(caller.heard) == 2

    asyncio.run(call())

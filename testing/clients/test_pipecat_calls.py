"""Pipecat's OpenAI services with their default settings, in a call with the cascade."""

import asyncio
from contextlib import asynccontextmanager

from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime import events
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from testing.clients.client_caller import FRANCE, INSTRUCTIONS, ITALY, RATE
from testing.harness.manual import names_from


class Speaker(BaseOutputTransport):
    def __init__(self, caller):
        super().__init__(TransportParams(audio_out_enabled=True))
        self._caller = caller

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self._caller.played += frame.audio
        await self._caller.until(lambda: not self._caller.is_stuck)
        return True

    async def push_frame(self, frame, direction=FrameDirection.DOWNSTREAM):
        if isinstance(frame, frames.BotStartedSpeakingFrame | frames.BotStoppedSpeakingFrame):
            self._caller.is_playing = isinstance(frame, frames.BotStartedSpeakingFrame)
        await super().push_frame(frame, direction)

    async def process_frame(self, frame, direction):
        if isinstance(frame, frames.InterruptionFrame):
            self._caller.interrupted()
        await super().process_frame(frame, direction)


class Transcripts(FrameProcessor):
    def __init__(self, caller):
        super().__init__()
        self._caller = caller

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TranscriptionFrame):
            self._caller.heard.append(frame.text)
        await self.push_frame(frame, direction)


@asynccontextmanager
async def running(caller, *processors, rate=RATE):
    worker = PipelineWorker(Pipeline(list(processors)), params=PipelineParams(audio_in_sample_rate=rate))
    started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    worker.add_event_handler("on_pipeline_error", lambda _, frame: caller.errors.append(frame.error))

    async def send_audio():
        async for frame in caller.microphone(rate):
            await worker.queue_frame(frames.InputAudioRawFrame(frame, rate, 1))

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    run = asyncio.create_task(runner.run())
    await caller.until(started.is_set)
    sending = asyncio.create_task(send_audio())
    try:
        yield worker
    finally:
        sending.cancel()
        await worker.cancel()
        await run


def aggregators(caller, messages=None, **user):
    pair = LLMContextAggregatorPair(LLMContext(messages), user_params=LLMUserAggregatorParams(**user))
    pair.assistant().add_event_handler(
        "on_assistant_turn_stopped", lambda _, message: caller.answers.append(message.content)
    )
    return pair.user(), pair.assistant()


def test_the_realtime_service(cascade, caller):
    async def call():
        llm = names_from("docs/guide/clients.md", "OpenAIRealtimeLLMService", cascade)["llm"]
        # By default it asks for no transcripts, so they are read from the conversation's items.
        items, (user, assistant) = [], aggregators(caller, [{"role": "system", "content": INSTRUCTIONS}])
        llm.add_event_handler("on_conversation_item_created", lambda _, id, item: items.append(item))

        async def note_transcript(_, id, item):
            if item and item.role == "assistant" and item.status == "in_progress":
                question = next(one for one in reversed(items) if one.role == "user")
                caller.heard.append((await llm.retrieve_conversation_item(question.id)).content[0].transcript)

        async def end_turn():
            await llm.send_client_event(events.InputAudioBufferCommitEvent())
            await llm.send_client_event(events.ResponseCreateEvent())
            await caller.until(lambda: items)

        async with running(caller, user, llm, Speaker(caller), assistant) as worker:
            await worker.queue_frame(frames.LLMRunFrame())
            await caller.until(lambda: caller.answers and caller.played and not caller.is_playing)
            caller.played.clear()
            items.clear()
            llm.add_event_handler("on_conversation_item_created", note_transcript)
            await caller.converse(end_turn)

    asyncio.run(call())


def test_speech_to_text_a_language_model_and_speech(cascade, caller):
    async def call():
        address = {"base_url": f"{cascade.url}/v1", "api_key": "none"}
        llm = OpenAILLMService(**address, settings=OpenAILLMService.Settings(system_instruction=INSTRUCTIONS))
        stt, tts = OpenAISTTService(**address), OpenAITTSService(**address)
        user, assistant = aggregators(caller, vad_analyzer=SileroVADAnalyzer())
        async with running(
            caller, stt, Transcripts(caller), user, llm, tts, Speaker(caller), assistant, rate=16000
        ):
            await caller.converse()

    asyncio.run(call())


def test_the_realtime_speech_to_text_service(cascade, caller):
    async def call():
        stt = OpenAIRealtimeSTTService(base_url=f"ws://127.0.0.1:{cascade.port}/v1/realtime", api_key="none")
        user, _ = aggregators(caller, vad_analyzer=SileroVADAnalyzer())
        async with running(caller, stt, Transcripts(caller), user, rate=16000) as worker:
            await caller.cough()
            await worker.queue_frame(frames.VADUserStoppedSpeakingFrame())
            await caller.say(FRANCE)
            await caller.say(ITALY)
        assert len(caller.heard) == 2 and not caller.errors

    asyncio.run(call())

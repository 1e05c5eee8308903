"""Pipecat's OpenAI TTS service, in a pipeline of Pipecat's."""

import asyncio

import numpy as np
from pipecat.frames import frames
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import run_test

from testing.harness.manual import names_from
from testing.media.client_sound import RATE, TEXT, assert_sounds_like, decoded


def speak(server, sent, patience=60, base="/openai/v1", make=None, **settings):
    """The samples that leave the service, and its errors."""

    async def run():
        service = (
            make()
            if make
            else OpenAITTSService(
                base_url=server.url + base,
                api_key="none",
                settings=OpenAITTSService.Settings(**settings),
                stop_frame_timeout_s=patience,
            )
        )
        return await run_test(service, frames_to_send=sent, start_timeout=60)

    down, up = asyncio.run(run())
    sound = [frame for frame in down if isinstance(frame, frames.TTSAudioRawFrame)]
    assert all((frame.sample_rate, frame.num_channels) == (RATE, 1) for frame in sound)
    errors = [frame.error for frame in up if isinstance(frame, frames.ErrorFrame)]
    return decoded(b"".join(frame.audio for frame in sound), "pcm"), errors


def test_its_defaults_give_the_plain_reply(server, plain):
    heard, errors = speak(server, [frames.TTSSpeakFrame(TEXT)])
    assert not errors
    assert_sounds_like(heard, plain(TEXT, "alloy"), "pcm")


def test_the_manuals_example(server, plain):
    sent = [frames.TTSSpeakFrame(TEXT)]
    heard, errors = speak(
        server, sent, make=lambda: names_from("docs/guide/clients.md", "OpenAITTSService", server)["tts"]
    )
    assert not errors
    assert_sounds_like(heard, plain(TEXT, "alloy"), "pcm")


def test_a_language_models_words_are_spoken_sentence_by_sentence(server, plain):
    words = [frames.LLMTextFrame(piece) for piece in ("H", "i.", " Go", ".")]
    sent = [frames.LLMFullResponseStartFrame(), *words, frames.LLMFullResponseEndFrame()]
    heard, errors = speak(server, sent, base="/v1", voice="onyx")
    assert not errors
    assert_sounds_like(heard, np.concatenate([plain(text, "onyx") for text in ("Hi.", "Go.")]), "pcm")


def test_a_refusal_arrives_with_its_message(server):
    # After a refusal it waits out its patience.
    heard, errors = speak(server, [frames.TTSSpeakFrame(TEXT)], patience=5, instructions="a" * 501)
    assert not len(heard) and "limit is 500" in errors[0]

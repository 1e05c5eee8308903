"""Trained Whisper behind the routes: known sentences at known times, and Omni's own reading of a text."""

import math

import numpy as np
import pytest

from omni_entrypoints import Omni
from testing.harness.serving import attached, strict_sdk, wav_bytes
from testing.media.long_speech import SENTENCES, accuracy, long_speech
from testing.media.utterances import RATE, pcm, utterance
from testing.media.words import word_error_rate


@pytest.fixture(scope="module")
def client():
    with (
        Omni("openai/whisper-base", device="cpu") as omni,
        attached(omni, "whisper") as http,
        strict_sdk(http) as sdk,
    ):
        yield sdk


def wav(samples):
    return wav_bytes(pcm(samples), RATE)


def test_sentences_in_noise_are_heard_and_placed(client):
    samples, sentences = long_speech(100)
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    reply = client.audio.transcriptions.create(model="whisper-1", file=wav(samples), **fields)
    figures = accuracy(sentences, reply.model_dump())
    assert figures["word_errors_percent"] < 5 and figures["words_in_gaps"] == 0, figures
    assert figures["starts_on_time_percent"] >= 95 and reply.language == "english", figures
    assert [one.start for one in reply.segments] == pytest.approx([one.start for one in sentences], abs=0.2)
    assert all(one.tokens and -1 < one.avg_logprob < 0 for one in reply.segments)


def test_quiet_speech_without_a_pause_is_not_lost(client):
    sounds = (utterance(text) for text in SENTENCES[:16])
    samples = np.concatenate(
        [sound[slice(*np.flatnonzero(np.abs(sound) > 0.02)[[0, -1]])] for sound in sounds]
    )
    assert len(samples) > 35 * RATE
    heard = client.audio.transcriptions.create(model="whisper-1", file=wav(samples / 100))
    assert word_error_rate(" ".join(SENTENCES[:16]), heard.text) < 0.05


def test_omni_transcribes_its_own_reading(client):
    text = " ".join(SENTENCES[12:])
    parts = {"listener": {"model": "none"}, "thinker": {"model": "none"}}
    with Omni(device="cpu", stage_overrides=parts) as speaker, attached(speaker, "cascade") as http:
        reading = http.post(
            "/v1/audio/speech", json={"input": text, "response_format": "mp3"}
        ).raise_for_status()
    *deltas, done = client.audio.transcriptions.create(
        model="gpt-transcribe", file=reading.content, stream=True
    )
    assert len(deltas) > 1 and "".join(one.delta for one in deltas) == done.text
    assert word_error_rate(text, done.text) < 0.05


def test_logprobs_and_translations(client):
    file = wav(utterance(SENTENCES[0]))
    heard = client.audio.transcriptions.create(model="gpt-transcribe", file=file, include=["logprobs"])
    assert "".join(one.token for one in heard.logprobs).strip() == heard.text
    assert word_error_rate(SENTENCES[0], heard.text) == 0
    assert math.log(0.5) < np.mean([one.logprob for one in heard.logprobs]) < 0
    english = client.audio.translations.create(model="whisper-1", file=file, response_format="verbose_json")
    assert english.language == "english" and word_error_rate(SENTENCES[0], english.segments[0].text) == 0

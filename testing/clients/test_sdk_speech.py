"""The openai SDK at the speech route. Its chat and transcription are tested beside those routes."""

import base64
import json

import numpy as np
import openai
import pytest

from testing.media.client_sound import LONG, TEXT, assert_sounds_like, decoded

FORMATS = ["wav", "pcm", "flac", "mp3", "aac", "opus"]
ASKED = {"model": "tts-1", "input": TEXT, "voice": "alloy"}


@pytest.fixture(scope="module")
def speech(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio.speech


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_the_same_sound_whole_and_streamed(speech, plain, format):
    whole = decoded(speech.create(**ASKED, response_format=format).content, format)
    assert_sounds_like(whole, plain(TEXT, "alloy"), format)
    with speech.with_streaming_response.create(**ASKED, response_format=format, stream_format="audio") as raw:
        assert raw.headers["transfer-encoding"] == "chunked"
        streamed = decoded(raw.read(), format)
    assert len(streamed) == len(whole)
    assert_sounds_like(streamed, plain(TEXT, "alloy"), format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_can_be_heard_while_the_rest_is_being_made(server, speech, format):
    """Only a request that is still running can be broken by a pause."""
    asked = ASKED | {"input": LONG, "response_format": format, "stream_format": "sse"}
    with speech.with_streaming_response.create(**asked) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
        data = b"".join(base64.b64decode(next(events)["audio"]) for _ in range(2))
        server.http.post("/pause").raise_for_status()
        server.http.post("/resume").raise_for_status()
        last = next(event for event in events if event["type"] != "speech.audio.delta")
    assert last["type"] == "speech.audio.error"
    assert len(decoded(data, format)) >= 1920


def test_openais_voice_names_speak_as_the_models_own(speech, plain):
    def samples(voice):
        reply = speech.create(**ASKED | {"voice": voice}, response_format="pcm")
        return decoded(reply.content, "pcm")

    assert not np.array_equal(samples("onyx"), plain(TEXT, "alloy"))
    assert_sounds_like(samples({"id": "ryan"}), plain(TEXT, "ryan"), "pcm")
    with pytest.raises(openai.BadRequestError, match=r"nobody.*ryan"):
        samples("nobody")


def test_speed_and_a_file(speech, plain, tmp_path):
    with speech.with_streaming_response.create(**ASKED, speed=2, instructions="Calmly.") as reply:
        reply.stream_to_file(tmp_path / "fast.wav")
    fast = decoded((tmp_path / "fast.wav").read_bytes(), "wav")
    assert len(fast) == pytest.approx(len(plain(TEXT, "alloy")) / 2, rel=0.02)

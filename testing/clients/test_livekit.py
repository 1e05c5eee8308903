"""LiveKit's OpenAI TTS plugin, through its stream of frames."""

import asyncio

import pytest
from livekit.agents import APIConnectionError, APIConnectOptions, APIStatusError
from livekit.plugins.openai import TTS

from testing.harness.manual import names_from
from testing.media.client_sound import LONG, RATE, TEXT, assert_sounds_like, decoded

MODELS = ["gpt-4o-mini-tts", "tts-1"]
"""The plugin asks the first for events, and the second for raw chunks."""
MARKER = RATE // 100
"""The silent samples with which LiveKit may end a stream."""


def speak(server, text, on_first_frame=None, make=None, **options):
    """The samples, and the plugin's own measurements."""

    async def run():
        pieces, measured = [], []
        async with make() if make else TTS(base_url=f"{server.url}/v1", api_key="none", **options) as tts:
            tts.on("metrics_collected", measured.append)
            async with tts.synthesize(text, conn_options=APIConnectOptions(max_retry=0)) as stream:
                async for event in stream:
                    assert (event.frame.sample_rate, event.frame.num_channels) == (RATE, 1)
                    if on_first_frame and not pieces:
                        on_first_frame()
                    pieces.append(bytes(event.frame.data))
        return decoded(b"".join(pieces), "pcm"), measured

    return asyncio.run(run())


def test_its_defaults_give_the_plain_reply_as_one_mp3_with_its_usage(server, plain):
    heard, [measured] = speak(server, TEXT)
    assert_sounds_like(heard, plain(TEXT, "ash"), "mp3")
    assert measured.output_tokens == len(plain(TEXT, "ash")) // 1920
    assert server.http.get(f"/v1/omni/requests/{measured.request_id}").status_code == 200


def test_the_manuals_example(server, plain):
    heard, _ = speak(server, TEXT, make=lambda: names_from("docs/guide/clients.md", "livekit", server)["tts"])
    assert_sounds_like(heard[:-MARKER] if not heard[-MARKER:].any() else heard, plain(TEXT, "ash"), "pcm")


@pytest.mark.parametrize(("model", "format"), [(MODELS[0], "pcm"), (MODELS[1], "wav"), (MODELS[1], "aac")])
def test_other_formats(server, plain, model, format):
    heard, _ = speak(server, TEXT, model=model, voice="ryan", response_format=format)
    if format == "pcm" and not heard[-MARKER:].any():
        heard = heard[:-MARKER]
    assert_sounds_like(heard, plain(TEXT, "ryan"), format)


@pytest.mark.parametrize("model", MODELS)
def test_a_stream_broken_by_an_error_is_an_error(server, model):
    paused = []

    def abort():
        paused.extend(server.http.post(path).status_code for path in ("/pause", "/resume"))

    with pytest.raises(APIConnectionError):
        speak(server, LONG, abort, model=model)
    assert paused == [200, 200]


def test_a_refusal_arrives_with_its_message(server):
    with pytest.raises(APIStatusError, match=r"nobody.*ryan"):
        speak(server, TEXT, voice="nobody")

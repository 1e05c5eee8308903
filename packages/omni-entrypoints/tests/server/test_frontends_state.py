"""What one frontend of a real model was told, every other knows at once."""

import json
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest

from omni_entrypoints import Omni
from omni_entrypoints.inputs.media.sources import Access
from omni_entrypoints.server.settings import Settings
from testing.checkpoints import tiny_qwen3_omni, tiny_tts
from testing.harness.realtime_client import plain
from testing.harness.serving import SMALL, attached, forked, frames, tones, until, wav_bytes

SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"


class Turns:
    """Two frontends, of which only one runs at a time."""

    def __init__(self, server, http):
        self._frontends = [psutil.Process(one.pid) for one in server._processes.values()]
        self._http = http

    def other(self):
        """A client of the frontend that was stopped until now."""
        self._frontends.reverse()
        running, stopped = self._frontends
        stopped.suspend()
        until(lambda: stopped.status() == psutil.STATUS_STOPPED)
        running.resume()
        return self._http


@contextmanager
def in_turns(omni):
    settings = Settings(model="tiny", names=("tiny",), access=Access(None), dev_mode=True)
    with (
        forked(omni._engine, settings, 2) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{server.port}",
            timeout=120,
            trust_env=False,
            headers={"connection": "close"},
        ) as http,
    ):
        turns = Turns(server, http)
        try:
            yield turns.other
        finally:
            turns._frontends[1].resume()


@pytest.fixture(scope="module")
def cloner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloner")
    with Omni(
        tiny_tts.write(folder / "model", "base"), **SMALL, custom_voice_dir=str(folder / "voices")
    ) as omni:
        yield omni


def sound(http, **fields):
    return np.frombuffer(
        http.post(SPEECH, json=frames(3, **fields)).raise_for_status().content, "<i2"
    ).astype(int)


def test_a_voice_is_saved_replaced_and_deleted_for_all(cloner):
    def save(http, rate):
        files = {"audio_sample": ("clip.wav", wav_bytes(tones(1.5, 24000)[: int(1.2 * rate)], rate))}
        http.post(VOICES, data={"name": "ann", "consent": "yes"}, files=files).raise_for_status()

    with in_turns(cloner) as other:
        save(other(), 24000)
        first = sound(http := other(), voice="ann")
        assert "ann" in http.get(VOICES).json()["voices"]
        save(http := other(), 12000)
        second = sound(http, voice="ann")
        assert abs(first - second).max() > 30
        np.testing.assert_allclose(sound(other(), voice="ann"), second, atol=2)
        other().delete(f"{VOICES}/ann").raise_for_status()
        assert other().post(SPEECH, json=frames(3, voice="ann")).status_code == 400


@pytest.mark.parametrize("stream_format", [None, "audio"])
def test_a_long_text_sounds_as_it_does_from_one_process(cloner, stream_format):
    text = " ".join(f"This is sentence number {number} of a long text." for number in range(60))
    fields = {"input": text, "speaker_embedding": [0.5] * tiny_tts.WIDTH, "stream_format": stream_format}
    with attached(cloner, "tiny") as http:
        expected = sound(http, **fields)
    assert len(expected) > 5 * 3 * 1920
    with in_turns(cloner) as other:
        np.testing.assert_allclose(sound(other(), **fields), expected, atol=2)


def test_audio_ids_client_secrets_and_the_weights_version_are_the_whole_servers(tmp_path):
    folder, hello = tiny_qwen3_omni.write(tmp_path), {"role": "user", "content": "Hi."}

    def tokens(http, **reply):
        messages = [hello, {"role": "assistant", **reply}, hello]
        return http.post("/tokenize", json={"messages": messages}).raise_for_status().json()["tokens"]

    with Omni(folder, device="cpu", max_model_len=256) as omni, in_turns(omni) as other:
        lengths = [{"max_tokens": 4, "ignore_eos": True}, {"max_tokens": 3}, {}]
        body = {
            "messages": [hello],
            "audio": {"voice": "alloy", "format": "pcm16"},
            "modalities": ["text", "audio"],
            "sampling_params_list": lengths,
        }
        reply = other().post("/openai/v1/chat/completions", json=body).raise_for_status().json()
        audio = reply["choices"][0]["message"]["audio"]
        http = other()
        assert tokens(http, audio={"id": audio["id"]}) == tokens(http, content=audio["transcript"])

        session = {"session": {"instructions": "Be brief."}}
        secret = http.post("/v1/realtime/client_secrets", json=session).json()["value"]
        with plain(other(), additional_headers={"authorization": f"Bearer {secret}"}) as client:
            assert json.loads(client.socket.recv(60))["session"]["instructions"] == "Be brief."

        other().post("/start_weight_update").raise_for_status()
        assert other().post("/v1/completions", json={"prompt": "Hi."}).status_code == 503
        other().post("/v1/omni/update_weights", json={"path": str(folder)}).raise_for_status()
        assert other().post("/finish_weight_update", json={"weight_version": 2**64}).status_code == 400
        other().post("/finish_weight_update", json={"weight_version": "second"}).raise_for_status()
        for route, body in (("/tokenize", {}), ("/v1/completions", {"max_tokens": 1})):
            reply = other().post(route, json={"prompt": "Hi.", **body}).raise_for_status()
            assert reply.headers["x-omni-weight-version"] == "second"

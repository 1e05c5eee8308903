"""The requests of two programs that are too large to install: Open WebUI and `vllm bench serve --omni`."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from testing.harness import serving
from testing.harness.serving import data_url, events, read_wav, refusal, tones, wav_bytes
from testing.media.client_sound import TEXT, assert_sounds_like, decoded
from testing.media.media_files import image_bytes, noise, video_bytes

NO_KEY = {"authorization": "Bearer None"}
SOUND = wav_bytes(tones(1, 16000), 16000)


@pytest.fixture(scope="module")
def omni_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("omni")
    write = "import sys; from testing.checkpoints.tiny_qwen2_5_omni import write; write(sys.argv[1])"
    command = [serving.OMNI[0], "-c", write, folder / "model"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    flags = ["--omni", "--device", "cpu", "--max-model-len", 896, "--served-model-name", "tiny"]
    brief = {stage: {"default_sampling_params": {"max_tokens": 6}} for stage in ("0", "1")}
    flags += ["--stage-overrides", json.dumps(brief)]
    with serving.launched(folder, folder / "model", *flags) as server:
        yield server.wait_ready()


def test_open_webui_lists_models_and_voices_and_gets_mp3_without_asking(server, plain):
    [model] = server.http.get("/openai/v1/audio/models").json()["models"]
    assert model == {"id": "tiny", "name": "tiny"}
    voices = server.http.get("/openai/v1/audio/voices").json()["voices"]
    assert {"id": "ryan", "name": "ryan"} in voices
    body = {"model": model["id"], "input": TEXT, "voice": "ryan"}
    reply = server.http.post("/openai/v1/audio/speech", json=body, headers={"authorization": "Bearer"})
    assert reply.headers["content-type"] == "audio/mpeg"
    assert_sounds_like(decoded(reply.content, "mp3"), plain(TEXT, "ryan"), "mp3")


def test_open_webui_dictates(cascade):
    speech = cascade.speak({"input": "Good morning.", "response_format": "wav"}).content
    form = {"data": {"model": "whisper-1", "language": "en"}, "files": {"file": ("a.wav", speech)}}
    reply = cascade.http.post("/openai/v1/audio/transcriptions", **form)
    assert "morning" in reply.raise_for_status().json()["text"]


def test_open_webui_chats_in_text(omni_server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "stream": True}
    reply = omni_server.http.post("/openai/v1/chat/completions", json=body).raise_for_status()
    assert '"modality":"text"' in reply.text and '"modality":"audio"' not in reply.text


def test_pcm_is_streamed_unasked_only_under_openais_prefix(server):
    body = {"input": TEXT, "response_format": "pcm"}
    streamed, whole = (server.http.post(f"{base}/audio/speech", json=body) for base in ("/openai/v1", "/v1"))
    assert streamed.headers["transfer-encoding"] == "chunked" and "content-length" in whole.headers


def test_the_benchmarks_speech(server, plain):
    body = {
        "model": "tiny",
        "input": TEXT,
        "stream": True,
        "stream_format": "audio",
        "response_format": "pcm",
    }
    reply = server.http.post("/v1/audio/speech", json=body, headers=NO_KEY).raise_for_status()
    assert_sounds_like(decoded(reply.content, "pcm"), plain(TEXT, "default"), "pcm")


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_the_benchmarks_mixed_media_after_a_prompt_that_does_not_fit(omni_server, limit):
    urls = {
        "image_url": data_url(image_bytes(noise(), "JPEG"), "image/jpeg"),
        "video_url": data_url(video_bytes(2, 30), "video/mp4"),
        "audio_url": data_url(SOUND, "audio/mpeg"),
    }

    def post(text):
        parts = [{"type": "text", "text": text}, *({"type": k, k: {"url": url}} for k, url in urls.items())]
        body = {
            "model": "tiny",
            "messages": [{"role": "user", "content": parts}],
            "temperature": 0.0,
            limit: 2,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "ignore_eos": True,
        }
        return omni_server.http.post("/v1/chat/completions", json=body, headers=NO_KEY)

    assert "896" in refusal(post("1" * 900))
    *chunks, last = events(post("Describe them."))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    assert all(chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"] for chunk in chunks)
    files = [chunk["choices"][0]["delta"].get("content") for chunk in chunks if chunk["modality"] == "audio"]
    assert sum(len(read_wav(base64.b64decode(file))[0]) for file in files if file) > 0

"""Adapters over HTTP: loading them, and naming them on every route that generates."""

import base64
import json
import os

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from websockets.sync.client import connect

from omni_entrypoints import Omni
from testing.checkpoints import adapters, tiny_qwen3_omni, trained
from testing.harness.serving import attached, frames, launched, refusal, wav_bytes
from testing.media.utterances import RATE, pcm, utterance

pytestmark = pytest.mark.forked_commands

HELLO = [{"role": "user", "content": "Hi."}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A server whose adapter "mine" changes the thinker."""
    folder = tiny_qwen3_omni.write(tmp_path_factory.mktemp("omni"))
    model = adapters.trainable("qwen3_omni", folder)
    layers = adapters.linear_layers(model, "thinker.model")
    path = adapters.write(model, tmp_path_factory.mktemp("mine"), target_modules=layers, lora_alpha=32)
    short = {"0": {"default_sampling_params": {"max_tokens": 6, "temperature": 0, "ignore_eos": True}}}
    options = {"enable_lora": True, "lora_modules": {"mine": path}, "stage_overrides": short}
    with (
        Omni(folder, device="cpu", output_modalities=["text"], **options) as omni,
        attached(omni, "base") as http,
    ):
        yield http


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    """The folders of Qwen3-TTS and of an adapter that is a voice."""
    trained.write_tts(folder := tmp_path_factory.mktemp("tts"))
    model = adapters.trainable("qwen3_tts", folder)
    path = adapters.write(model, tmp_path_factory.mktemp("voice"), target_modules=adapters.ATTENTION)
    width = json.loads((folder / "config.json").read_text())["talker_config"]["hidden_size"]
    save_file(
        {"target_speaker_embedding": torch.linspace(-1, 1, width)}, f"{path}/speaker_embedding.safetensors"
    )
    return folder, path


@pytest.fixture(scope="module")
def speaker(voice, tmp_path_factory):
    folder, path = voice
    modules = [f"Ada={path}", json.dumps({"name": "soft", "path": path, "scale": 0.3})]
    flags = ["--device=cpu", "--served-model-name=base", "--api-server-count=2", "--codec-chunk-frames=1"]
    env = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    home = tmp_path_factory.mktemp("server")
    with launched(home, folder, "--enable-lora", "--lora-modules", *modules, *flags, env=env) as server:
        yield server.wait_ready()


def until_event(socket, kind):
    while (event := json.loads(socket.recv(60)))["type"] != kind:
        assert event["type"] != "error", event
    return event


def converse(http, model, **query):
    url = http.base_url.copy_with(scheme="ws", path="/v1/realtime", params={"model": model, **query})
    with connect(str(url), proxy=None) as socket:
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]}
        socket.send(json.dumps({"type": "conversation.item.create", "item": item}))
        socket.send(json.dumps({"type": "response.create"}))
        return until_event(socket, "response.done")["response"]["output"][0]["content"]


def listen(http, model, dialect, **query):
    """What a socket writes on hearing a clip: in vLLM-Omni's events, or in a transcription session."""
    is_vllms = dialect == "vllm"
    query |= ({"model": model} if query else {}) if is_vllms else {"model": model, "intent": "transcription"}
    audio = base64.b64encode(pcm(utterance("Hello."))).decode()
    quiet = {"type": "transcription", "audio": {"input": {"turn_detection": None}}}
    sent = [
        {"type": "session.update"} | ({"model": model} if is_vllms else {"session": quiet}),
        {"type": "input_audio_buffer.append", "audio": audio},
        {"type": "input_audio_buffer.commit"} | ({"final": True} if is_vllms else {}),
    ]
    with connect(
        str(http.base_url.copy_with(scheme="ws", path="/v1/realtime", params=query)), proxy=None
    ) as socket:
        for event in sent:
            socket.send(json.dumps(event))
        if is_vllms:
            return until_event(socket, "transcription.done")["text"]
        return until_event(socket, "conversation.item.input_audio_transcription.completed")["transcript"]


def posting(path, read, **body):
    return lambda http, model, **more: read(
        http.post(path, json={"model": model, **body, **more}).raise_for_status().json()
    )


def transcribe(http, model, **more):
    file = {"file": wav_bytes((utterance("Hello.") * 20_000).astype("int16")[:, None], RATE)}
    return http.post("/v1/audio/transcriptions", data={"model": model, **more}, files=file).json()["text"]


def choices(reply):
    return reply["choices"]


ROUTES = {
    "chat": posting("/v1/chat/completions", choices, messages=HELLO),
    "batch": posting("/v1/chat/completions/batch", choices, messages=[HELLO]),
    "completions": posting("/v1/completions", choices, prompt="Hi."),
    "generate": posting("/inference/v1/generate", choices, token_ids=[5, 6]),
    "responses": posting("/v1/responses", lambda reply: reply["output"][0]["content"], input="Hi."),
    "transcriptions": transcribe,
    "realtime": converse,
    "realtime of vLLM": lambda http, model, **more: listen(http, model, "vllm", **more),
    "realtime transcription": lambda http, model, **more: listen(http, model, "openai", **more),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_text_route_applies_the_adapter_and_its_scale(thinker, route):
    ask = ROUTES[route]
    assert ask(thinker, "mine") != ask(thinker, "base") == ask(thinker, "mine", lora_scale=0)


def test_a_request_names_only_what_is_loaded_and_the_routes_are_off_by_default(thinker):
    base, adapter = thinker.get("/v1/models").json()["data"]
    assert (base["id"], adapter["id"], adapter["parent"]) == ("base", "mine", "base")
    assert thinker.get("/v1/models/mine").json() == adapter
    assert thinker.post("/v1/completions", json={"model": "mine", "prompt": "a"}).json()["model"] == "mine"
    assert thinker.post("/v1/completions", json={"model": adapter["root"], "prompt": "a"}).status_code == 404
    assert "needs an adapter" in refusal(
        thinker.post("/v1/completions", json={"prompt": "a", "lora_scale": 1})
    )
    reply = thinker.post(LOAD, json={"lora_name": "other", "lora_path": adapter["root"]})
    assert reply.status_code == 404 and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.text


def test_an_adapter_with_a_speaker_is_a_voice_on_every_speech_route(speaker):
    def speak(**fields):
        return speaker.speak(frames(3, **fields)).raise_for_status().content

    def samples(data):
        return np.frombuffer(data, "<i2").astype(int)

    assert speaker.http.get("/v1/audio/voices").json()["voices"] == ["Ada", "default", "soft"]
    own, soft = speak(voice="ada"), speak(voice="soft")
    assert own == speak(model="Ada") == speak(model="Ada", voice="alloy") == speak(model="soft", lora_scale=1)
    assert own != soft == speak(voice="Ada", lora_scale=0.3)
    assert "only one" in refusal(speaker.speak(frames(3, model="Ada", voice="soft")))

    batch = frames(
        3, model="Ada", items=[{"input": "Hello there.", **more} for more in ({}, {"model": "soft"})]
    )
    del batch["input"]
    results = speaker.http.post("/v1/audio/speech/batch", json=batch).json()["results"]
    assert np.abs(samples(own) - samples(soft)).max() > 100
    for result, alone in zip(results, (own, soft), strict=True):  # A batch may move the last bit.
        assert np.abs(samples(base64.b64decode(result["audio_data"])) - samples(alone)).max() <= 1
    [choice] = speaker.http.post("/inference/v1/speech", json=frames(3, model="soft")).json()["choices"]
    assert base64.b64decode(choice["audio_data"]) == soft

    config = frames(3, type="session.config", model="Ada", lora_scale=0.3)
    with connect(f"ws://127.0.0.1:{speaker.port}/v1/audio/speech/stream", proxy=None) as socket:
        for event in (config, {"type": "input.text", "text": config.pop("input")}, {"type": "input.done"}):
            socket.send(json.dumps(event))
        until_event(socket, "audio.start")
        assert socket.recv(60) == soft


def test_every_frontend_has_an_adapter_from_its_load_to_its_unload(speaker, voice):
    named = {"lora_name": "third"}
    with httpx.Client(base_url=speaker.url, timeout=120, trust_env=False) as other:
        # The two connections stay open, and so go to different frontends.
        for one, two in [(speaker.http, other), (other, speaker.http)]:
            assert two.post("/v1/audio/speech", json=frames(1, model="third")).status_code == 404
            assert one.post(LOAD, json=named | {"lora_path": voice[1]}).json()["is_voice"]
            two.post("/v1/audio/speech", json=frames(1, voice="third")).raise_for_status()
            assert "loaded already" in refusal(two.post(LOAD, json=named | {"lora_path": voice[1]}))
            two.post(LOAD, json=named | {"lora_path": voice[1], "load_inplace": True}).raise_for_status()
            two.post(UNLOAD, json=named).raise_for_status()
            assert one.post(UNLOAD, json=named).status_code == 404


def test_loading_is_guarded_and_a_refusal_changes_nothing(speaker, voice):
    http, good = speaker.http, {"lora_name": "new", "lora_path": voice[1]}
    listed = http.get("/v1/models").json()
    assert http.post(LOAD, json=good, headers={"origin": speaker.url}).status_code == 403
    assert http.post("/sleep").status_code == 404
    for changes, cause in [
        ({"lora_name": None}, "lora_name is missing"),
        ({"lora_name": "base"}, "stands for the served model"),
        ({"lora_name": "tts-1"}, "stands for the served model"),
        ({"lora_path": f"{voice[1]}/missing"}, "cannot be read"),
        ({"lora_path": str(voice[0])}, "adapter"),
        ({"scale": 1e9}, "must be a number from"),
    ]:
        assert cause in refusal(http.post(LOAD, json=good | changes))
    assert [one["id"] for one in http.get("/v1/models").json()["data"]] == [
        one["id"] for one in listed["data"]
    ]

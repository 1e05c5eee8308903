"""A Base checkpoint behind the server, which runs in this process so that its stages can be watched."""

import json
import socket
from http.client import IncompleteRead

import numpy as np
import pytest

from omni_entrypoints import Omni
from testing.checkpoints import tiny_tts
from testing.harness.inspection import open_requests, submitted_count
from testing.harness.serving import (
    FRAME,
    SMALL,
    answer,
    attached,
    data_url,
    frames,
    posted,
    tones,
    until,
    wav_bytes,
)

CLIP = data_url(wav_bytes(tones(1.2, 16000), 16000))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_tts.write(tmp_path_factory.mktemp("base").resolve(), "base")


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(folder, **SMALL) as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni, folder):
    with attached(omni, "base", folder) as client:
        yield client


def speak(http, **fields):
    return http.post("/v1/audio/speech", json=frames(3, **fields))


def offline(omni, **information):
    information |= {"text": "Hello there.", "max_new_tokens": 3}
    [output] = omni.generate({"additional_information": information, "temperature": 0, "min_tokens": 3})
    assert output.error is None
    return output.multimodal_output["audio"].numpy().clip(-1, 1) * 32767


def heard(response):
    return np.frombuffer(response.raise_for_status().content, "<i2")


def usage(omni):
    return omni._engine.orchestrator.usage().values()


def test_data_urls_and_arrays_agree_at_every_rate(omni, http):
    sounds = []
    for rate, channels in [(8000, 1), (16000, 2), (44100, 2), (48000, 1)]:
        samples = tones(1.16, rate, channels)
        response = speak(http, ref_audio=data_url(wav_bytes(samples, rate)), ref_text="La.")
        # 1.16 s take 15 frames only if the rate and the channels were read right.
        assert response.headers["x-vllm-omni-input-audio-tokens"] == "15"
        sounds.append(offline(omni, ref_audio=[(samples.mean(axis=1) / 32768, rate)], ref_text=["La."]))
        np.testing.assert_allclose(heard(response), sounds[-1], atol=2)
    assert np.abs(sounds[0] - sounds[1]).max() > 20


@pytest.mark.parametrize(("seconds", "rate", "channels"), [(0.5, 8000, 1), (300, 8000, 1), (180, 44100, 2)])
def test_a_clip_outside_the_limits_gets_a_400_that_states_them(http, seconds, rate, channels):
    silence = np.zeros((int(seconds * rate), channels), np.int16)
    response = speak(http, ref_audio=data_url(wav_bytes(silence, rate)), ref_text="La.")
    assert response.status_code == 400 and "30 s" in response.json()["error"]["message"]
    assert len(heard(speak(http, ref_audio=CLIP, ref_text="La."))) == 3 * FRAME


def test_every_way_to_name_a_voice(omni, http, folder):
    path = folder / "clip.wav"
    path.write_bytes(wav_bytes(tones(1.2, 16000), 16000))
    by_alias = speak(http, references=[{"audio_path": path.as_uri(), "text": "La."}])
    np.testing.assert_allclose(heard(by_alias), offline(omni, ref_audio=path, ref_text="La."), atol=2)
    by_vector = speak(http, ref_audio=CLIP, x_vector_only_mode=True)
    np.testing.assert_allclose(
        heard(by_vector), offline(omni, ref_audio=CLIP, x_vector_only_mode=True), atol=2
    )
    width = json.loads((folder / "config.json").read_text())["talker_config"]["hidden_size"]
    embedding = np.linspace(-1, 1, width, dtype=np.float32)
    expected = offline(omni, voice_clone_prompt=[{"ref_spk_embedding": embedding}])
    np.testing.assert_allclose(heard(speak(http, speaker_embedding=embedding.tolist())), expected, atol=2)


def test_a_wrong_clone_request_names_its_field_before_any_stage_works(omni, http):
    until(lambda: not any(stage.requests for stage in usage(omni)))
    steps = [stage.steps for stage in usage(omni)]
    cases = {
        "ref_text": {"ref_audio": CLIP},
        "voice": {"voice": "ryan"},
        "speaker_embedding": {"speaker_embedding": [0.1, 0.2]},
        "references": {"references": [{"audio_path": CLIP}], "ref_audio": CLIP},
    }
    for field, body in cases.items():
        response = speak(http, **body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert [stage.steps for stage in usage(omni)] == steps
    assert len(heard(speak(http, ref_audio=CLIP, ref_text="La."))) == 3 * FRAME


def test_fifty_disconnects_stop_all_work(omni, http):
    """With 8 slots most are still queued when they leave. A third wait for a whole reply."""
    voice = {"ref_audio": CLIP, "x_vector_only_mode": True}
    before = heard(speak(http, **voice))
    clients = []
    for n in range(50):
        body = json.dumps(frames(3000, stream_format=["audio", "sse", None][n % 3], **voice)).encode()
        head = b"POST /v1/audio/speech HTTP/1.1\r\nhost: test\r\ncontent-length: %d\r\n\r\n" % len(body)
        clients.append(socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60))
        clients[-1].sendall(head + body)
        if n == 0:
            assert clients[0].recv(12) == b"HTTP/1.1 200"
    until(lambda: submitted_count(omni) == 50, 60)
    until(lambda: max(stage.requests for stage in usage(omni)) > 1, 60)
    for client in clients:
        client.close()
    until(lambda: not any(stage.requests or stage.slots or stage.blocks for stage in usage(omni)), 10)
    assert not open_requests(omni)
    np.testing.assert_allclose(heard(speak(http, **voice)), before, atol=2)


@pytest.mark.parametrize("mode", [None, "audio", "sse"])
def test_speech_that_a_pause_aborts_never_passes_as_whole(omni, http, mode):
    body = frames(4096, stream_format=mode, ref_audio=CLIP, x_vector_only_mode=True)
    until(lambda: not any(stage.requests for stage in usage(omni)))
    client = posted(http.base_url.port, "/v1/audio/speech", body)
    stream = answer(client) if mode else until(lambda: any(stage.requests for stage in usage(omni)))
    omni.pause_generation()
    omni.resume_generation()
    if not mode:
        assert answer(client).status == 503
        return
    with pytest.raises(IncompleteRead) as cut:
        stream.read()
    assert mode == "audio" or b"aborted" in cut.value.partial.rpartition(b"event: speech.audio.")[2]


def test_a_model_that_writes_no_text_refuses_the_text_routes(http):
    chat = {"messages": [{"role": "user", "content": "Hi."}]}
    for path, body in (("/v1/chat/completions", chat), ("/v1/completions", {"prompt": "Hi."})):
        assert "writes no text" in http.post(path, json=body).json()["error"]["message"]
    assert http.post("/v1/audio/transcriptions", files={"file": b"a"}).json()["error"]["param"] == "model"
    ids = http.post("/tokenize", json={"prompt": "Hi."}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "Hi."}

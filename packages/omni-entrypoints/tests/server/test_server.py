import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import httpx
import numpy as np
import openai
import pytest

from omni_entrypoints.inputs.media.audio import decode
from omni_entrypoints.server.http.endpoint import MAX_BODY_BYTES
from testing.checkpoints import tiny_tts
from testing.harness.serving import FRAME, SMALL_FLAGS, frames, launched, read_wav, until

KEY = "sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = ["--omni", "--api-key", KEY, "--served-model-name", "tiny", "--log-stats"]
    with launched(folder, tiny_tts.write(folder / "model"), *SMALL_FLAGS, *flags) as server:
        server.wait_ready().http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def pcm(data):
    return np.frombuffer(data, "<i2").astype(int)


def assert_same_sound(one, other):
    assert len(one) == len(other) and np.abs(other).max() > 30
    np.testing.assert_allclose(one, other, atol=2)


def events(response):
    parsed = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", block).groups()
        parsed.append(json.loads(data))
        assert parsed[-1]["type"] == name
    return parsed


def error(response, status):
    assert response.status_code == status, response.text
    details = response.json()["error"]
    assert details.keys() == {"message", "type", "param", "code"}
    return details


def test_a_whole_reply_is_wav_with_usage_headers(server):
    response = server.speak(frames(5, response_format=None))
    samples, rate = read_wav(response.content)
    assert (response.headers["content-type"], len(samples), rate) == ("audio/wav", 5 * FRAME, 24000)
    names = ("input", "output", "total", "input-text", "input-audio")
    tokens_in, out, total, text, audio = (int(response.headers[f"x-vllm-omni-{n}-tokens"]) for n in names)
    assert (out, total, text, audio) == (5, tokens_in + 5, tokens_in, 0) and text > 0


def test_a_streamed_wav_has_one_header_and_the_pcm_replys_samples(server):
    expected = pcm(server.speak(frames(40)).content)
    streamed = server.speak(frames(40, response_format="wav", stream_format="audio"))
    assert streamed.headers["transfer-encoding"] == "chunked"
    assert len(streamed.content) == 44 + 2 * len(expected)
    assert_same_sound(read_wav(streamed.content)[0], expected)
    assert_same_sound(decode(io.BytesIO(streamed.content), 30).samples * 32768, expected)


@pytest.mark.parametrize("name", ["pcm", "wav", "mp3"])
def test_events_join_into_the_raw_stream(server, name):
    # Two chunks. Smaller ones are cut by the stages' pace, and other cuts round the samples otherwise.
    body = frames(20, response_format=name, stream=True, initial_codec_chunk_frames=16)
    raw, response = server.speak(body | {"stream_format": "audio"}), server.speak(body)
    assert response.headers["content-type"] == "text/event-stream"
    *deltas, done = events(response)
    assert {(delta["type"], delta["response_format"]) for delta in deltas} == {("speech.audio.delta", name)}
    assert len(deltas) > 1 and b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == raw.content
    assert (done["type"], done["usage"]["output_tokens"]) == ("speech.audio.done", 20)


def test_audio_arrives_while_the_request_is_still_running(server):
    ended = server.log.count("request_level_metrics")
    with server.stream(frames(3000, stream_format="audio")) as response:
        assert len(next(response.iter_raw())) > 0
    # Had the talker finished first, the request's record would precede that of the next one.
    server.speak(frames(2, input="The next one.")).raise_for_status()
    records = until(lambda: re.findall(r'\{"type": "request_level_metrics".*', server.log)[ended:])
    assert all(json.loads(record)["stages"]["0"]["num_tokens_out"] < 3000 for record in records)


def test_a_missed_end_token_stops_at_the_limit_and_every_client_can_tell(server):
    limit = 50 + 12 * 2
    body = {"input": "Hi", "response_format": "pcm", "extra_params": {"min_tokens": limit}}
    whole = server.speak(body)
    assert (whole.headers["x-omni-finish-reason"], len(whole.content)) == ("length", 2 * limit * FRAME)
    raw = server.speak(body | {"stream_format": "audio"})
    assert len(raw.content) == 2 * int(raw.headers["x-omni-max-samples"]) == 2 * limit * FRAME
    assert events(server.speak(body | {"stream_format": "sse"}))[-1]["finish_reason"] == "length"
    with server.stream({"input": "Hi", "stream_format": "audio"}) as plain:
        assert int(plain.headers["x-omni-max-samples"]) == limit * FRAME


def test_fields_reach_the_model(server):
    def sound(**fields):
        body = frames(4, extra_params={"min_tokens": 4}, seed=1, voice="ryan", initial_codec_chunk_frames=4)
        return server.speak(body | fields).raise_for_status().content

    same = [
        {"voice": "RYAN", "model": "tts-1", "speed": 1.0, "sample_rate": 24000, "word_timestamps": False},
        {"voice": {"id": "ryan"}, "model": "tiny", "task_type": "CustomVoice", "ref_audio": None},
        {"voice": None, "speaker": "ryan", "language": "Auto", "instructions": ""},
    ]
    other = [
        {"voice": "default"},
        {"seed": 2},
        {"language": "German"},
        {"instructions": "Whisper."},
        {"non_streaming_mode": False},
        {"extra_params": {"min_tokens": 4, "temperature": 0}},
    ]
    assert {sound(**fields) for fields in same} == {sound()}
    assert len({sound(), *(sound(**fields) for fields in other)}) == 1 + len(other)
    first = events(server.speak(frames(6, stream=True, initial_codec_chunk_frames=4)))[0]
    assert len(base64.b64decode(first["audio"])) == 2 * 4 * FRAME


BAD_FIELDS = [
    ("input", "", "empty"),
    ("input", " \n", "empty"),
    ("input", "a" * 200_001, "limit is 200,000"),
    ("input", 5, "str"),
    ("voice", "", "ryan"),
    ("voice", "nobody", "ryan"),
    ("language", "Klingon", "English"),
    ("task_type", "Singing", "CustomVoice"),
    ("instructions", "a" * 501, "500"),
    ("ref_audio", "data:audio/wav;base64,AAAA", "not readable audio"),
    ("ref_audio", "file:///clip.wav", "--allowed-local-media-path"),
    ("ref_audio", "{url}/health", "--allow-private-media"),
    ("response_format", "m4a", "wav, pcm, mp3, flac, aac, opus"),
    ("speed", 4.01, "0.25 to 4"),
    ("speed", 0, "0.25 to 4"),
    ("sample_rate", 44000, "8000, 11025"),
    ("stream_format", "video", "audio or sse"),
    ("max_new_tokens", 0, "4096"),
    ("seed", 2**63, "64-bit"),
    ("speaker_embedding", ["a"], "float"),
    ("speaker_embedding", [0.5] * 300_000, "1 MiB"),
    ("extra_params", {"min_p": 0.1}, "repetition_penalty"),
    ("word_timestamps", True, "word_timestamps"),
    ("duration_seconds", 0, "other models"),
    ("vioce", "ryan", "voice"),
]


def test_bad_input_gets_a_400_that_names_it_while_other_requests_go_on(server):
    expected = pcm(server.speak(frames(200)).content)
    with server.stream(frames(200, stream_format="audio")) as neighbour, ThreadPoolExecutor(1) as pool:
        heard = pool.submit(neighbour.read)
        for transport in (None, "audio", "sse"):
            for field, value, cause in BAD_FIELDS:
                value = value.format(url=server.url) if field == "ref_audio" else value
                details = error(server.speak({"input": "Hi.", "stream_format": transport, field: value}), 400)
                assert (details["param"], details["type"]) == (field, "invalid_request_error")
                assert cause in details["message"] and len(details["message"]) < 1000
        assert_same_sound(pcm(heard.result()), expected)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{}",
        b"[]",
        b'{"input": "\xff"}',
        b'{"input": "\\ud800"}',
        b'{"input": "a", "speaker_embedding": ' + b"[" * 100_000,
    ],
    ids=range(6),
)
def test_a_malformed_body_gets_a_400(server, body):
    assert "body" in error(server.http.post("/v1/audio/speech", content=body), 400)["message"]


def test_json_has_limits_of_depth_and_of_number(server):
    for value, limit in ((b"[" * 100_000, "64 levels"), (b"[" + b"[]," * 300_000, "262,144")):
        response = server.http.post("/tokenize", content=b'{"mm_processor_kwargs": {"a": ' + value)
        assert limit in error(response, 400)["message"]


def test_a_body_may_begin_with_a_bom(server):
    body = json.dumps(frames(2)).encode("utf-8-sig")
    assert len(server.http.post("/v1/audio/speech", content=body).content) == 2 * 2 * FRAME


def test_a_body_has_a_size_limit_declared_or_not(server):
    body = b" " * (MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert "32 MiB" in error(server.http.post("/v1/audio/speech", content=content), 400)["message"]


def test_unknown_models_routes_and_methods(server):
    assert "tiny" in error(server.speak(frames(2, model="other")), 404)["message"]
    assert "/v1/models" in error(server.http.post("/v1/moderations"), 404)["message"]
    assert "makes no images" in error(server.http.post("/v1/images/generations"), 400)["message"]
    assert "POST /v1/audio/speech" in error(server.http.get("/v1/audio/speech"), 405)["message"]
    assert "--enable-sleep-mode" in error(server.http.post("/sleep"), 404)["message"]


def test_all_but_the_probes_need_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        stages = [
            {"stage": name, "replica": 0, "state": "ready", "restarts": 0} for name in ("talker", "code2wav")
        ]
        for probe in (stranger.get("/health"), stranger.get("/ping"), stranger.post("/ping")):
            assert probe.raise_for_status().json() == {"status": "healthy", "stages": stages}
        assert server.http.get("/health").json()["stages"] == [stage | {"cause": ""} for stage in stages]
        assert stranger.get("/health/live").status_code == 200
        assert stranger.get("/version").json() == {"version": metadata.version("omni-entrypoints")}
        error(stranger.post("/sleep"), 401)
        error(stranger.get("/v1/models"), 401)
        error(stranger.post("/v1/audio/speech", json=frames(2), headers={"authorization": "Bearer no"}), 401)


def test_the_openai_client(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, http_client=http) as client:
        [model] = client.models.list()
        assert model.id == "tiny" and model.max_model_len > 0
        body = frames(5)
        arguments = {"model": model.id, "input": body.pop("input"), "voice": "ryan"}
        speech = client.audio.speech.create(**arguments, extra_body=body | {"response_format": "mp3"})
        assert speech.response.headers["content-type"] == "audio/mpeg"
        assert decode(io.BytesIO(speech.content), 30).seconds == pytest.approx(0.4, abs=0.1)
        streaming = client.audio.speech.with_streaming_response
        with streaming.create(**arguments, stream_format="audio", extra_body=body) as response:
            assert len(b"".join(response.iter_bytes())) == 2 * 5 * FRAME
        with pytest.raises(openai.BadRequestError, match="nobody"):
            client.audio.speech.create(**arguments | {"voice": "nobody"})


def test_a_log_file_holds_plain_lines_and_json_records(server):
    server.speak(frames(2, voice="\x1b[31m\nforged"))
    server.http.get("/%1b%0aforged")
    server.speak(frames(7))
    until(lambda: '"num_tokens_out": 7' in server.log)
    lines = server.log.split("\n")
    assert all(line.isprintable() and not line.startswith("forged") for line in lines)
    assert not re.search("Traceback|━|it/s", server.log)
    assert all(json.loads(line)["e2e_time_ms"] > 0 for line in lines if "request_level_metrics" in line)

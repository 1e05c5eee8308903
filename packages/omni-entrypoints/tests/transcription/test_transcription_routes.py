"""A recogniser served alone: its routes through OpenAI's SDK, its socket and its page."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import numpy as np
import pytest

from omni_entrypoints import Omni
from omni_entrypoints.server.http import form, spool
from testing.harness.browsing import chromium
from testing.harness.inspection import open_requests
from testing.harness.realtime_client import b64, connected, plain
from testing.harness.serving import attached, events, refusal, strict_sdk, until, wav_bytes
from testing.media.cues import read_cues
from testing.media.utterances import RATE, pcm
from testing.toys.toy_recogniser import recording

PATH = "/v1/audio/transcriptions"
STARTS = [1, 2.5, 40, 170]
TEXT = "w20. w21. w22. w23."


@pytest.fixture(scope="module")
def omni():
    with Omni("testing.toys.toy_recogniser:timed", device="cpu") as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "toy", max_upload_mib=8) as http:
        yield http


@pytest.fixture(scope="module")
def client(http):
    with strict_sdk(http) as client:
        yield client


@pytest.fixture(scope="module")
def long():
    """It is too large to stay in memory."""
    return wav_bytes(pcm(recording(STARTS)[0]), RATE)


@pytest.fixture(scope="module")
def short():
    return wav_bytes(pcm(recording(STARTS[:2])[0]), RATE)


def test_the_sdk_parses_every_format(client, long):
    def heard(**fields):
        return client.audio.transcriptions.create(model="whisper-1", file=long, **fields)

    simple = heard()
    assert (simple.text, simple.usage.seconds, len(simple.languages)) == (TEXT, 172, 2)
    assert heard(response_format="text") == f"{TEXT}\n"
    verbose = heard(
        response_format="verbose_json", timestamp_granularities=["word", "segment"], language="DE"
    )
    assert (verbose.text, verbose.language, verbose.duration) == (TEXT, "german", 172)
    assert [word.word for word in verbose.words] == TEXT.split()
    assert [word.start for word in verbose.words] == pytest.approx(STARTS, abs=0.1)
    assert [(one.id, one.avg_logprob, one.no_speech_prob) for one in verbose.segments[:2]] == [
        (at, -0.25, 0.125) for at in range(2)
    ]
    assert heard(response_format="verbose_json").words is None
    for format in ("srt", "vtt"):
        cues = read_cues(heard(response_format=format), format)
        assert " ".join(text for *_, text in cues) == TEXT
        assert [start for start, *_ in cues[-2:]] == pytest.approx(STARTS[2:], abs=0.1)


def test_a_streams_deltas_add_up_to_its_text(client, long, short):
    for file, deltas in ((short, ["w20.", " w21."]), (long, ["w20.", " w21.", " w22.", " w23."])):
        *parts, done = client.audio.transcriptions.create(model="gpt-transcribe", file=file, stream=True)
        assert [part.delta for part in parts] == deltas
        assert (done.type, done.text) == ("transcript.text.done", "".join(deltas))


def test_a_stream_that_fails_ends_with_the_error(http, long):
    lines = []
    with (
        pytest.raises(httpx.RemoteProtocolError),
        http.stream(
            "POST", PATH, files={"file": long}, data={"stream": "true", "prompt": "fail 23"}
        ) as reply,
    ):
        lines.extend(line for line in reply.iter_lines() if line)
    assert "The speech from 169 to 172 s failed" in json.loads(lines[-1][6:])["error"]["message"]


def test_silence_is_empty_in_every_format(http):
    files = {"file": wav_bytes(np.zeros((20 * RATE, 1), np.int16), RATE)}
    replies = {
        kind: http.post(PATH, files=files, data={"response_format": kind})
        for kind in ("srt", "vtt", "verbose_json")
    }
    assert (replies["srt"].text, replies["vtt"].text) == ("", "WEBVTT\n\n")
    assert replies["verbose_json"].json().items() >= {"text": "", "segments": [], "duration": 20}.items()
    assert [event["text"] for event in events(http.post(PATH, files=files, data={"stream": "true"}))] == [""]


def test_the_chunking_strategy_moves_the_cuts(client, short):
    def seeks(**strategy):
        fields = {"response_format": "verbose_json", "chunking_strategy": {"type": "server_vad", **strategy}}
        return {
            one.seek for one in client.audio.transcriptions.create(model="toy", file=short, **fields).segments
        }

    assert seeks() == {0} and len(seeks(silence_duration_ms=300)) == 2 and seeks(threshold=1) == set()
    assert 70 <= min(seeks(prefix_padding_ms=200)) <= 90


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        (
            {"timestamp_granularities[]": "letter", "response_format": "verbose_json"},
            "timestamp_granularities",
        ),
        ({"include[]": "logprobs"}, "include"),
        ({"language": "fr"}, "language"),
        ({"temperature": "-1"}, "temperature"),
        ({"known_speaker_names[]": "Ann"}, "known_speaker_names"),
        ({"file[]": "a"}, "file"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, short, fields, param):
    reply = http.post(PATH, files={"file": short}, data=fields)
    assert param in refusal(reply) and reply.json()["error"]["param"] == param


def test_bad_uploads_are_refused(http, short, omni, monkeypatch):
    request = http.build_request("POST", PATH, files={"file": short})
    body, headers = request.read(), {"content-type": request.headers["content-type"]}
    assert "last boundary" in refusal(http.post(PATH, content=body[:-100], headers=headers))
    assert "given twice" in refusal(http.post(PATH, files=[("file", short), ("file", short)]))
    assert "one file" in refusal(http.post(PATH, data={"file": "a.wav"}))
    endless = iter([body[:-100], *[bytes(1 << 20)] * 8])
    assert "8 MiB (--max-upload-mib)" in refusal(http.post(PATH, content=endless, headers=headers))
    in_bits = (body[at : at + 997] for at in range(0, len(body), 997))
    assert http.post(PATH, content=in_bits, headers=headers).json()["text"] == "w20. w21."
    monkeypatch.setattr(form, "BODY_SECONDS", 0.2)
    for length, status in ((9 << 20, b" 400 "), (1000, b" 408 ")):
        with socket.create_connection(("127.0.0.1", http.base_url.port), 30) as raw:
            raw.sendall(f"POST {PATH} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n".encode())
            assert status in raw.recv(1000)
    until(lambda: not open_requests(omni))


def test_uploads_share_a_bounded_part_of_the_disk(http, omni, long, short, monkeypatch):
    def post(file):
        return http.post(PATH, files={"file": file})

    omni.pause_generation(mode="keep")
    with ThreadPoolExecutor(4) as pool:
        try:
            waiting = [pool.submit(post, long) for _ in range(4)]  # Three fit in 16 MiB.
            refused = next(as_completed(waiting, 60)).result()
        finally:
            omni.resume_generation()
    assert refused.status_code == 429 and "16 MiB of uploads" in refused.text
    assert sorted(one.result().status_code for one in waiting) == [200, 200, 200, 429]
    assert post(long).is_success
    monkeypatch.setattr(spool, "SPARE_BYTES", 1 << 60)
    assert "nearly full" in post(long).text and post(short).is_success


def test_the_other_routes_say_what_the_model_is_for(http, short):
    for path, body in [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi."}]}),
        ("/v1/completions", {"prompt": "Hi."}),
        ("/v1/responses", {"input": "Hi."}),
        ("/v1/audio/speech", {"input": "Hi."}),
    ]:
        assert "only transcribes" in refusal(http.post(path, json=body))
    assert "cannot translate" in refusal(http.post("/v1/audio/translations", files={"file": short}))
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["toy"]
    assert http.get("/v1/audio/voices").status_code < 500


def test_a_socket_only_transcribes(http):
    sound = pcm(recording([1], 3)[0]).tobytes()
    with connected(http) as talk:
        assert talk.until("session.created")[-1]["session"]["type"] == "transcription"
        talk.append(pcm(np.repeat(recording([1], 3)[0], 3)[::2]).tobytes())
        assert (
            talk.until("conversation.item.input_audio_transcription.completed")[-1]["transcript"][:2] == "w2"
        )
        talk.sdk.session.update(session={"type": "realtime"})
        assert "cannot hold a conversation" in talk.error()["message"]
        heard = {"input": {"transcription": {"language": "fr"}}}
        talk.sdk.session.update(session={"type": "transcription", "audio": heard})
        assert talk.error()["param"] == "session.audio.input.transcription.language"
    with plain(http) as client:
        client.send("input_audio_buffer.append", audio=b64(sound))
        client.send("input_audio_buffer.commit", final=True)
        assert client.until("transcription.done")[-1]["text"] == "w20."


def test_the_page_transcribes_a_file(http, short):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(str(http.base_url))
        page.get_by_role("button", name="Transcribe").wait_for()
        assert page.locator("#text").is_hidden() and page.locator("#voice").is_hidden()
        page.set_input_files("#files", {"name": "a.wav", "mimeType": "audio/wav", "buffer": short})
        page.get_by_role("button", name="Transcribe").click()
        page.get_by_role("button", name="SubRip").wait_for()
        assert (page.inner_text(".assistant .words"), page.inner_text("#error")) == ("w20. w21.", "")

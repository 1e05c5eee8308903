"""The speech routes and long text, on a checkpoint with preset voices."""

import asyncio
import base64
import io
import json
import signal
from contextlib import contextmanager

import av
import httpx
import numpy as np
import pytest
import soxr
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from omni_core.orchestrator.requests.admission import Admission
from omni_core.request import Clip
from omni_entrypoints import Omni
from omni_entrypoints.audio.encode import ENCODERS, G711_ENCODERS
from omni_entrypoints.audio.writer import SAMPLE_RATES
from omni_entrypoints.engine import segments
from omni_entrypoints.inputs.media.audio import decode
from omni_entrypoints.inputs.media.sources import Access
from omni_entrypoints.server.app import build_app
from omni_entrypoints.server.settings import Settings
from omni_entrypoints.server.speech import socket as speech_socket
from omni_entrypoints.server.speech import speech as speech_reply
from testing.checkpoints import tiny_tts
from testing.harness.inspection import as_async, open_requests
from testing.harness.serving import FRAME, SMALL, attached, frames, hosted, read_wav, refusal, until

LONG = "".join(f"This is sentence number {n} of a long text. " for n in range(55))
PIECES = [piece.text for piece in segments.split(LONG)]


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    folder = tiny_tts.write(tmp_path_factory.mktemp("model"))
    with Omni(folder, **SMALL, max_num_requests=6, tts_batch_max_items=8, max_model_len=4096) as omni:
        yield omni


@pytest.fixture(scope="module")
def http(omni):
    with attached(omni, "tiny") as client:
        yield client


@pytest.fixture
def in_turn(monkeypatch):
    """No segment runs ahead of its reader, as on a slow or busy engine."""
    monkeypatch.setattr(Admission, "has_spare_room", lambda self: False)


@pytest.fixture
def side_by_side(monkeypatch):
    monkeypatch.setattr(Admission, "has_spare_room", lambda self: True)


@pytest.fixture(params=["in_turn", "side_by_side"])
def either_way(request):
    request.getfixturevalue(request.param)
    return request.param


def speak(http, body):
    return http.post("/v1/audio/speech", json=body).raise_for_status()


def prompt(text, count=3, **more):
    return {
        "additional_information": {"text": [text], "max_new_tokens": [count]},
        "min_tokens": count,
        **more,
    }


def codes(output):
    return output.multimodal_output["codes"].tolist()


def open_segments(omni):
    return open_requests(omni)["long"].streams


def open_streams(omni):
    return omni._engine.orchestrator._supervisor.requests._open()


def assert_same_sound(one, other):
    one, other = (np.frombuffer(data, "<i2").astype(int) for data in (one, other))
    assert len(one) == len(other) and np.abs(other).max() > 30
    np.testing.assert_allclose(one, other, atol=2)


@pytest.mark.parametrize("name", sorted(ENCODERS.keys() - G711_ENCODERS.keys()))
def test_a_format_streams_early_and_to_the_length_of_the_whole_file(omni, http, name):
    def seconds(data):
        return len(data) / 48000 if name == "pcm" else decode(io.BytesIO(data), 30).seconds

    whole = speak(http, frames(10, response_format=name))
    raw = speak(http, frames(10, response_format=name, stream_format="audio"))
    lines = speak(http, frames(10, response_format=name, stream=True)).text.splitlines()
    deltas = [json.loads(line[6:]) for line in lines if line.startswith("data: ")][:-1]
    joined = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert seconds(raw.content) == seconds(joined) == seconds(whole.content) == pytest.approx(0.8, abs=0.08)
    types = {"mp3": "audio/mpeg", "opus": "audio/ogg"}
    assert whole.headers["content-type"] == raw.headers["content-type"] == types.get(name, f"audio/{name}")
    endless = frames(4000, response_format=name, stream_format="audio")
    with http.stream("POST", "/v1/audio/speech", json=endless) as response:
        first = next(pieces := response.iter_raw())
        assert first and next(pieces) and "talker" in open_streams(omni)[0].unfinished
    until(lambda: not open_streams(omni))


def test_the_first_client_that_may_take_events_for_raw_audio_is_warned_of(omni, caplog):
    body = frames(2, stream=True)
    for default, media_type in (("sse", "text/event-stream"), ("audio", "audio/pcm")):
        with attached(omni, "tiny", stream_default=default) as http:
            assert speak(http, body).headers["content-type"] == media_type
    with attached(omni, "tiny") as http:
        for fields in ({"stream_format": "sse"}, {"response_format": "wav"}, {"stream": False}):
            speak(http, body | fields)
        accept = {"accept": "application/json, Text/Event-Stream;q=0.9"}
        http.post("/v1/audio/speech", json=body, headers=accept).raise_for_status()
        assert "--speech-stream-default" not in caplog.text
        assert {speak(http, body).headers["content-type"] for _ in range(2)} == {"text/event-stream"}
    [warning] = (record for record in caplog.records if "--speech-stream-default" in record.message)
    assert warning.levelname == "WARNING" and "vLLM-Omni 0.20 or earlier" in warning.message


def test_only_short_live_speech_is_planned_on_the_loop(omni, http, monkeypatch):
    orchestrator, loops = omni._engine.orchestrator, []
    plan = orchestrator.plan
    monkeypatch.setattr(
        orchestrator, "plan", lambda one: loops.append(asyncio._get_running_loop()) or plan(one)
    )
    for fields in ({"stream_format": "audio"}, {}, {"stream_format": "audio", "input": "La. " * 150}):
        speak(http, frames(2, **fields))
    assert [loop is not None for loop in loops] == [True, False, False]


def likeness(clip, original):
    """The correlation with 24 kHz samples, below 3 kHz and after any delay of an encoder."""
    one, other = soxr.resample(clip.samples, clip.rate, 6000), soxr.resample(original, 24000, 6000)
    return np.correlate(one, other, "full").max() / np.linalg.norm(one) / np.linalg.norm(other)


@pytest.fixture(scope="module")
def original(http):
    return np.frombuffer(speak(http, frames(10)).content, "<i2") / 32768


@pytest.mark.parametrize("rate", SAMPLE_RATES)
def test_every_format_is_served_at_every_rate(http, original, rate):
    for name in ("wav", "flac", "mp3", "aac", "opus"):
        clip = decode(io.BytesIO(speak(http, frames(10, response_format=name, sample_rate=rate)).content), 30)
        assert clip.rate == (48000 if name == "opus" else rate), name
        assert clip.seconds == pytest.approx(0.8, abs=0.25 if name in ("mp3", "aac") else 0), name
        # Random weights make noise, of which Opus keeps the spectrum and not the waveform.
        assert name == "opus" or likeness(clip, original) > 0.8, name
    raw = speak(http, frames(10, sample_rate=rate, stream_format="audio"))
    assert len(raw.content) / 2 == int(raw.headers["x-omni-max-samples"]) == rate * 0.8


@pytest.mark.parametrize("name", G711_ENCODERS)
def test_telephone_audio_is_8_khz_and_what_ffmpeg_decodes(http, original, name):
    is_a_law = name in ("alaw", "pcma", "g711_alaw")
    law, kind = ("pcm_alaw", "audio/pcma") if is_a_law else ("pcm_mulaw", "audio/pcmu")
    whole = speak(http, frames(10, response_format=name))
    streamed = speak(http, frames(10, response_format=name, stream_format="audio"))
    assert (len(whole.content), len(streamed.content), whole.headers["content-type"]) == (6400, 6400, kind)
    decoder = av.CodecContext.create(law, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    [frame] = decoder.decode(av.Packet(streamed.content))
    assert likeness(Clip(frame.to_ndarray()[0] / 32768, 8000), original) > 0.99
    assert len(speak(http, frames(10, response_format=name, sample_rate=16000)).content) == 12800


def test_the_socket_streams_telephone_audio(http):
    with session(http, stream_audio=True, response_format="mulaw") as client:
        client.send("input.text", text="Hello.")
        client.send("input.done")
        start, *chunks, _ = client.until("audio.done")
    assert (start["format"], start["sample_rate"], len(b"".join(chunks))) == ("mulaw", 8000, FRAME)


def test_speed_and_sample_rate(http):
    body = frames(10, speed=0.25, sample_rate=8000)
    samples, rate = read_wav(speak(http, body | {"response_format": "wav"}).content)
    raw = speak(http, body | {"stream_format": "audio"})
    assert (rate, len(samples), raw.headers["x-omni-max-samples"]) == (8000, 25600, "25600")
    assert len(raw.content) == 2 * 25600


def test_mp3_is_the_default_for_openai(http):
    body = frames(2, response_format=None)
    assert http.post("/openai/v1/audio/speech", json=body).headers["content-type"] == "audio/mpeg"
    [result] = http.post("/openai/v1/audio/speech/batch", json={"items": [body]}).json()["results"]
    assert result["media_type"] == "audio/mpeg"


def test_a_long_text_is_its_pieces_in_a_row_with_their_counts_summed(http, monkeypatch, either_way):
    monkeypatch.setattr(speech_reply, "BLOCK_BYTES", 3000)  # So that the reply is spooled to disk.
    alone = [speak(http, frames(3, input=piece)) for piece in PIECES]
    whole = speak(http, frames(3, input=LONG, response_format="wav"))
    raw = speak(http, frames(3, input=LONG, stream_format="audio"))
    assert len(PIECES) == 7 and "x-omni-max-samples" not in raw.headers
    for sound in (read_wav(whole.content)[0].tobytes(), raw.content):
        assert_same_sound(sound, b"".join(one.content for one in alone))
    for name in ("x-vllm-omni-input-tokens", "x-vllm-omni-output-tokens"):
        assert int(whole.headers[name]) == sum(int(one.headers[name]) for one in alone)
    assert whole.headers["x-omni-finish-reason"] == "length"


def test_a_heading_and_an_empty_line_bring_a_pause_into_a_long_text(http, side_by_side):
    title, end, pause = "# The title", "The end", bytes(24000)
    sounds = [speak(http, frames(3, input=piece)).content for piece in (title, *PIECES, end)]
    whole = speak(http, frames(3, input=f"{title}\n{LONG}\n\n{end}")).content
    assert_same_sound(whole, b"".join([sounds[0], pause, *sounds[1:-1], pause, sounds[-1]]))


def test_python_reads_long_text_for_each_sample_and_keeps_short_text_whole(omni, side_by_side):
    [output] = omni.generate(prompt(LONG, n=2, seed=1), use_tqdm=False)
    [last] = omni.generate(prompt(PIECES[-1], n=2, seed=1), use_tqdm=False)
    assert output.outputs[0].token_ids != output.outputs[1].token_ids
    for sample, end in zip(output.outputs, last.outputs, strict=True):
        assert (len(sample.token_ids), sample.token_ids[-3:]) == (3 * len(PIECES), end.token_ids)
    bare = [{"prompt": text, "max_tokens": 2} for text in ("字" * 682, "字" * 683)]
    assert [len(codes(one)) for one in omni.generate(bare, use_tqdm=False)] == [2, 2 * 3]


def test_a_long_text_fails_before_any_audio(http):
    body = frames(2, input=LONG, stream_format="audio")
    assert "nobody" in refusal(http.post("/v1/audio/speech", json=body | {"voice": "nobody"}))
    with http.stream("POST", "/v1/audio/speech", json=body | {"input": "word " * 40_000}) as response:
        assert response.status_code == 200


def between_pieces(omni, act):
    """The frames and the finish reason of a long text, if `act` comes when no piece is in the engine."""

    async def run():
        outputs = as_async(omni).generate(prompt(LONG), request_id="long")
        seen = [await anext(outputs)]
        await asyncio.to_thread(until, lambda: open_segments(omni)[0].ended)
        acting = await act(as_async(omni))
        async with asyncio.timeout(60):
            seen += [output async for output in outputs]
            await (acting or asyncio.sleep(0))
        return sum(len(one.outputs[0].token_ids) for one in seen), seen[-1].outputs[0].finish_reason

    try:
        return asyncio.run(run())
    finally:
        omni.wake_up()
        omni.resume_generation()


def test_an_abort_a_sleep_or_a_pause_between_pieces_ends_the_text(omni, in_turn):
    async def sleep(engine):
        await engine.sleep(1)

    for act in (lambda engine: engine.abort("long"), sleep, lambda engine: engine.pause_generation()):
        made, reason = between_pieces(omni, act)
        assert reason == "abort" and made <= 2 * 3 and not open_streams(omni)


def test_a_pause_that_keeps_requests_keeps_the_text(omni, either_way):
    async def pause(engine):
        await engine.pause_generation(mode="keep")
        asyncio.get_running_loop().call_later(0.2, engine._engine.orchestrator.lifecycle.resume)

    assert between_pieces(omni, pause) == (3 * len(PIECES), "length")


@pytest.mark.parametrize("command", ["pause_generation", "sleep"])
def test_a_pause_or_sleep_that_waits_waits_for_the_whole_text(omni, either_way, command):
    async def wait(engine):
        waiting = asyncio.create_task(getattr(engine, command)(mode="wait"))
        is_done = (await asyncio.wait([waiting], timeout=0.3))[0]
        assert not is_done or either_way == "side_by_side"  # There, the pieces need no reader.
        return waiting

    assert between_pieces(omni, wait) == (3 * len(PIECES), "length")


def test_without_spare_room_the_next_piece_starts_while_sound_is_unread_and_no_further_one(omni, in_turn):
    async def run():
        outputs = as_async(omni).generate(prompt(LONG, 8), request_id="long")
        await anext(outputs)
        first = outputs.ag_frame.f_locals["call"].stream
        await asyncio.to_thread(until, lambda: first.ended)
        assert len(codes(await anext(outputs))) < 7
        await asyncio.to_thread(until, lambda: [one.ended for one in open_segments(omni)] == [True, False])
        second, third = open_segments(omni)
        assert second is not first._state and third.dispatched is None
        await outputs.aclose()

    asyncio.run(run())


def test_pieces_are_made_ahead_of_their_reader_with_the_same_codes_and_sound(omni, side_by_side):
    async def run():
        outputs = as_async(omni).generate(prompt(LONG, 4, seed=3, output_kind="DELTA"), request_id="long")
        seen = [await anext(outputs)]
        await asyncio.to_thread(until, lambda: sum(one.ended for one in open_segments(omni)) == len(PIECES))
        return seen + [output async for output in outputs]

    seen = asyncio.run(run())
    alone = omni.generate([prompt(piece, 4, seed=3) for piece in PIECES], use_tqdm=False)
    assert [id for one in seen for id in one.outputs[0].token_ids] == [
        id for one in alone for id in one.outputs[0].token_ids
    ]
    got, wanted = (np.concatenate([one.multimodal_output["audio"] for one in way]) for way in (seen, alone))
    assert np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max()


def test_items_of_a_batch_take_its_defaults_and_fail_alone(http, monkeypatch):
    monkeypatch.setattr(speech_reply, "BLOCK_BYTES", 3000)
    defaults = {key: value for key, value in frames(3, voice="ryan").items() if key != "input"}
    items = [
        {"input": "One.", "voice": None},
        {"input": "Two.", "voice": "nobody"},
        {"input": "Three.", "speaker": "aiden", "response_format": "wav", "sample_rate": 8000},
        {"input": "Four.", "stream": True},
        5,
    ]
    reply = http.post("/v1/audio/speech/batch", json=defaults | {"items": items}).json()
    one, two, three, four, five = results = reply["results"]
    assert (reply["total"], reply["succeeded"], reply["failed"]) == (5, 2, 3) and reply["id"]
    assert [result["index"] for result in results] == list(range(5))
    assert_same_sound(base64.b64decode(one["audio_data"]), speak(http, defaults | {"input": "One."}).content)
    assert (one["status"], one["error"], one["usage"]["output_tokens"]) == ("success", None, 3)
    assert (three["media_type"], read_wav(base64.b64decode(three["audio_data"]))[1]) == ("audio/wav", 8000)
    for result, cause in ((two, "nobody"), (four, "stream"), (five, "object")):
        assert (result["status"], result["audio_data"]) == ("error", None) and cause in result["error"]


def test_a_batch_has_limits(http):
    def refused(count, **fields):
        return refusal(http.post("/v1/audio/speech/batch", json={"items": [frames(2)] * count, **fields}))

    assert "1 to 8" in refused(0) and "1 to 8" in refused(9)
    assert "--max-num-requests" in refused(7)
    assert "0.25 to 4" in refused(1, speed=9)


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def until(self, kind):
        """The messages up to one of that type."""
        messages = []
        while not (messages and isinstance(messages[-1], dict) and messages[-1]["type"] == kind):
            message = self.socket.recv(60)
            messages.append(message if isinstance(message, bytes) else json.loads(message))
        return messages

    def error(self):
        return self.until("error")[-1]["message"]

    def closed(self):
        with pytest.raises(ConnectionClosed) as end:
            self.socket.recv(60)
        return end.value.rcvd.code


@contextmanager
def session(http, count=3, **config):
    with connect(f"ws://127.0.0.1:{http.base_url.port}/v1/audio/speech/stream", proxy=None) as socket:
        client = Client(socket)
        if count:
            fields = frames(count, **config)
            del fields["input"]
            client.send("session.config", **fields)
        yield client


def test_a_socket_speaks_utterances_with_the_config_of_their_time(http):
    with session(http, response_format=None) as client:
        for text in ("Hello there. ", "How are", " you?"):
            client.send("input.text", text=text)
        client.send("input.done")
        client.send("session.config", response_format="flac", max_new_tokens=2, speed=2)
        client.send("input.text", text="Bye.")
        client.send("input.done")
        client.send("input.done")
        client.send("session.close")
        start, file, done, end = client.until("session.done")
        place, text = {"utterance_index": 0, "sentence_index": 0}, "Hello there. How are you?"
        assert start == {"type": "audio.start", **place, "sentence_text": text, "format": "wav"}
        assert_same_sound(read_wav(file)[0].tobytes(), speak(http, frames(3, input=text)).content)
        assert (
            done.items() >= {"type": "audio.done", **place, "total_bytes": len(file), "error": False}.items()
        )
        assert end == {"type": "session.done", "utterance_index": 0, "total_sentences": 1}
        assert len(decode(io.BytesIO(client.until("session.done")[1]), 30).samples) == FRAME
        assert client.until("session.done") == [end | {"utterance_index": 2, "total_sentences": 0}]
        assert client.closed() == 1000


@pytest.mark.parametrize(
    ("granularity", "said"), [("sentence", ["Well, yes.", "再见"]), ("clause", ["Well,", "yes.", "再见"])]
)
def test_a_socket_speaks_before_the_text_ends(http, granularity, said):
    with session(http, stream_audio=True, split_granularity=granularity, sample_rate=8000) as client:
        for text in ("Well", ", y", "es. "):
            client.send("input.text", text=text)
        messages = client.until("audio.done")
        client.send("input.text", text="再见")
        client.send("input.done")
        messages += client.until("session.done")
    starts = [one for one in messages if isinstance(one, dict) and one["type"] == "audio.start"]
    assert [(one["sentence_index"], one["sentence_text"]) for one in starts] == list(enumerate(said))
    assert {one["sample_rate"] for one in starts} == {8000} and messages[-1]["total_sentences"] == len(said)
    assert sum(len(one) for one in messages if isinstance(one, bytes)) == len(said) * 2 * FRAME


@pytest.mark.parametrize("size", [1, 5, 100])
def test_a_socket_finds_the_same_sentences_in_any_chunks(http, size):
    said = ["Capt. Brandt came on Nov. 3 to No. 7.", '"Why?" she asked.', "Nobody knew"]
    text = f"{said[0]} {said[1]}\n\n🎉\n\n{said[2]}"
    with session(http, 2, stream_audio=True, split_granularity="sentence") as client:
        for start in range(0, len(text), size):
            client.send("input.text", text=text[start : start + size])
        client.send("input.done")
        events = [one for one in client.until("session.done") if isinstance(one, dict)]
    assert [one["sentence_text"] for one in events if one["type"] == "audio.start"] == said
    samples = [one["total_bytes"] // 2 for one in events if one["type"] == "audio.done"]
    assert samples == [2 * FRAME, 2 * FRAME, 12000 + 2 * FRAME]


def test_a_cancel_stops_every_stage_and_keeps_the_socket(omni, http):
    with session(http, 4000, stream_audio=True, split_granularity="sentence") as client:
        client.send("input.text", text="One. Two. Three")
        client.until("audio.start")
        assert isinstance(client.socket.recv(60), bytes)
        client.send("input.cancel")
        *sound, done, end = client.until("session.done")
        assert all(isinstance(one, bytes) for one in sound) and (done["error"], done["cancelled"]) == (
            False,
            True,
        )
        assert end == {"type": "session.done", "utterance_index": 0, "total_sentences": 1, "cancelled": True}
        assert not open_streams(omni)
        until(lambda: not any(one.requests for one in omni._engine.orchestrator.usage().values()))
        client.send("input.cancel")
        assert client.until("session.done") == [end | {"utterance_index": 1, "total_sentences": 0}]
        client.send("input.text", text="Again. ")
        assert client.until("audio.start")[-1]["sentence_text"] == "Again."
        until(lambda: open_streams(omni))
    until(lambda: not open_streams(omni))


def test_a_bad_message_gets_an_error_and_the_session_goes_on(http):
    with session(http) as client:
        client.socket.send("{")
        assert "JSON" in client.error()
        for kind, fields, cause in [
            ("input.txt", {}, "input.cancel"),
            ("input.text", {"text": 5}, "str"),
            ("input.done", {"text": "Lost."}, "unknown field"),
            ("input.text", {"text": "a" * (128 << 10)}, "128 KiB"),
            ("session.config", {"ref_audio": "a" * (4 << 20)}, "4 MiB"),
            ("session.config", {"voice": "nobody"}, "ryan"),
            ("session.config", {"stream_audio": True, "response_format": "mp3"}, "pcm"),
        ]:
            client.send(kind, **fields)
            assert cause in client.error()
        for _ in range(2):
            client.send("input.text", text="a" * 100_001)
        assert "200,000" in client.error()
        client.send("session.config")
        assert "input.done first" in client.error()
        client.send("input.cancel")
        client.send("input.text", text="Fine.")
        client.send("input.done")
        assert client.until("audio.done")[-1]["total_bytes"] == 3 * 2 * FRAME


def test_a_socket_needs_a_good_config_in_time(http, monkeypatch):
    with session(http, voice="nobody") as client:
        assert "nobody" in client.error() and client.closed() == 1008
    with session(http, 0) as client:
        client.send("input.text", text="Hi")
        assert "first" in client.error() and client.closed() == 1008
    monkeypatch.setattr(speech_socket, "CONFIG_SECONDS", 0.1)
    with session(http, 0) as client:
        assert "session.config" in client.error() and client.closed() == 1008


def test_the_idle_limit_does_not_run_while_it_speaks_and_a_failure_keeps_the_socket(omni):
    with attached(omni, "tiny", socket_idle_timeout=1) as http, session(http, 4000) as client:
        client.send("input.text", text="Hello.")
        client.send("input.done")
        client.until("audio.start")
        until(lambda: open_streams(omni))
        omni.pause_generation(mode="keep")
        try:
            with pytest.raises(TimeoutError):
                client.socket.recv(1.5)
            omni.pause_generation(mode="abort")
        finally:
            omni.resume_generation()
        error, done, _ = client.until("session.done")
        assert "aborted" in error["message"] and done["error"] is True
        assert "--socket-idle-timeout" in client.error() and client.closed() == 1008


def test_after_sigterm_a_socket_finishes_its_utterance_starts_no_other_and_holds_no_exit(omni):
    app = build_app(omni._engine, Settings(model="tiny", names=("tiny",), access=Access(None)))
    with (
        hosted(app, drain_timeout=600) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}") as http,
        session(http) as idle,
        session(http, split_granularity="sentence") as busy,
    ):
        idle.send("input.done")
        idle.until("session.done")
        busy.send("input.text", text="One. Two")
        busy.until("audio.done")
        server.handle_exit(signal.SIGTERM, None)
        assert "shutting down" in idle.error() and idle.closed() == 1012
        omni.pause_generation(mode="keep")  # So that the socket is still open for the new utterance.
        try:
            busy.send("input.done")
            busy.send("input.text", text="Three. ")
            assert "shutting down" in busy.error()
        finally:
            omni.resume_generation()
        assert busy.until("session.done")[-1]["total_sentences"] == 2
        assert [message["type"] for message in busy.until("error")] == ["error"] and busy.closed() == 1012
        server.thread.join(20)
        assert not server.thread.is_alive()

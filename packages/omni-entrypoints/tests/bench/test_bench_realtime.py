"""`omni bench realtime` against a mock server. Times are checked from below: a busy machine adds to them."""

import base64
import json
import threading
import time

import numpy as np
import pytest
from typer.testing import CliRunner
from websockets.sync.server import serve

from omni_entrypoints.bench import recordings
from omni_entrypoints.bench.cli import app
from omni_entrypoints.bench.stats import render
from testing.harness.serving import wav_bytes

pytestmark = pytest.mark.timeout(180)


def sound(seconds):
    return {
        "type": "response.output_audio.delta",
        "delta": base64.b64encode(bytes(int(8000 * seconds))).decode(),
    }


def done(status="completed", **more):
    return {"type": "response.done", "response": {"status": status, **more}}


@pytest.fixture
def server():
    """`server.answer()` gives events to send, and numbers of seconds to wait. None closes the socket.
    `server.hear(call)` does the same after any other event."""

    def handle(socket):
        server.calls.append(call := [])
        for message in socket:
            call.append(event := json.loads(message) | {"at": time.monotonic()})
            if event["type"] == "session.update":
                socket.send(json.dumps({"type": "session.updated", "session": server.session}))
            for step in server.answer() if event["type"] == "response.create" else server.hear(call):
                if step is None:
                    return
                socket.send(json.dumps(step)) if isinstance(step, dict) else time.sleep(step)

    with serve(handle, "127.0.0.1", 0) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        server.session, server.hear = {}, lambda call: ()
        threading.Thread(target=server.serve_forever).start()
        yield server


def bench(server, options):
    words = ["realtime", "--base-url", server.url, "--spread", "0", *options.split()]
    words += [] if "--speech" in options else ["--seconds", "1"]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_callers_speak_in_real_time_and_hear_an_answer_out_before_they_go_on(server):
    server.answer = lambda: [0.05, sound(0.5), done()]
    report = json.loads(bench(server, "--callers 2 --turns 2 --words 25 --tokens 7 --json").stdout)
    assert (report["succeeded"], report["audio_seconds"]) == (4, 2)
    assert report["first_audio_ms"]["median"] >= 50
    turn = [*["input_audio_buffer.append"] * 50, "input_audio_buffer.commit", "response.create"]
    warmup, *calls = server.calls
    assert [event["type"] for event in warmup[1:]] == turn
    for update, *events in calls:
        assert [event["type"] for event in events] == 2 * turn
        assert events[-1]["at"] - update["at"] >= 1 + 0.05 + 0.5 + 1
        assert {len(base64.b64decode(event["audio"])) for event in events if "audio" in event} == {160}
        session = update["session"]
        assert (len(session["instructions"].split()), session["max_output_tokens"]) == (25, 7)
        assert session["audio"]["input"] == {"format": {"type": "audio/pcmu"}, "turn_detection": None}
    assert len({call[0]["session"]["instructions"] for call in server.calls}) == 3


def test_a_late_chunk_is_an_underrun(server):
    server.answer = lambda: [sound(0.01), 1.0, sound(0.01), done("incomplete")]
    assert "underruns       1 of 1 streams" in bench(server, "--turns 1 --warmup 0").stdout


def test_each_failure_has_its_cause_and_a_broken_call_fails_its_remaining_turns(server):
    failed = done("failed", status_details={"error": {"message": "full"}})
    answers = iter([[failed], [done()], [sound(0.01), None]])
    server.answer = lambda: next(answers)
    result = bench(server, "--turns 4 --warmup 0 --json")
    causes = {
        "the response is failed: full": 1,
        "the reply holds no audio": 1,
        "the server closed the socket": 2,
    }
    assert (result.exit_code, json.loads(result.stdout)["failures"]) == (1, causes)
    server.answer = lambda: [{"type": "error", "error": {"message": "no such voice"}}]
    assert "warm-up failed  1 × an error event: no such voice" in bench(server, "").stdout


@pytest.fixture
def speech(tmp_path):
    """Stereo at 44.1 kHz: 0.2 s of a tone, a pause of 0.3 s, the tone again, and 0.4 s of nothing."""
    tone, nothing = np.sin(np.arange(8820) * 0.1) * 9000, np.zeros(4410)
    samples = np.concatenate([tone, *[nothing] * 3, tone, *[nothing] * 4]).astype(np.int16)
    (path := tmp_path / "turn.wav").write_bytes(wav_bytes(np.stack([samples, samples], 1), 44100))
    return path


def after_silence(packets, answer):
    """Turn detection for pcm: it answers when so many quiet packets have followed a loud one."""

    def hear(call):
        last = [np.frombuffer(base64.b64decode(e["audio"]), "<i2") for e in call[1:][-packets - 1 :]]
        if [abs(samples).max() > 1000 for samples in last] != [True, *[False] * packets]:
            return []
        return [{"type": "input_audio_buffer.speech_stopped"}, {"type": "response.created"}, *answer]

    return hear


@pytest.mark.parametrize(("packets", "cut_off"), [(20, 0), (5, 2)])
def test_with_turn_detection_first_audio_counts_from_the_last_word(server, speech, packets, cut_off):
    server.hear = after_silence(
        packets, [{"type": "response.audio_transcript.delta"}, 0.05, sound(3), done()]
    )
    options = (
        f"--speech {speech} --format pcm --turns 2 --warmup 0 --turn-detection semantic_vad --eagerness low"
    )
    report = json.loads(bench(server, f"{options} --json").stdout)
    assert (report["succeeded"], report["audio_seconds"]) == (2, 1)
    assert report["cut_off"] == cut_off
    assert report["turn_end_ms"]["max"] <= report["first_text_ms"]["max"] <= report["first_audio_ms"]["max"]
    assert "after the last word" in render(report) and "first text" in render(report)
    assert report["first_audio_ms"]["median"] - 50 >= 20 * packets - 20 <= report["turn_end_ms"]["median"]
    [[update, *events]] = server.calls
    assert update["session"]["audio"]["input"]["turn_detection"] == {
        "type": "semantic_vad",
        "eagerness": "low",
    }
    assert {event["type"] for event in events} == {"input_audio_buffer.append"}
    assert len(events) >= 2 * (45 + packets) + 25 - 2
    assert len({event["audio"] for event in events[:60]}) == 60


def test_a_recordings_speech_ends_with_its_last_sound(speech):
    assert recordings.read(speech, 8000).speech_seconds == pytest.approx(0.7, abs=0.011)


def test_a_server_that_runs_other_turn_detection_fails(server, speech):
    server.session = {"audio": {"input": {"turn_detection": {"type": "server_vad"}}}}
    result = bench(server, f"--speech {speech} --turn-detection semantic_vad")
    assert result.exit_code == 1 and "runs server_vad in place of semantic_vad" in result.stdout


@pytest.mark.parametrize(
    "options",
    [
        "--turns 9 --timeout 5",
        "--processes 2",
        '--extra-body {"audio":{}}',
        "--turn-detection server_vad",
        "--speech SPEECH --seconds 2",
        "--speech SPEECH --eagerness low",
        f"--speech {__file__}",
    ],
)
def test_bad_options_are_refused_before_any_call(server, speech, options):
    assert (bench(server, options.replace("SPEECH", str(speech))).exit_code, server.calls) == (2, [])

"""`omni bench realtime` against a mock server. Times are checked from below: a busy machine adds to them."""

import base64
import json
import threading
import time

import pytest
from typer.testing import CliRunner
from websockets.sync.server import serve

from omni_entrypoints.bench.cli import app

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
    """`server.answer()` gives events to send, and numbers of seconds to wait. None closes the socket."""

    def handle(socket):
        server.calls.append(call := [])
        for message in socket:
            call.append(event := json.loads(message) | {"at": time.monotonic()})
            if event["type"] == "session.update":
                socket.send(json.dumps({"type": "session.updated"}))
            for step in server.answer() if event["type"] == "response.create" else ():
                if step is None:
                    return
                socket.send(json.dumps(step)) if isinstance(step, dict) else time.sleep(step)

    with serve(handle, "127.0.0.1", 0) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        threading.Thread(target=server.serve_forever).start()
        yield server


def bench(server, options):
    words = ["realtime", "--base-url", server.url, "--seconds", "1", "--spread", "0", *options.split()]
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


@pytest.mark.parametrize("options", ["--turns 9 --timeout 5", "--processes 2", '--extra-body {"audio":{}}'])
def test_bad_options_are_refused_before_any_call(server, options):
    assert (bench(server, options).exit_code, server.calls) == (2, [])

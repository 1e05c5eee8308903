"""`omni bench speech` against a mock server. Times are checked from below: a busy machine adds to them."""

import base64
import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from omni_entrypoints.audio.encode import ENCODERS
from omni_entrypoints.bench.cli import app
from omni_entrypoints.bench.texts import text
from omni_entrypoints.bench.workload import arrivals
from testing.harness.serving import read_wav
from testing.media.encoded import encoded

pytestmark = pytest.mark.timeout(180)

FRAME = bytes(2 * 1920)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], self.body, time.monotonic()))
        with contextlib.suppress(ConnectionError):
            self.server.reply(self)

    def stream(self, *steps, status=200, kind="audio/pcm", finish=True):
        """Each step is a chunk to send or a number of seconds to wait."""
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in [*steps, b""] if finish else steps:
            if isinstance(step, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
            else:
                self.server.closing.wait(step)
        self.close_connection = not finish

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.reply = lambda handler: handler.stream(FRAME)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def bench(url, options, *more):
    return CliRunner().invoke(
        app, ["speech", "--base-url", url, *options.split(), *more], catch_exceptions=False
    )


def test_clients_in_several_processes_run_at_once_and_send_what_was_asked(server):
    together = threading.Barrier(3, timeout=60)
    server.reply = lambda handler: (together.wait(), handler.stream(0.05, FRAME, FRAME * 4))
    result = bench(
        server.url,
        "--concurrency 3 --processes 2 --requests 3 --frames 5 --seed 7 --voice ryan --model m --api-key k3y",
        *["--json", "--extra-body", '{"language": "English", "extra_params": {"top_k": 5}}'],
    )
    report = json.loads(result.stdout)
    assert (result.exit_code, report["succeeded"], report["failed"]) == (0, 3, 0)
    assert report["audio_seconds"] == pytest.approx(3 * 5 * 0.08)
    assert report["first_chunk_ms"]["median"] == 80
    assert report["first_audio_ms"]["median"] >= 50  # the headers came sooner
    assert "k3y" not in result.stdout
    texts = [body.pop("input") for _, _, body, _ in server.seen]
    assert len(texts) == len(set(texts)) == 6
    assert set(texts[3:]) == {text(7, index) for index in range(3)}
    for path, authorization, body, _ in server.seen:
        assert (path, authorization) == ("/v1/audio/speech", "Bearer k3y")
        assert body == {
            "stream": True,
            "stream_format": "audio",
            "response_format": "pcm",
            "model": "m",
            "voice": "ryan",
            "language": "English",
            "max_new_tokens": 5,
            "extra_params": {"top_k": 5, "min_tokens": 5},
        }


def test_the_clock_starts_after_start_up_and_warm_up(server):
    warmed = []

    def reply(handler):
        if not warmed:
            time.sleep(0.3)
            warmed.append(time.monotonic())
        handler.stream(FRAME)

    server.reply = reply
    report = json.loads(bench(server.url, "--json").stdout)
    assert report["duration_seconds"] < time.monotonic() - warmed[0]
    assert (report["requests"], len(server.seen)) == (8, 9)


def test_a_rate_keeps_its_schedule_without_waiting_for_replies(server):
    together = threading.Barrier(5, timeout=60)
    server.reply = lambda handler: (together.wait(), handler.stream(FRAME))
    result = bench(server.url, "--rate 10 --requests 5 --processes 2 --warmup 0 --seed 2 --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["succeeded"]) == (0, 5)
    assert arrivals(10, 5, 2)[-1] > 0.5
    assert report["duration_seconds"] + report["max_send_lag_ms"] / 1000 >= arrivals(10, 5, 2)[-1]


def test_the_table_shows_an_underrun(server):
    # Three bytes and then one: a sample may be cut in two.
    server.reply = lambda handler: handler.stream(bytes(1), bytes(2), 1.0, bytes(1))
    result = bench(server.url, "--requests 1 --warmup 0")
    assert result.exit_code == 0
    assert "underruns       1 of 1 streams, 1 of 2 chunks" in result.stdout


def test_each_failure_has_its_cause_and_adds_no_audio(server):
    refusal = json.dumps({"error": {"message": "Unknown voice"}}).encode()
    cases = {
        "HTTP 400: Unknown voice": lambda h: h.stream(refusal, status=400, kind="application/json"),
        "HTTP 502: Bad Gateway": lambda h: h.stream(status=502),
        "HTTP 500: �oops": lambda h: h.stream(b"\xffoops", status=500),
        "expected 3840 samples, got 1920": lambda h: h.stream(FRAME),
        "the stream broke off": lambda h: h.stream(FRAME * 2, finish=False),
        "the reply is text/event-stream, not raw pcm": lambda h: h.stream(
            FRAME * 2, kind="text/event-stream"
        ),
        "the reply is a WAV file, not raw pcm": lambda h: h.stream(b"RI", b"FF" + FRAME),
        "the reply ends in the middle of a sample": lambda h: h.stream(FRAME * 2 + b"\0"),
        "the reply holds no audio": lambda h: h.stream(),
    }
    replies = iter([*cases.values(), lambda h: h.stream(FRAME * 2)])
    server.reply = lambda handler: next(replies)(handler)
    result = bench(server.url, "--requests 10 --warmup 0 --frames 2 --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["failures"]) == (1, dict.fromkeys(cases, 1))
    assert (report["succeeded"], report["audio_seconds"]) == (1, pytest.approx(0.16))


@pytest.mark.parametrize("form", ["pcm", "mp3", "opus", "mulaw"])
def test_a_format_is_counted_without_its_padding_and_a_wrong_length_fails(server, form):
    kind = ENCODERS[form]
    rate = kind.rate_for(None, 24000)
    files = [encoded(form, np.zeros(round(rate * seconds), np.float32), rate) for seconds in (1.6, 1.5, 2)]
    server.reply = lambda handler: handler.stream(files.pop(), kind=kind.media_type)
    options = f'--requests 3 --warmup 0 --frames 25 --format {form} --extra-body {{"speed":1.25}} --json'
    report = json.loads(bench(server.url, options).stdout)
    assert (report["succeeded"], report["audio_seconds"]) == (1, pytest.approx(1.6))
    assert [cause.split()[0] for cause in report["failures"]] == ["expected"] * 2
    assert server.seen[0][2]["response_format"] == form


def refuse(handler, retry_after):
    handler.send_response(429)
    handler.send_header("Retry-After", retry_after)
    handler.send_header("Content-Length", "0")
    handler.end_headers()


def test_a_client_sends_a_refused_request_again_and_counts_the_wait(server):
    pauses = ["0.3", "Wed, 21 Oct 2026 07:28:00 GMT"]
    server.reply = lambda handler: refuse(handler, pauses.pop()) if pauses else handler.stream(FRAME)
    result = bench(server.url, "--requests 1 --warmup 0 --json")
    report = json.loads(result.stdout)
    counts = [report[name] for name in ("requests", "succeeded", "failed", "turned_away", "refusals")]
    assert (result.exit_code, counts) == (0, [1, 1, 0, 0, 2])
    assert report["first_audio_ms"]["median"] >= 1290
    assert len({body["input"] for _, _, body, _ in server.seen}) == 1


def test_a_rate_gives_a_refused_request_up_and_a_client_does_at_its_timeout(server):
    server.reply = lambda handler: refuse(handler, "100")
    result = bench(server.url, "--rate 50 --requests 3 --processes 1 --warmup 0")
    assert (result.exit_code, len(server.seen)) == (0, 3)
    assert "0 succeeded, 0 failed" in result.stdout and "3 × HTTP 429" in result.stdout
    result = bench(server.url, "--requests 1 --warmup 0 --timeout 1")
    assert result.exit_code == 1 and "(1 s), after HTTP 429" in result.stdout


def test_voices_are_taken_in_turn_and_clips_are_new(server):
    bench(server.url, "--requests 3 --warmup 0 --voice a --voice b")
    bench(server.url, "--requests 3 --warmup 1 --clip-seconds 2")
    bodies = [body for _, _, body, _ in server.seen]
    assert [body.get("voice") for body in bodies] == ["a", "b", "a", None, None, None, None]
    clips = {body["ref_audio"].removeprefix("data:audio/wav;base64,") for body in bodies[3:]}
    assert [len(read_wav(base64.b64decode(clip))[0]) for clip in clips] == [2 * 16000] * 4
    assert all(body["ref_text"] != body["input"] for body in bodies[3:])


def test_a_stalled_stream_times_out(server):
    server.reply = lambda handler: handler.stream(FRAME, 120)
    result = bench(server.url, "--requests 1 --warmup 0 --timeout 0.2")
    assert result.exit_code == 1
    assert "1 × not finished within --timeout (0.2 s)" in result.stdout


def test_a_failed_warm_up_ends_the_run_and_the_servers_words_stay_text(server):
    server.reply = lambda handler: handler.stream(b"\x1b[2J[red]no\nkey", status=401)
    result = bench(server.url, "")
    assert (result.exit_code, len(server.seen)) == (1, 1)
    assert "warm-up failed  1 × HTTP 401:  [2J[red]no key" in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--concurrency 2 --rate 1", "not both"),
        ("--rate 0", "--rate must be"),
        ("--rate nan", "--rate must be"),
        ("--timeout inf", "--timeout must be"),
        ("--concurrency 4 --requests 2", "raise --requests"),
        ("--processes 2", "must not exceed --concurrency"),
        ("--requests 1000001", "must not exceed"),
        ("--voice a --clip-seconds 1", "not both"),
        ('--voice a --voice b --extra-body {"voice":"c"}', "cannot set voice"),
        ("--format flac", "--format must be one of pcm, mp3"),
        ('--extra-body {"speed":0}', "speed in --extra-body"),
        ("--api-key é", "--api-key must be"),
        ("--extra-body [1]", "must be a JSON object"),
        ('--extra-body {"stream":false}', "cannot set stream"),
        ('--extra-body {"sample_rate":0}', "sample_rate"),
        ('--frames 2 --extra-body {"extra_params":{"min_tokens":1}}', "without min_tokens"),
        ("--base-url 127.0.0.1:{port}", "must look like"),
        ("--base-url http://me:word@127.0.0.1:{port}", "use --api-key"),
    ],
)
def test_bad_options_are_refused_before_any_request(server, options, cause):
    result = bench(server.url, options.replace("{port}", str(server.server_port)))
    assert (result.exit_code, server.seen) == (2, [])
    assert cause in result.stderr


def command(server, *python_options):
    return [
        sys.executable,
        *python_options,
        "-m",
        "omni_entrypoints.bench",
        "speech",
        "--base-url",
        server.url,
    ]


def test_runs_as_a_module_without_importing_torch(server):
    result = subprocess.run(command(server, "-X", "importtime"), capture_output=True, text=True, timeout=120)
    imported = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
    assert "8 succeeded" in result.stdout
    assert imported.count("aiohttp") == 2  # the client process is listed too
    assert "torch" not in imported


@pytest.mark.parametrize("ending", ["ctrl-c", "parent killed", "client killed"])
def test_no_process_outlives_the_run(server, ending):
    arrived = threading.Event()
    server.reply = lambda handler: (arrived.set(), handler.stream(150))
    with subprocess.Popen(
        command(server), stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as parent:
        try:
            assert arrived.wait(120)
            children = psutil.Process(parent.pid).children()
            (client,) = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)
            else:
                (parent if ending == "parent killed" else client).kill()
            # Every descendant holds this pipe, so it closes when the last has gone.
            errors = parent.communicate(timeout=30)[1]
        finally:
            parent.kill()
    assert parent.returncode != 0
    assert errors.strip() == (
        "Error: A client process died, so there are no figures" if "client" in ending else ""
    )


def chat(url, options):
    arguments = ["chat", "--base-url", url, "--warmup", "0", "--json", *options.split()]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def event(delta=None, **fields):
    return b"data: %s\n\n" % json.dumps({"choices": [{"delta": delta}] if delta else [], **fields}).encode()


WORD, DONE = event({"content": "Hi"}, modality="text"), b"data: [DONE]\n\n"
SOUND = base64.b64encode(FRAME * 50).decode()


def test_chat_sends_different_mixed_media_and_reads_both_shapes(server):
    long = event({"content": SOUND}, modality="audio")
    steps = [WORD, 0.05, long[:99], long[99:], event({"audio": {"data": SOUND}})]
    steps += [event(usage={"completion_tokens": 2}), DONE]
    server.reply = lambda handler: handler.stream(*steps, kind="text/event-stream")
    report = chat(server.url, "--requests 3 --items 6 --size 32 --seconds 1 --tokens 2 --frames 9 --seed 1")
    assert (report["succeeded"], report["tokens"], report["chunks"], report["audio_seconds"]) == (3, 6, 6, 24)
    assert report["first_text_ms"]["median"] <= report["first_audio_ms"]["median"] >= 50
    assert report["last_text_ms"] == report["first_text_ms"]
    parts = [part for _, _, body, _ in server.seen for part in body["messages"][0]["content"]]
    assert {part["type"] for part in parts} == {"text", "image_url", "audio_url", "video_url"}
    assert len(set(map(str, parts))) == 3 * 7
    path, _, body, _ = server.seen[0]
    assert (path, body["max_tokens"], body["ignore_eos"]) == ("/v1/chat/completions", 2, True)
    assert body["sampling_params_list"] == [{}, {"max_tokens": 9, "ignore_eos": True}, {}]


def test_chat_sends_media_of_the_size_and_length_that_were_asked_for(server):
    def sent(options):
        server.seen.clear()
        chat(server.url, f"--items 1 --words 0 --seed 1 {options}")
        for _, _, body, _ in server.seen:
            (part,) = body["messages"][0]["content"]
            yield base64.b64decode(part[part["type"]]["url"].partition(",")[2])

    lengths = {len(read_wav(clip)[0]) / 16000 for clip in sent("--media audio --seconds 3-7 --requests 9")}
    assert len(lengths) == 9 and 3 <= min(lengths) < 5 < max(lengths) <= 7
    (film,) = sent("--media video --size 96x54 --seconds 2 --fps 30 --requests 1")
    with av.open(io.BytesIO(film)) as container:
        assert [(frame.width, frame.height) for frame in container.decode()] == [(96, 54)] * 60


def test_chat_counts_each_kind_of_bad_reply_as_a_failure(server):
    sound = event({"audio": {"data": SOUND}})
    replies = {
        "the stream ended without [DONE]": [WORD, sound],
        "the reply holds no audio": [WORD, DONE],
        "the reply holds no text": [sound, DONE],
        "expected 2 tokens, got 1": [WORD, sound, event(usage={"completion_tokens": 1}), DONE],
        "in mid-stream: a stage died": [WORD, event(error={"message": "a stage died"})],
    }
    queue = list(replies.values())
    server.reply = lambda handler: handler.stream(*queue.pop(), kind="text/event-stream")
    assert chat(server.url, "--requests 5 --media none --tokens 2")["failures"] == dict.fromkeys(replies, 1)

"""What `omni serve` leaves in its log and its trace."""

import json
import re
import subprocess
import sys

import pytest

from omni_core import ConfigError
from omni_entrypoints.cli.logs import log_for_server
from testing.checkpoints import tiny_tts
from testing.harness.serving import SMALL_FLAGS, frames, launched, posted, until

FORGED = '\x1b[31m\r\n{"level": "forged"}\u2028\x7f'
NOISE = r"""
import logging, pathlib, subprocess, sys, warnings
from omni_entrypoints.cli.logs import log_for_server

log_for_server(pathlib.Path(sys.argv[1]))
try:
    raise ValueError("two\nlines")
except ValueError:
    logging.getLogger("library").exception("It broke.")
child = "import os, tqdm; list(tqdm.trange(9)); os.write(2, b'\\x1b[1mbold\\x1b[0m \\xff\\x07\\n')"
subprocess.run([sys.executable, "-c", child], check=True)
sys.exit("Error: the last words")
"""


def records(text):
    lines = text.split("\n")[:-1]
    assert all(line.isprintable() for line in lines)
    return [json.loads(line) for line in lines]


def gauge(http, name, stage):
    return float(re.search(rf'{name}{{.*stage="{stage}"}} (.*)', http.get("/metrics").text)[1])


def test_every_line_is_json_and_the_trace_survives_a_kill(tmp_path):
    file, trace = tmp_path / "own.log", tmp_path / "trace.json"
    flags = ["--log-stats", "--log-file", file, "--trace", trace, "--served-model-name", "tiny"]
    with launched(tmp_path, tiny_tts.write(tmp_path / "model"), *SMALL_FLAGS, *flags) as server:
        http = server.wait_ready().http
        refused, spoken = (
            server.speak(frames(2, voice=FORGED)),
            server.speak(frames(7, stream_format="audio")),
        )
        assert "x-request-id" not in http.get("/%1b%0aforged").headers
        ids = [response.headers["x-request-id"] for response in (refused, spoken)]
        timeline = http.get(f"/v1/omni/requests/{ids[1]}").json()
        assert http.get("/v1/omni/requests/unknown").status_code == 404
        until(lambda: gauge(http, "stage_batch_size_sum", 0) == 7 and gauge(http, "stage_batch_size_sum", 1))
        metrics = http.get("/metrics").text
        with posted(server.port, "/v1/audio/speech", frames(4096, stream_format="audio")):
            until(lambda: gauge(http, "stage_kv_cache_usage_ratio", 0))
            assert gauge(http, "stage_kv_cache_usage_ratio", 0) < 1 == gauge(http, "stage_requests", 0)
            assert gauge(http, "stage_waiting_requests", 0) == 0
        until(lambda: '"outcome": "abort"' in server.log and not gauge(http, "stage_kv_cache_usage_ratio", 0))
        until(lambda: file.read_text() == server.log)
        server.process.kill()

    lines = records(server.log)
    assert any(line.get("message") == f"Serving tiny at {server.url}" for line in lines)
    [failure], [record, success] = ([line for line in lines if line.get("request_id") == id] for id in ids)
    record, success = sorted([record, success], key=lambda line: "type" not in line)
    assert (failure["outcome"], failure["code"], failure["path"]) == (
        "invalid_request",
        400,
        "/v1/audio/speech",
    )
    assert (success["outcome"], success["audio_seconds"]) == ("length", pytest.approx(7 * 0.08))
    assert (record["type"], record["stages"]["0"]["num_tokens_out"]) == ("request_level_metrics", 7)
    assert [line["code"] for line in lines if line.get("path") == "/\x1b\nforged"] == [404]
    assert "forged" not in metrics and 'vllm_omni:generation_tokens_total{model_name="tiny"} 7.0' in metrics

    talker, vocoder = timeline["stages"]
    assert (talker["stage"], talker["tokens_out"], vocoder["stage"]) == ("talker", 7, "code2wav")
    assert 0 < talker["start_ms"] < talker["first_output_ms"] < timeline["first_audio_ms"]
    assert timeline["first_audio_ms"] == success["first_audio_ms"] < timeline["e2e_time_ms"]

    events = json.loads(trace.read_text())
    assert {(e["name"], e["args"]["batch_size"]) for e in events if e["ph"] == "X"} == {
        ("talker", 1),
        ("code2wav", 1),
    }
    spans = [event["name"] for event in events if event.get("args", {}).get("request_id") == ids[1]]
    assert spans == ["talker", "code2wav", "request"]


def test_what_libraries_and_other_processes_print_is_json_too(tmp_path):
    file = tmp_path / "own.log"
    result = subprocess.run([sys.executable, "-c", NOISE, file], capture_output=True, text=True, timeout=120)
    lines = records(result.stderr)
    assert [line["message"] for line in lines] == ["It broke.", "bold \ufffd\x07", "Error: the last words"]
    assert lines[0]["traceback"].endswith("two\nlines") and file.read_text() == result.stderr


def test_a_log_file_that_cannot_be_written_fails_the_start(tmp_path):
    with pytest.raises(ConfigError, match="--log-file"):
        log_for_server(tmp_path / "missing" / "own.log")

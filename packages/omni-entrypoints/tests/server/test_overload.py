"""What a server's clients see when it has no room. A "stuck" text holds a place until it is closed."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from omni_entrypoints import Omni
from testing.harness.serving import FRAME, attached, posted, until

WAIT = 0.2
SPEECH = "/v1/audio/speech"


def speech(text, **fields):
    return {"input": str(text), "response_format": "pcm", **fields}


@pytest.fixture
def omni():
    limits = {"max_queue_wait": WAIT, "max_num_seqs": 2, "max_num_requests": 8}
    with Omni("testing.toys.paced_family:free", device="cpu", **limits) as omni:
        yield omni


@pytest.fixture
def http(omni):
    with attached(omni, "paced") as client:
        yield client


def figure(http, name, label=""):
    return float(re.search(rf"^vllm_omni:{name}{{.*{label}.*}} (\S+)$", http.get("/metrics").text, re.M)[1])


@contextlib.contextmanager
def stuck(http, count, **fields):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(posted(http.base_url.port, SPEECH, speech("stuck", **fields)))
        until(lambda: figure(http, "num_requests_running") == count)
        yield
    until(lambda: figure(http, "num_requests_running") == 0)


def assert_refused(response):
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    error = response.json()["error"]
    assert error["type"] == "rate_limit_error" and "--max-queue-wait" in error["message"]


def test_a_listener_of_a_cold_engine_keeps_all_others_out(http):
    with stuck(http, 1, stream_format="audio"):
        assert_refused(http.post(SPEECH, json=speech(3)))
        assert_refused(http.post(SPEECH, json=speech(3, stream_format="audio")))
        assert_refused(http.post(SPEECH, json=speech(3, stream_format="sse")))
        assert_refused(http.post(f"{SPEECH}/batch", json={"items": [{"input": "3"}] * 3}))
        assert_refused(http.post(f"{SPEECH}/batch", json={"items": [{"input": 3}, {"input": "3"}]}))
    assert figure(http, "requests_failed_total", "overloaded") == 5
    assert len(http.post(SPEECH, json=speech(3, stream_format="audio")).content) == 3 * 2 * FRAME


def test_without_listeners_a_worker_takes_two_batches_and_python_gets_more(http, omni):
    with stuck(http, 3):
        assert http.post(SPEECH, json=speech(3)).status_code == 200
    with stuck(http, 4):
        assert_refused(http.post(SPEECH, json=speech(3)))
        assert len(omni.generate(["3"] * 20, use_tqdm=False)) == 20


def test_a_pause_is_no_waiting(http, omni):
    omni._engine.orchestrator.lifecycle.pause("keep", clear_cache=False)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, SPEECH, json=speech(3))
        until(lambda: figure(http, "num_requests_waiting") == 1)
        time.sleep(4 * WAIT)
        omni._engine.orchestrator.lifecycle.resume()
        assert reply.result().status_code == 200


def test_an_utterance_that_has_begun_is_not_refused_but_the_next_is(http):
    with connect(f"ws://127.0.0.1:{http.base_url.port}{SPEECH}/stream", proxy=None) as socket:

        def fails(text):
            socket.send(json.dumps({"type": "input.text", "text": text}))
            events = (json.loads(one) for one in iter(lambda: socket.recv(60), None) if isinstance(one, str))
            return next(event["error"] for event in events if event["type"] == "audio.done")

        config = {"type": "session.config", "stream_audio": True, "split_granularity": "sentence"}
        socket.send(json.dumps(config))
        assert not fails("3 frames are spoken now!\n")
        with stuck(http, 4):
            assert not fails("4 frames are spoken next!\n")
            socket.send(json.dumps({"type": "input.done"}))
            assert fails("5 frames are not spoken!\n")


def test_a_full_queue_is_counted(http, omni):
    omni._engine.orchestrator.lifecycle.pause("keep", clear_cache=False)
    with contextlib.ExitStack() as stack:
        stack.callback(omni._engine.orchestrator.lifecycle.resume)
        for _ in range(8):
            stack.enter_context(posted(http.base_url.port, SPEECH, speech(3)))
        until(lambda: figure(http, "num_requests_waiting") == 8)
        assert http.post(SPEECH, json=speech(3)).status_code == 429
    assert figure(http, "requests_failed_total", "queue_full") == 1

import json
import os
import resource
import signal
import socket
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from omni_core import ConfigError
from omni_entrypoints.inputs.media.sources import Access
from omni_entrypoints.server.run import serve
from omni_entrypoints.server.settings import Settings
from testing.checkpoints import tiny_tts
from testing.harness.manual import ROOT
from testing.harness.serving import (
    SMALL_FLAGS,
    answer,
    frames,
    is_gone,
    launched,
    posted,
    run,
    shared_files,
    until,
)
from testing.toys import toy_family

ONE_CHUNK = frames(3, initial_codec_chunk_frames=3)
"""Its bytes do not depend on the stages' pace."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_tts.write(tmp_path_factory.mktemp("model"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stalled_client(server):
    """It has asked for a long stream, and reads only the status line."""
    client = posted(server.port, "/v1/audio/speech", frames(4096, stream_format="audio"))
    assert client.recv(12) == b"HTTP/1.1 200"
    return client


def with_toy(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


@contextmanager
def leaving_nothing(server):
    children = server.children
    files = shared_files([psutil.Process(server.process.pid), *children])
    assert children and files
    yield
    until(lambda: all(map(is_gone, children)) and not any(map(os.path.exists, files)), 20)
    assert "Traceback" not in server.log


def test_a_port_in_use_fails_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", tmp_path, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "already in use" in result.stderr and result.stderr.count("\n") == 1


def test_a_server_raises_its_limit_on_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] - 1, limits[1]))
    try:
        with pytest.raises(ConfigError, match="no config"):
            serve(
                Settings(model=str(tmp_path), names=("none",), access=Access(None)),
                {},
                "127.0.0.1",
                0,
                "info",
            )
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limits[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_stage_that_fails_to_start_never_lets_the_port_answer(model, tmp_path):
    port = free_port()
    # The tiny checkpoint has no weights.
    overrides = '{"talker": {"load_format": "safetensors"}}'
    with launched(tmp_path, model, *SMALL_FLAGS, "--stage-overrides", overrides, port=port) as server:
        children = until(lambda: server.children, 120)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))

        def ended():
            if server.process.poll() is not None:
                return True
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port), timeout=5)

        until(ended, 120)
    assert server.process.returncode == 1
    assert "talker" in server.log.partition("Error: ")[2] and "omni_entrypoints" not in server.log
    until(lambda: all(map(is_gone, children)), 10)


def test_a_stage_that_is_never_ready_fails_the_start_at_its_deadline(tmp_path):
    model = toy_family.install(tmp_path, hangs="counter")
    with launched(tmp_path, model, "--stage-init-timeout", 2, env=with_toy(tmp_path)) as server:
        children = until(lambda: server.children, 120)
        assert server.process.wait(120) == 1 and "Serving" not in server.log
    assert "'counter' was not ready within stage_init_timeout=2" in server.log and all(map(is_gone, children))


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_during_the_start_leaves_nothing_behind(tmp_path, name, status):
    with launched(tmp_path, toy_family.install(tmp_path, hangs="singer"), env=with_toy(tmp_path)) as server:
        until((tmp_path / "singer.pid").exists, 120)
        with leaving_nothing(server):
            server.process.send_signal(signal.Signals[name])
            assert server.process.wait(60) == status


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--enable-sleep-mode"], {}), ([], {"VLLM_SERVER_DEV_MODE": "1"})]
)
def test_off_loopback_the_lifecycle_routes_need_a_key_before_the_model_is_looked_at(
    tmp_path, flags, variables
):
    """The folder holds no model, so nothing ever listens."""
    arguments = ["serve", tmp_path, "--host", "0.0.0.0", "--port", 0, *flags]
    for key, cause in (([], "Set --api-key"), (["--api-key", "sesame"], "config.json")):
        result = run(*arguments, *key, env=os.environ | variables)
        assert result.returncode == 1 and cause in result.stderr


def test_a_killed_worker_is_restarted_until_the_limit_is_spent(model, tmp_path):
    def kill_worker():
        for worker in server.children:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def probes():
        health = server.http.get("/health")
        [state] = {stage["state"] for stage in health.json()["stages"]}
        return state, health.status_code, server.http.get("/health/live").status_code

    with launched(tmp_path, model, *SMALL_FLAGS, "--max-restarts", 1) as server:
        before = server.wait_ready().speak(ONE_CHUNK).raise_for_status().content
        with (
            server.stream(frames(4096, stream_format="audio")) as raw,
            server.stream(frames(4096, stream_format="sse")) as events,
        ):
            kill_worker()
            until(lambda: probes() == ("restarting", 503, 200))
            with pytest.raises(httpx.RemoteProtocolError):
                raw.read()
            lines = []
            with pytest.raises(httpx.RemoteProtocolError):
                for line in events.iter_lines():
                    lines.append(line)
        last = json.loads([line for line in lines if line][-1].removeprefix("data: "))
        assert last["type"] == "speech.audio.error" and "talker" in last["error"]["message"]
        assert (last["error"]["partial_audio"], last["error"]["action"]) == (True, "discard")
        assert server.speak(ONE_CHUNK).content == before
        assert probes() == ("ready", 200, 200)
        stage = server.http.get("/health").json()["stages"][0]
        assert stage["restarts"] == 1 and "signal 9" in stage["cause"]
        until(lambda: kill_worker() or probes() == ("dead", 503, 503), 120)
        assert server.speak(frames(3)).status_code == 503


def test_sigterm_fails_readiness_and_lets_a_request_finish(model, tmp_path):
    with (
        launched(tmp_path, model, *SMALL_FLAGS, "--drain-timeout", 600) as server,
        leaving_nothing(server.wait_ready()),
    ):
        # Half a body keeps this request in flight for as long as the test needs.
        body = json.dumps(ONE_CHUNK).encode()
        with posted(server.port, "/v1/audio/speech", body[:9], len(body)) as client:
            expected = server.speak(ONE_CHUNK).content
            server.process.terminate()
            until(lambda: server.http.get("/health").status_code == 503)
            assert server.http.get("/health").json()["draining"]
            assert server.http.get("/health/live").status_code == 200
            assert server.speak(frames(3)).status_code == 503
            client.sendall(body[9:])
            assert answer(client).read() == expected
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_nothing_behind_even_with_a_stalled_client(model, tmp_path, name):
    flags = {
        "SIGINT": ["--drain-timeout", 600],
        "SIGTERM": ["--drain-timeout", 0.5],
        "SIGKILL": ["--process", "--shm-threshold-bytes", 0],
    }
    with (
        launched(tmp_path, model, *SMALL_FLAGS, *flags[name]) as server,
        stalled_client(server.wait_ready()),
        leaving_nothing(server),
    ):
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if name == "SIGINT" else os.kill)(server.process.pid, signal.Signals[name])
        assert server.process.wait(20) == (-9 if name == "SIGKILL" else 0)

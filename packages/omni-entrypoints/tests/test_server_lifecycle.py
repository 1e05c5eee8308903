import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import tiny_tts
from omni_entrypoints.server.exchange import Exchange
from serving import SMALL_FLAGS, frames, is_gone, launched, run, shared_files, until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_tts.write(tmp_path_factory.mktemp("model"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stalled_client(server):
    """It has asked for a long stream, and reads only the status line."""
    body = json.dumps(frames(3000, stream_format="audio")).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    client.sendall(
        b"POST /v1/audio/speech HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    )
    assert client.recv(12) == b"HTTP/1.1 200"
    return client


def test_a_port_in_use_fails_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", tmp_path, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "already in use" in result.stderr and result.stderr.count("\n") == 1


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


def test_a_killed_worker_fails_its_requests_and_the_health_check(model, tmp_path):
    with launched(tmp_path, model, *SMALL_FLAGS) as server, ThreadPoolExecutor(1) as pool:
        whole = pool.submit(server.wait_ready().speak, frames(3000))
        with (
            server.stream(frames(3000, stream_format="audio")) as raw,
            server.stream(frames(3000, stream_format="sse")) as events,
        ):
            for worker in server.children:
                worker.kill()
            with pytest.raises(httpx.RemoteProtocolError):
                raw.read()
            lines = []
            with pytest.raises(httpx.RemoteProtocolError):
                for line in events.iter_lines():
                    lines.append(line)
        last = json.loads([line for line in lines if line][-1].removeprefix("data: "))
        assert last["type"] == "speech.audio.error" and "talker" in last["error"]["message"]
        assert (last["error"]["partial_audio"], last["error"]["action"]) == (True, "discard")
        assert whole.result(10).status_code == server.speak(frames(2)).status_code == 503
        health = server.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "unhealthy"})


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_nothing_behind_even_with_a_stalled_client(model, tmp_path, name):
    flags = ["--process", "--shm-threshold-bytes", "0"] if name == "SIGKILL" else []
    with launched(tmp_path, model, *SMALL_FLAGS, *flags) as server, stalled_client(server.wait_ready()):
        children = server.children
        files = shared_files([psutil.Process(server.process.pid), *children])
        assert files
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if name == "SIGINT" else os.kill)(server.process.pid, signal.Signals[name])
        assert server.process.wait(20) == (-9 if name == "SIGKILL" else 0)
        until(lambda: all(map(is_gone, children)) and not any(map(os.path.exists, files)), 20)
    assert children and "Traceback" not in server.log


def test_a_reply_that_cannot_be_sent_ends_unfinished_at_its_deadline(caplog):
    sent, incoming = [], asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": b"", "more_body": False})

    async def send(message):
        sent.append(message)
        if message.get("body"):
            await asyncio.Event().wait()

    async def handler(body, reply):
        await reply.start("audio/pcm", {})
        await reply.write(b"sound")
        await reply.write(b"", last=True)

    asyncio.run(Exchange(handler, stall_timeout=0.05)({"headers": []}, incoming.get, send))
    assert sent[-1]["more_body"] and "read nothing" in caplog.text

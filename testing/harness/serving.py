"""`omni` as a real process, and sound to send it."""

import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import wave
from contextlib import contextmanager, suppress
from http.client import HTTPResponse

import httpx
import numpy as np
import psutil

OMNI = [sys.executable, "-m", "omni_entrypoints"]
FRAME = 1920
SMALL = {"load_format": "dummy", "device": "cpu", "max_num_seqs": 8}
SMALL_FLAGS = [str(word) for key, value in SMALL.items() for word in (f"--{key}", value)]
FRONTENDS = int(os.environ.get("OMNI_TEST_FRONTENDS", "0"))
"""If set, every server of the tests has this many frontend processes."""


def run(*arguments, timeout=300, **options):
    return subprocess.run(
        [*OMNI, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


def until(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def frames(count, **fields):
    """A speech request for exactly `count` frames."""
    return {
        "input": "Hello there.",
        "response_format": "pcm",
        "max_new_tokens": count,
        "extra_params": {"temperature": 0, "min_tokens": count},
        **fields,
    }


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self.http = None

    @property
    def log(self):
        return self._log.read_bytes().decode()

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def frontends(self):
        """The living forks of the main process."""
        main, forks = psutil.Process(self.process.pid), []
        for child in main.children():
            with suppress(psutil.NoSuchProcess):
                if child.cmdline() == main.cmdline() and not is_gone(child):
                    forks.append(child)
        return forks

    def wait_ready(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at (http://127\.0\.0\.1:(\d+))", self.log)

        found = until(address, 300)
        self.url, self.port = found[1], int(found[2])
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    def speak(self, body):
        return self.http.post("/v1/audio/speech", json=body)

    def stream(self, body):
        return self.http.stream("POST", "/v1/audio/speech", json=body)


@contextmanager
def launched(folder, *arguments, port=0, env=None):
    """`omni serve` in a process group of its own, logging to a file in `folder`."""
    log = folder / "server.log"
    with log.open("wb") as file:
        count = [f"--api-server-count={FRONTENDS}"] if FRONTENDS else []
        command = [*OMNI, "serve", "--port", str(port), *count, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, env=env)
    server = Server(process, log)
    try:
        yield server
    finally:
        if server.http:
            server.http.close()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait(20)


@contextmanager
def hosted(drain, drain_timeout=25, stall_timeout=60):
    """The server of a `Drain` on a thread, with its `port` and `thread`."""
    import uvloop

    from omni_entrypoints.server.http.drain import Server

    server = Server(drain, drain_timeout, stall_timeout)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.port = listener.getsockname()[1]
        server.thread = threading.Thread(target=uvloop.run, args=[server.serve([listener])], daemon=True)
        server.thread.start()
        try:
            yield server
        finally:
            server.handle_exit(signal.SIGINT, None)
            server.thread.join(10)


@contextmanager
def forked(engine, settings, count):
    """Frontends that are forks of this process, with their `port`."""
    import uvloop

    from omni_entrypoints.server.frontends.counters import Counters
    from omni_entrypoints.server.frontends.frontend import Inheritance
    from omni_entrypoints.server.frontends.supervisor import FrontendSupervisor

    with socket.create_server(("127.0.0.1", 0)) as listener:
        ready = threading.Event()
        server = FrontendSupervisor(Inheritance(engine, settings, None, listener, Counters(count)), ready.set)
        server.port = listener.getsockname()[1]
        thread = threading.Thread(target=uvloop.run, args=[server.serve()], daemon=True)
        thread.start()
        try:
            assert ready.wait(60)
            yield server
        finally:
            server.handle_exit(signal.SIGINT, None)
            thread.join(10)


@contextmanager
def attached(omni, name, folder=None, **settings):
    """An HTTP client of a server on a thread, for an engine that the test can also call directly."""
    from omni_entrypoints.inputs.media.sources import Access
    from omni_entrypoints.server.app import build_app
    from omni_entrypoints.server.settings import Settings

    engine, settings = omni._engine, Settings(model=name, names=(name,), access=Access(folder), **settings)
    running = forked(engine, settings, FRONTENDS) if FRONTENDS > 1 else hosted(build_app(engine, settings))
    with (
        running as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=120, trust_env=False) as client,
    ):
        yield client


def strict_sdk(http):
    """OpenAI's client for the same server, which checks every reply against its types."""
    import openai

    url = str(http.base_url.join("/v1"))
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


def posted(port, path, body=b"", length=None):
    """A socket that has sent a request, and takes in little of a reply that is not read."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", port))
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {length or len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
    return client


def answer(client):
    """The reply to `posted`, once its headers are in."""
    with client:
        response = HTTPResponse(client)
        response.begin()
        return response


def events(response):
    """The objects of a finished stream from a text route."""
    *lines, last = response.raise_for_status().text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def refusal(response):
    assert response.status_code == 400, response.text[:500]
    return response.json()["error"]["message"]


def shared_files(processes):
    """The socket files that these processes hold, and what they have mapped or open under /dev/shm."""
    sockets = {connection.laddr for p in processes for connection in p.net_connections("unix")}
    paths = {entry.path for p in processes for entry in (*p.memory_maps(), *p.open_files())}
    segments = {path for path in paths if path.startswith("/dev/shm/")}
    return [path for path in sockets | segments if path.startswith("/") and os.path.exists(path)]


def tones(seconds, rate, channels=1):
    """int16 `[samples, channels]`, with another pitch in each channel."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    return (9000 * np.sin(2 * np.pi * time * 220 * np.arange(1, channels + 1))).astype(np.int16)


def wav_bytes(samples, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def read_wav(data):
    """The int16 samples and the rate of a mono file."""
    with wave.open(io.BytesIO(data)) as reader:
        assert (reader.getnchannels(), reader.getsampwidth()) == (1, 2)
        return np.frombuffer(reader.readframes(reader.getnframes()), "<i2"), reader.getframerate()


def data_url(data, media_type="audio/wav"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"

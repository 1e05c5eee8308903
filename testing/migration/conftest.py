"""The checkpoints, media and servers that the examples run against. Run by `nox -s migration`."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import soundfile
from PIL import Image

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))
os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
os.environ["no_proxy"] = "localhost,127.0.0.1"

import checkpoints  # noqa: E402
from fork_server import only_loopback  # noqa: E402
from programs import Checkout  # noqa: E402
from rewrite import migrate  # noqa: E402
from testing.harness.forking import ADDRESS  # noqa: E402
from testing.harness.serving import tones  # noqa: E402
from testing.media.media_files import noise, video_bytes  # noqa: E402

sys.addaudithook(only_loopback)


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    soundfile.write(folder / "sample.wav", tones(2, 16000), 16000)
    soundfile.write(folder / "sample.ogg", tones(2, 22050), 22050)
    Image.fromarray(noise(64, 96)).save(folder / "sample.jpg")
    (folder / "sample.mp4").write_bytes(video_bytes(32, 8, height=64, width=64, sound=True))
    return folder


@pytest.fixture(scope="session")
def media_url(media):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=media)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def environment(tmp_path_factory, media, media_url):
    """The variables of every program. `python` and `omni` on its path go through the fork server."""
    home = tmp_path_factory.mktemp("home")
    for name, arguments in (("python", ""), ("omni", "-m omni_entrypoints")):
        (home / name).write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -S "{HERE}/fork_client.py" {arguments} "$@"\n'
        )
        (home / name).chmod(0o755)
    with tempfile.TemporaryDirectory() as short, ExitStack() as stack:  # A socket's path must be short.
        variables = os.environ | {
            "PATH": f"{home}:{os.environ['PATH']}",
            "PYTHONPATH": f"{HERE}:{HERE.parents[1]}",
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_CACHE": str(home / "hub"),
            "SPEAKER_SAMPLES_DIR": str(home / "voices"),
            "SAMPLE_MEDIA_FOLDER": str(media),
            "SAMPLE_MEDIA_URL": media_url,
            ADDRESS: f"{short}/socket",
        }
        del variables["TRITON_INTERPRET"]
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(variables[ADDRESS])
        listener.listen()
        command = [sys.executable, HERE / "fork_server.py", str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables):
            listener.close()
            checkpoints.write_all(home / "hub")
            yield variables


@pytest.fixture(scope="session")
def port_of(tmp_path_factory, environment):
    """Gives the port of a model's server for an example. Examples share those with the same command."""
    with ExitStack() as stack:

        @cache
        def start(command):
            server = Checkout(tmp_path_factory.mktemp("server"), environment)
            # The media that the clients name are on loopback here.
            flags = ("--port", server.port, "--allow-private-media")
            process = stack.enter_context(server.started(*command.split(), *flags))
            server.wait_for(process, f"http://127.0.0.1:{server.port}/health")
            return server.port

        yield lambda model, example: start(migrate(f"vllm serve {model} --omni", example.partition("/")[0]))


@pytest.fixture
def checkout(tmp_path, environment):
    return Checkout(tmp_path, environment)

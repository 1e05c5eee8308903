"""Servers on the workspace's Python, and a watch on where the clients connect. Run by `nox -s clients`."""

import json
import os
import sys

import numpy as np
import pytest

from testing.checkpoints import tiny_tts
from testing.clients.client_caller import TURN_MODEL, Caller
from testing.harness import serving

serving.OMNI[0] = os.environ["OMNI_PYTHON"]
LOOPBACK = "127.0.0.1"
hosts = set()


def _watch(event, arguments):
    """In place before a client is imported, which is when one might report home or fetch data."""
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]
    else:
        return
    hosts.add(host)
    if host != LOOPBACK:
        raise PermissionError(f"A client tried to reach {host}.")


sys.addaudithook(_watch)
os.environ["no_proxy"] = LOOPBACK


@pytest.fixture(autouse=True)
def only_the_server_is_reached():
    yield
    assert hosts == {LOOPBACK}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Qwen3-TTS, greedy and brief by default, since the clients can send neither a seed nor a limit."""
    folder = tmp_path_factory.mktemp("speech")
    model = tiny_tts.write(folder / "model")
    short = json.dumps({"0": {"default_sampling_params": {"temperature": 0, "max_tokens": 16}}})
    flags = [*serving.SMALL_FLAGS, "--served-model-name", "tiny", "--stage-overrides", short]
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "SPEAKER_SAMPLES_DIR": str(folder / "voices")}
    with serving.launched(folder, model, *flags, env=env) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def cascade(tmp_path_factory):
    """With trained weights, the smallest that can answer a question."""
    parts = {
        "listener": {"model": "openai/whisper-tiny"},
        "thinker": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    }
    flags = ["--device", "cpu", "--stage-overrides", json.dumps(parts), "--turn-model", TURN_MODEL]
    with serving.launched(tmp_path_factory.mktemp("cascade"), *flags) as server:
        yield server.wait_ready()


@pytest.fixture(scope="session")
def recogniser(tmp_path_factory):
    with serving.launched(
        tmp_path_factory.mktemp("whisper"), "openai/whisper-tiny", "--device", "cpu"
    ) as server:
        yield server.wait_ready()


@pytest.fixture
def caller(cascade):
    return Caller(cascade)


@pytest.fixture(scope="session")
def plain(server):
    """Gives the samples of the plain pcm reply."""
    kept = {}

    def samples(text, voice):
        if (text, voice) not in kept:
            reply = server.speak({"input": text, "voice": voice, "response_format": "pcm"})
            kept[text, voice] = np.frombuffer(reply.raise_for_status().content, "<i2").astype(int)
            assert kept[text, voice].std() > 10
        return kept[text, voice]

    return samples

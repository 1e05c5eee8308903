"""Runs programs in a rewritten copy of a release, and reads what they made."""

import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import soundfile

from checkpoints import REPLY
from fork_server import OFF_LOOPBACK
from rewrite import copy_release
from testing.harness.serving import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Checkout:
    """A folder to run programs in. `port` stands for the examples' servers, `page_port` for their demos."""

    def __init__(self, folder, environment, port=None):
        self.folder, self.port, self.page_port = folder, port or free_port(), free_port()
        self._environment = environment | {"GRADIO_TEMP_DIR": str(folder / "gradio")}
        self._log = folder / "output.log"

    def copy(self, name):
        """Copy the release that `name` belongs to, and give the path of `name` in the copy."""
        version, _, path = name.partition("/")
        ports = dict.fromkeys((8000, 8091, 8092, 8098), self.port) | dict.fromkeys(
            (7860, 7861, 7862), self.page_port
        )
        copy_release(version, self.folder, self._environment["SAMPLE_MEDIA_URL"], ports)
        return self.folder / path

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @contextmanager
    def started(self, *command, cwd=None):
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd or self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(20)
        assert OFF_LOOPBACK not in self.output

    def run(self, *command, cwd=None, seconds=120):
        """The exit status."""
        with self.started(*command, cwd=cwd) as process:
            return process.wait(seconds)

    def wait_for(self, process, url):
        def answers():
            assert process.poll() is None, self.output
            with suppress(httpx.TransportError):
                return httpx.get(url, trust_env=False).is_success

        until(answers, 240)

    def lengths(self):
        """Of the audio files written, in samples."""
        return [
            length(path) for suffix in ("wav", "flac", "pcm") for path in self.folder.rglob(f"*.{suffix}")
        ]

    def replies(self, in_chunks=False):
        """How often the thinker's whole reply, and nothing but it, was printed or saved."""
        saved = [path for path in self.folder.rglob("*.txt") if "prompts" not in path.name]
        # The clients that stream print these lines in the middle of the text.
        printed = re.sub(r"\nAudio saved to \S+\n", "", self.output) if in_chunks else self.output
        text = "\n".join([printed, *map(Path.read_text, saved)])
        return len(re.findall(rf'(?:^|: ?"?){re.escape(REPLY)}"?$', text, re.MULTILINE))


def length(path):
    """The number of samples in a file, which must hold sound at 24 kHz."""
    raw = {"samplerate": 24000, "channels": 1, "format": "RAW", "subtype": "PCM_16"}
    samples, rate = soundfile.read(path, **(raw if str(path).endswith(".pcm") else {}))
    assert rate == 24000 and samples.ndim == 1 and samples.any(), path
    return len(samples)


def interpreter(example):
    return "bash" if example.suffix == ".sh" else "python"

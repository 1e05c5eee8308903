"""Starts workers and `omni` commands as forks of `fork_server.py`, which saves seconds on each.

As a script, this stands in for the `omni` command. It imports only the standard library, to start at once.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

ADDRESS = "OMNI_TEST_FORK_SERVER"
"""The variable that holds the server's socket. Beside that lies the environment that the server has."""
READ_AT_IMPORT = re.compile(
    r"HF_(?!HUB_VERBOSITY)|(TRANSFORMERS|TORCH|TRITON|CUDA|OMP|MKL|LD)_|PYTHON(?!PATH)|TMPDIR|HOME"
)


@contextlib.contextmanager
def fork_server():
    """Gives the server's address."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(address := str(Path(folder, "socket")))
        listener.listen()
        Path(address).with_name("environment").write_text(_fixed_at_import(os.environ))
        command = [sys.executable, "-m", "testing.harness.fork_server", str(listener.fileno())]
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        ):
            listener.close()
            yield address


def _fixed_at_import(env):
    return json.dumps(sorted(item for item in env.items() if READ_AT_IMPORT.match(item[0])))


def _can_fork(env):
    """A fork cannot honour a variable that the server's libraries have already read."""
    return ADDRESS in env and Path(env[ADDRESS]).with_name("environment").read_text() == _fixed_at_import(env)


class Fork:
    """`python -m MODULE` in a session of its own, with the part of `Popen` that the launcher uses."""

    def __init__(self, module, arguments, streams, env):
        request = dict(module=module, arguments=arguments, env=env, cwd=os.getcwd(), parent=os.getpid())
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.settimeout(300)
        self._server.connect(env[ADDRESS])
        socket.send_fds(self._server, [json.dumps(request).encode()], streams)
        self.pid, self.returncode = int(self._server.recv(32)), None
        self._server.settimeout(None)

    def wait(self):
        if self.returncode is None:
            with self._server:
                self.returncode = int(self._server.recv(32))
        return self.returncode


def fork_workers():
    """A patch under which engines fork their workers."""
    from unittest import mock

    from omni_core.orchestrator.workers import launcher

    def start(command, *, stdin, stdout, env, **options):
        if _can_fork(env):
            return Fork(command[-1], [], [stdin.fileno(), stdout, 2], env)
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, env=env, **options)

    return mock.patch.object(launcher, "subprocess", SimpleNamespace(Popen=start))


@contextlib.contextmanager
def fork_commands():
    """In this block `serving.OMNI` is this script, which passes on SIGINT and SIGTERM but has no children."""
    from testing.harness.serving import OMNI

    real, OMNI[1:] = OMNI[1:], [__file__]
    try:
        yield
    finally:
        OMNI[1:] = real


def _run_command(arguments):
    if not _can_fork(os.environ):
        os.execv(sys.executable, [sys.executable, "-m", "omni_entrypoints", *arguments])
    fork = Fork("omni_entrypoints", arguments, [0, 1, 2], dict(os.environ))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(fork.pid, number))
    sys.exit(fork.wait())


if __name__ == "__main__":
    _run_command(sys.argv[1:])

"""Workers that start in a moment, for tests that restart many: forks of a process that has imported torch."""

import contextlib
import io
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import msgspec

from omni_core.ipc.messages import Launch, decode, encode
from omni_core.ipc.process_group import kill_group
from omni_core.orchestrator.workers.launcher import LocalLauncher


class Fork:
    def __init__(self, path, launch):
        self._line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.settimeout(300)
        self._line.connect(path)
        self._line.send(encode(launch))
        self.pid = int(self._line.recv(32))
        self._line.settimeout(None)

    def wait(self):
        with self._line:
            code = int(self._line.recv(32))
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def kill(self):
        if self._line.fileno() >= 0:
            kill_group(self.pid)


@contextlib.contextmanager
def forked_workers():
    """Engines that are started and closed in this block get such workers."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door,
    ):
        door.bind(path := str(Path(folder, "door")))
        door.listen()

        def start(launcher, launch, placement):
            return Fork(path, msgspec.structs.replace(launch, node=launcher.node))

        command = [sys.executable, __file__, str(door.fileno())]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[door.fileno()]),
            mock.patch.object(LocalLauncher, "start", start),
        ):
            yield


def _attend(line):
    """Be one worker's parent, and tell the engine its id and how it ended."""
    launch = msgspec.structs.replace(decode(line.recv(1 << 16), Launch), parent=os.getpid())
    if not (worker := os.fork()):
        os.setsid()
        line.send(b"%d" % os.getpid())
        line.close()
        sys.stdin = io.TextIOWrapper(io.BytesIO(encode(launch)))
        runpy.run_module("omni_core.worker")
    threading.Thread(target=lambda: line.recv(1) or os._exit(0), daemon=True).start()
    line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))


def _serve(door):
    import select

    import omni_core.runners.oneshot
    import omni_core.worker.loop  # noqa: F401
    import toy_family  # noqa: F401

    while sys.stdin not in select.select([door, sys.stdin], [], [])[0]:
        with door.accept()[0] as line:
            if not os.fork():
                try:
                    _attend(line)
                finally:
                    os._exit(0)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))

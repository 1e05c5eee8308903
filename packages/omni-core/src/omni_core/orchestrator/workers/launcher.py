"""Starts workers' processes on this machine, in a folder that does not outlast the engine."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Protocol

import msgspec

from omni_core.ipc.connectors import Node
from omni_core.ipc.mailbox import remove_sockets
from omni_core.ipc.messages import Launch, encode
from omni_core.ipc.process_group import describe_exit, kill_group
from omni_core.orchestrator.plan.placement import WorkerPlacement

PREFIX = "omni-engine-"
TORCHRUN = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
"""torchrun's variables, hidden from workers, whose process groups would wait for the trainer's ranks."""


class Process(Protocol):
    pid: int

    def wait(self) -> str:
        """Block until the worker and all it started are gone, and say how it ended: "exited with…"."""

    def kill(self) -> None:
        """Kill the worker without waiting. It may be called at any time."""


class Launcher(Protocol):
    node: Node
    """The frontend's node."""

    def start(self, launch: Launch, placement: WorkerPlacement) -> Process:
        """Fill in the launch's `node` and `parent`, and start its worker. Does not wait."""

    def close(self) -> None: ...


class LocalLauncher:
    def __init__(self) -> None:
        _sweep()
        # The kernel drops the lock however this process ends. The folder gets its name only once locked.
        unnamed = Path(tempfile.mkdtemp(prefix="omni-"))
        self._lock = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.node = Node(str(unnamed.rename(unnamed.with_name(unnamed.name.replace("omni-", PREFIX, 1)))))

    def start(self, launch: Launch, placement: WorkerPlacement) -> Process:
        launch = msgspec.structs.replace(launch, node=self.node, parent=os.getpid())
        return LocalProcess(launch, placement.gpus)

    def close(self) -> None:
        shutil.rmtree(self.node.folder, ignore_errors=True)
        os.close(self._lock)


class LocalProcess:
    def __init__(self, launch: Launch, gpus: Sequence[int] = ()) -> None:
        self._mailbox = launch.node, launch.index, launch.incarnation
        # In its own session, so Ctrl-C reaches only the frontend. Its stdout goes to stderr.
        with _message_file(launch.node.folder) as message:
            message.write(encode(launch))
            message.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omni_core.worker"],
                stdin=message,
                stdout=2,
                start_new_session=True,
                env=_environment(launch, gpus),
            )
        self.pid = self._process.pid

    def wait(self) -> str:
        code = self._process.wait()
        kill_group(self.pid)
        remove_sockets(*self._mailbox)
        return describe_exit(code)

    def kill(self) -> None:
        if self._process.returncode is None:
            kill_group(self.pid)


def _message_file(folder: str) -> IO[bytes]:
    """A file for the launch message: in memory if possible, so a full disk cannot prevent a restart."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("omni-launch"), "w+b")
    return tempfile.TemporaryFile(dir=folder)


def _environment(launch: Launch, gpus: Sequence[int]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not TORCHRUN.fullmatch(name)}
    kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    for stage in launch.stages:
        kept |= launch.deployment.options(stage).env
    if gpus and gpus[-1] - gpus[0] >= len(gpus):
        # A split thinker takes the GPUs that follow its first, so those in the gaps are hidden from it.
        visible = kept.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus[-1] + 1)))).split(",")
        shown = [name for number, name in enumerate(visible) if number < gpus[0] or number in gpus]
        kept["CUDA_VISIBLE_DEVICES"] = ",".join(shown)
    return kept


def _sweep() -> None:
    """Remove the folders of engines whose every process was killed at once."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_uid == os.getuid():
                shutil.rmtree(folder)

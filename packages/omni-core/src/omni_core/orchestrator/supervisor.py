"""The workers' processes, and the engine's one state machine."""

import contextlib
import enum
import itertools
import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omni_core.deployment import Deployment
from omni_core.errors import ConfigError, EngineDeadError, OmniError, StartupError
from omni_core.messages import (
    FRONT,
    Ack,
    Command,
    Envelope,
    Fatal,
    Launch,
    Loaded,
    Loading,
    Mailbox,
    Ready,
    Report,
    Start,
    encode,
)
from omni_core.orchestrator.placement import grant_memory
from omni_core.orchestrator.streams import Streams
from omni_core.pipeline import Files
from omni_core.planner import Grant
from omni_core.process_group import kill_group

logger = logging.getLogger("omni")
T = TypeVar("T")
TICK_SECONDS = 0.1


class State(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    PAUSED = enum.auto()
    DEAD = enum.auto()


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    stages: str
    incarnation: int = 0
    silence: float = 0.0
    loading: tuple[str, float] | None = None
    """The stage that is starting, and since when."""
    exited: threading.Event = field(default_factory=threading.Event)


class Supervisor:
    def __init__(self, deployment: Deployment, hosts: dict[str, int], windows: Mapping[str, int]) -> None:
        self.state = State.STARTING
        self.error: OmniError | None = None
        self.workers: list[_Worker] = []
        self._deployment, self._hosts, self._pid = deployment, hosts, os.getpid()
        self._folder = tempfile.mkdtemp(prefix="omni-")
        self._mailbox = Mailbox(self._folder, FRONT)
        self._clock = 0.0
        self.streams = Streams(self._mailbox, hosts, windows, lambda: self._clock)
        self._replies: queue.SimpleQueue[Envelope] = queue.SimpleQueue()
        self._command_ids = itertools.count()
        self._commanding, self._dying = threading.Lock(), threading.RLock()
        self._thread = threading.Thread(target=self._listen, name="omni-supervisor", daemon=True)

    def start(self, family: str, files: Files) -> None:
        """Start the workers, and return without waiting for them."""
        self._deadline = time.monotonic() + self._deployment.init_timeout
        for index in sorted(set(self._hosts.values())):
            # In its own session, so Ctrl-C reaches only the front; and with no say on standard output.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omni_core.worker"],
                stdin=subprocess.PIPE,
                stdout=2,
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            worker = _Worker(
                process, ", ".join(f"'{name}'" for name, at in self._hosts.items() if at == index)
            )
            self.workers.append(worker)
            self._mailbox.connect(index)
            threading.Thread(target=self._watch, args=(worker,), daemon=True).start()
            launch = Launch(
                index,
                worker.incarnation,
                self._pid,
                self._folder,
                family,
                files,
                self._deployment,
                self._hosts,
            )
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:  # Its watcher reports the death.
                process.stdin.write(encode(launch))
        self._thread.start()

    def wait_until_ready(self, progress: Callable[[str], None]) -> tuple[list[Loaded], dict[str, Grant]]:
        late = f"was not ready within init_timeout={self._deployment.init_timeout:g} s"
        loaded = self._gather(Loaded, self._deadline, late, lambda stage: progress(f"Loading {stage}"))
        grants = grant_memory(loaded, self._deployment)
        self._broadcast(Start(grants))
        self._gather(Ready, self._deadline, late, lambda stage: progress(f"Starting {stage}"))
        self.become(State.READY)
        return loaded, grants

    def become(self, state: State) -> None:
        with self._dying:
            if self.state is not State.DEAD:
                self.state = state

    def command(self, name: Any, argument: str = "") -> list[Ack]:
        """Have every worker do something, and wait for all to acknowledge."""
        timeout = self._deployment.step_timeout
        with self._commanding:  # Its holder leaves by the deadline below.
            command = Command(next(self._command_ids), name, argument)
            self._broadcast(command)
            late = f"did not acknowledge '{name}' within step_timeout={timeout:g} s"
            acks = self._gather(Ack, time.monotonic() + timeout, late, command=command.id)
        for ack in acks:
            if ack.error:
                raise ConfigError(ack.error)
        return acks

    def close(self, timeout: float) -> None:
        if os.getpid() != self._pid:
            return  # A fork of the front is exiting. The workers are not its own.
        with self._dying:
            serving = self.state in (State.READY, State.PAUSED)
            self.state = State.DEAD
        self.streams.fail_all(EngineDeadError("The engine has been closed."))
        try:
            if serving:
                self._broadcast(Command(-1, "exit"))
                deadline = time.monotonic() + timeout
                for worker in self.workers:
                    worker.exited.wait(max(0, deadline - time.monotonic()))
        finally:
            self._kill()
            for worker in self.workers:
                worker.exited.wait(30)
            if not self._thread.ident:
                self._mailbox.close()
            elif self._thread is not threading.current_thread():
                self._thread.join(5)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _broadcast(self, message: Start | Command) -> None:
        for index in range(len(self.workers)):
            self._mailbox.send(index, message)

    def _gather(
        self,
        kind: type[T],
        deadline: float,
        late: str,
        on_loading: Callable[[str], None] = lambda stage: None,
        command: int | None = None,
    ) -> list[T]:
        """One reply of this kind from every worker."""
        replies: dict[int, T] = {}
        while missing := [worker for index, worker in enumerate(self.workers) if index not in replies]:
            if time.monotonic() > deadline:
                loading = missing[0].loading
                self._die(f"Stage {repr(loading[0]) if loading else missing[0].stages} {late}.")
            if self.state is State.DEAD:
                raise self.error or EngineDeadError("The engine has been closed.")
            with contextlib.suppress(queue.Empty):
                envelope = self._replies.get(timeout=TICK_SECONDS)
                if isinstance(envelope.body, Loading):
                    on_loading(envelope.body.stage)
                elif isinstance(envelope.body, kind) and getattr(envelope.body, "id", None) == command:
                    replies[envelope.sender] = envelope.body
        return list(replies.values())

    def _listen(self) -> None:
        try:
            ticked = time.monotonic()
            while not all(worker.exited.is_set() for worker in self.workers):
                if envelope := self._mailbox.receive(int(1000 * TICK_SECONDS)):
                    self._receive(envelope)
                if (now := time.monotonic()) - ticked >= TICK_SECONDS:
                    # A longer gap means this process was stopped, which is nobody else's fault.
                    self._tick(min(now - ticked, 10 * TICK_SECONDS))
                    ticked = now
        except Exception:
            self._die("The orchestrator failed.", traceback.format_exc())
        finally:
            self._mailbox.close()

    def _receive(self, envelope: Envelope) -> None:
        worker, body = self.workers[envelope.sender], envelope.body
        if envelope.incarnation != worker.incarnation:
            return
        worker.silence = 0.0
        if isinstance(body, Report):
            self.streams.deliver(body)
        elif isinstance(body, Fatal):
            stage = repr(body.stage) if body.stage else worker.stages
            verb = "failed to start" if self.state is State.STARTING else "failed"
            self._die(f"Stage {stage} {verb}: {body.cause}", body.traceback)
        else:
            worker.loading = (body.stage, time.monotonic()) if isinstance(body, Loading) else None
            self._replies.put(envelope)

    def _tick(self, seconds: float) -> None:
        deployment = self._deployment
        for worker in self.workers:
            worker.silence += seconds
            if self.state is not State.STARTING and worker.silence > deployment.step_timeout:
                self._die(
                    f"Stage {worker.stages} made no progress for step_timeout={deployment.step_timeout:g} s."
                )
            if worker.loading and time.monotonic() - worker.loading[1] > deployment.stage_init_timeout:
                limit = f"stage_init_timeout={deployment.stage_init_timeout:g} s"
                self._die(f"Stage '{worker.loading[0]}' was not ready within {limit}.")
        if self.state is State.READY:  # Requests' deadlines stand still while the engine is paused.
            self._clock += seconds
            self.streams.drop_stalled(deployment.stall_timeout)

    def _watch(self, worker: _Worker) -> None:
        code = worker.process.wait()
        kill_group(worker.process.pid)
        how = (
            f"was killed by signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f"exited with code {code}"
        )
        stage = repr(worker.loading[0]) if worker.loading else worker.stages
        self._die(f"The worker of stage {stage} {how}.")
        worker.exited.set()

    def _die(self, message: str, trace: str = "") -> None:
        with self._dying:
            if self.state is State.DEAD:
                return
            if self.state is State.STARTING:
                self.error = StartupError(f"{message}\n\n{trace}".strip())
            else:
                self.error = EngineDeadError(message)
                logger.error("%s", f"{message}\n{trace}".strip())
            self.state = State.DEAD
        self.streams.fail_all(self.error)
        self._kill()

    def _kill(self) -> None:
        for worker in self.workers:
            if worker.process.returncode is None:
                kill_group(worker.process.pid)

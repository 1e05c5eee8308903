"""The worker's loop: take messages, collect what has ended, launch the stage nearest an underrun."""

import os
import threading
import time
from collections.abc import Mapping

import torch

from omni_core.families import build_pipeline
from omni_core.ipc.commands import LoadAdapter
from omni_core.ipc.connectors import Connectors
from omni_core.ipc.mailbox import Mailbox
from omni_core.ipc.messages import ORCHESTRATOR, Ack, Add, Execute, Exit, Launch, Loading, Report, Start
from omni_core.runners.autoregressive.runner import AutoregressiveRunner
from omni_core.runners.diffusion import DiffusionRunner
from omni_core.runners.encoder.runner import EncoderRunner
from omni_core.runners.nested import NestedRunner
from omni_core.runners.vocoder.base import VocoderRunner
from omni_core.stage import SelfStepping, Stage
from omni_core.worker.commands import Commands
from omni_core.worker.loading import Loader
from omni_core.worker.picker import Picker
from omni_core.worker.router import Router

HEARTBEAT_SECONDS = 0.25
MESSAGES_PER_TURN = 512
READ_SECONDS = 0.004
"""How long a GPU's worker reads messages before its next turn. A burst of requests would stall streams."""
SPIN_SECONDS = 0.04
"""How long after a new request the loop spins while a GPU works, since each sleep would delay its first
audio. Later, the next step is always queued behind the one that runs."""
THREADLESS = (AutoregressiveRunner, EncoderRunner, VocoderRunner)


class Worker:
    def __init__(self, launch: Launch, mailbox: Mailbox) -> None:
        self._launch, self._mailbox = launch, mailbox
        self._links = Connectors(launch.deployment, launch.node)
        self._commands = Commands(launch, self._links)
        self._loader = Loader(launch, self._commands, self._begin)
        self._stages = self._loader.stages
        self._overdue: dict[str, float] = {}
        """Seconds since the last launch, for each stage with a step in flight."""
        self._spin_until = 0.0
        self.current = ""
        """The stage being called, which an exception is blamed on."""

    @torch.inference_mode()
    def run(self) -> None:
        launch = self._launch
        pipeline = build_pipeline(launch.family, launch.files, launch.deployment)
        self._router = Router(launch.index, pipeline, self._stages, self._mailbox, self._links)
        self._mailbox.send(ORCHESTRATOR, self._loader.load(pipeline, self._mailbox.endpoint))
        self._picker = picker_for(self._stages)
        self._serve(started=False)
        self._serve(started=True)

    def _begin(self, stage: str) -> None:
        self.current = stage
        self._mailbox.send(ORCHESTRATOR, Loading(stage))

    def _serve(self, started: bool) -> None:
        idle, heartbeat, began = True, 0.0, 0.0
        while True:
            self.current = ""
            for count in range(MESSAGES_PER_TURN):
                if count and self._loader.gpus and time.monotonic() > began + READ_SECONDS:
                    break
                envelope = self._mailbox.receive(int(1000 * HEARTBEAT_SECONDS) if idle and not count else 0)
                if envelope is None:
                    break
                began = began if count else time.monotonic()
                match envelope.body:
                    case Start() as start:
                        return self._mailbox.send(ORCHESTRATOR, self._loader.start(start))
                    case Exit():
                        return self._links.close()
                    case Execute(id, LoadAdapter() as load):
                        threading.Thread(target=self._load_adapter, args=(id, load), daemon=True).start()
                    case Execute(id, command):
                        for name in self._stages:  # The time that a command takes is no step's.
                            self._router.meters.rested(name)
                        with self._loader.all_threads():
                            outcomes = self._commands.execute(command)
                        self._router.flush()  # What the last steps made comes before the acknowledgement.
                        self._mailbox.send(ORCHESTRATOR, Ack(id, outcomes))
                    case message:
                        self._router.receive(message, (envelope.sender, envelope.incarnation))
                        if isinstance(message, Add) and len({leg.worker for leg in message.legs}) == 1:
                            self._spin_until = time.monotonic() + SPIN_SECONDS
            idle = not (started and self._turn())
            if time.monotonic() > heartbeat:
                heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                self._heartbeat(started)

    def _load_adapter(self, id: int, command: LoadAdapter) -> None:
        """Beside the steps, since it takes longer than a live stream can wait."""
        self._mailbox.send(ORCHESTRATOR, Ack(id, self._commands.load_adapter(command)))

    def _heartbeat(self, started: bool) -> None:
        """Send a heartbeat, or raise if a step hangs on a device or a thread while this loop goes on."""
        limit = self._launch.deployment.step_timeout
        for name in self._overdue:
            self._overdue[name] += HEARTBEAT_SECONDS
            if self._overdue[name] > limit and not isinstance(self._stages[name], SelfStepping):
                self.current = name
                raise TimeoutError(f"a step has not ended within step_timeout={limit:g} s")
        usage = {name: stage.usage() for name, stage in self._stages.items() if started}
        self._mailbox.send(ORCHESTRATOR, Report([], self._router.meters.heartbeat(usage)))

    def _turn(self) -> bool:
        """Collect steps and launch the most urgent. Returns whether work may remain without a new message."""
        for name, stage in self._stages.items():
            self.current = name
            if stage.collect():
                self._overdue.setdefault(name, 0.0)
            else:
                self._overdue.pop(name, None)
                self._picker.rested(name, time.monotonic())
                self._router.meters.rested(name)
        self._router.flush()
        due = {}
        for name, stage in self._stages.items():
            self.current = name
            if name not in self._commands.halted and (deadline := stage.deadline()) is not None:
                due[name] = deadline
        now = time.monotonic()
        if due and (picked := self._picker.pick(due, now)):
            self.current, self._overdue[picked] = picked, 0.0
            batch = self._stages[picked].launch()
            self._router.meters.launched(picked, now, batch)
            self._picker.launched(picked, due[picked], batch, now)
        elif self._overdue:
            self._wait()
        return bool(self._overdue)

    def _wait(self) -> None:
        """Wait briefly, since a device event and a socket cannot be awaited together. Spinning would keep the
        GIL from the threads of other kinds of stage, and from those that carry chunks between workers."""
        busy = [self._stages[name] for name in self._overdue]
        if not self._loader.gpus or all(isinstance(stage, DiffusionRunner) for stage in busy):
            time.sleep(0.001)
        elif time.monotonic() < self._spin_until and all(isinstance(stage, THREADLESS) for stage in busy):
            os.sched_yield()
        else:
            time.sleep(0.00005)


def picker_for(stages: Mapping[str, Stage]) -> Picker:
    decoders = {name: stage for name, stage in stages.items() if isinstance(stage, AutoregressiveRunner)}
    encoders = [name for name, stage in stages.items() if isinstance(stage, EncoderRunner)]
    ordered = [
        name
        for name, stage in stages.items()
        if isinstance(stage, THREADLESS) or (isinstance(stage, NestedRunner) and stage.is_waited_for)
    ]
    return Picker(ordered, decoders, encoders)

"""The worker's loop: take messages, collect what has ended, launch the stage nearest an underrun."""

import gc
import pkgutil
import random
import time

import msgspec
import torch

from omni_core import accelerator
from omni_core.deployment import StageOptions
from omni_core.device import Device
from omni_core.links import Links
from omni_core.mailbox import Mailbox
from omni_core.messages import (
    FRONT,
    Ack,
    Command,
    Launch,
    Loaded,
    Loading,
    Peer,
    Placed,
    Ready,
    Report,
    Start,
)
from omni_core.pipeline import Pipeline
from omni_core.stage import Stage, StageContext
from omni_core.worker.commands import Commands
from omni_core.worker.router import Router

HEARTBEAT_SECONDS = 0.25
MESSAGES_PER_TURN = 512


class Worker:
    def __init__(self, launch: Launch, mailbox: Mailbox) -> None:
        self._launch, self._mailbox = launch, mailbox
        self._stages: dict[str, Stage] = {}
        self._gpus: dict[str, Device] = {}
        """By the name of its memory."""
        self._links = Links(launch.deployment, launch.site)
        self._commands = Commands(launch, self._links)
        self._overdue: dict[str, float] = {}
        """By stage with a step in flight: the seconds since it last launched one."""
        self.current = ""
        """The stage being called, which an exception is blamed on."""

    @torch.inference_mode()
    def run(self) -> None:
        launch = self._launch
        torch.backends.cudnn.allow_tf32 = False  # Float32 means float32. For matmuls it already does.
        torch.set_num_threads(max(1, torch.get_num_threads() // launch.neighbours))
        pipeline = pkgutil.resolve_name(launch.family).pipeline(launch.files, launch.deployment)
        self._router = Router(launch.index, pipeline, self._stages, self._mailbox, self._links)
        self._load(pipeline)
        self._serve(started=False)
        self._serve(started=True)

    def _load(self, pipeline: Pipeline) -> None:
        launch, placed = self._launch, {}
        for spec in pipeline.stages:
            if spec.name not in launch.stages:
                continue
            self._begin(spec.name)
            options = _own(launch, spec.name, pipeline.number(spec.name))
            device = Device(
                spec.name, "cpu" if spec.cpu_only else accelerator.resolve(options.device), options
            )
            memory = accelerator.memory_name(device.torch, launch.site.machine)
            if device.is_gpu:
                torch.accelerator.set_device_index(device.torch)
                self._gpus[memory] = device
            timeout, sleep_mode = launch.deployment.step_timeout, launch.deployment.enable_sleep_mode
            context = StageContext(spec.name, options, device, launch.site.folder, timeout, sleep_mode)
            stage = self._stages[spec.name] = spec.build(context)
            with device.stream():
                need = stage.load()
            self._commands.adopt(stage, context)
            dtype = str(device.dtype).removeprefix("torch.")
            placed[spec.name] = Placed(need, str(device.torch), dtype, memory)
        readings = {memory: gpu.reading() for memory, gpu in self._gpus.items()}
        peer = Peer(launch.index, launch.incarnation, self._mailbox.endpoint, launch.site.machine)
        self._mailbox.send(FRONT, Loaded(placed, readings, accelerator.host_memory(), peer))

    def _start(self, message: Start) -> None:
        for name, stage in self._stages.items():
            self._begin(name)
            stage.start(message.grants[name])
        lost = self._commands.recall(message.provenance)
        for gpu in self._gpus.values():
            gpu.release_spare()
        gc.freeze()  # A full collection over torch's modules would pause every stream.
        self._mailbox.send(FRONT, Ready(lost, self._commands.provenance()))

    def _begin(self, stage: str) -> None:
        self.current = stage
        self._mailbox.send(FRONT, Loading(stage))

    def _serve(self, started: bool) -> None:
        idle, beat = True, 0.0
        while True:
            self.current = ""
            for count in range(MESSAGES_PER_TURN):
                envelope = self._mailbox.receive(int(1000 * HEARTBEAT_SECONDS) if idle and not count else 0)
                if envelope is None:
                    break
                match envelope.body:
                    case Start() as start:
                        return self._start(start)
                    case Command("exit"):
                        return self._links.close()
                    case Command() as command:
                        for name in self._stages:  # The time that a command takes is no step's.
                            self._router.meters.rested(name)
                        outcomes = self._commands.obey(command)
                        self._router.flush()  # What the last steps made comes before the acknowledgement.
                        self._mailbox.send(FRONT, Ack(command.id, outcomes))
                    case message:
                        self._router.receive(message, (envelope.sender, envelope.incarnation))
            idle = not (started and self._turn())
            if time.monotonic() > beat:
                beat = time.monotonic() + HEARTBEAT_SECONDS
                self._beat(started)

    def _beat(self, started: bool) -> None:
        """A step may stick on a device or a thread while this loop goes on turning."""
        limit = self._launch.deployment.step_timeout
        for name in self._overdue:
            self._overdue[name] += HEARTBEAT_SECONDS
            # A stage that steps without being launched keeps this watch itself.
            if self._overdue[name] > limit and not hasattr(self._stages[name], "pause"):
                self.current = name
                raise TimeoutError(f"a step has not ended within step_timeout={limit:g} s")
        usage = {name: stage.usage() for name, stage in self._stages.items() if started}
        self._mailbox.send(FRONT, Report([], self._router.meters.beat(usage)))

    def _turn(self) -> bool:
        """Whether there may be more to do without a new message."""
        due = []
        for name, stage in self._stages.items():
            self.current = name
            if stage.collect():
                self._overdue.setdefault(name, 0.0)
            else:
                self._overdue.pop(name, None)
                self._router.meters.rested(name)
        self._router.flush()
        for name, stage in self._stages.items():
            self.current = name
            if name not in self._commands.halted and (deadline := stage.deadline()) is not None:
                due.append((deadline, name))
        if due:
            self.current = min(due)[1]
            self._router.meters.launched(self.current, time.monotonic(), self._stages[self.current].launch())
            self._overdue[self.current] = 0.0
        elif self._overdue:
            # A device event and a socket cannot be waited for together.
            time.sleep(0.00005 if self._gpus else 0.001)
        return bool(self._overdue)


def _own(launch: Launch, stage: str, number: int | None) -> StageOptions:
    """A replica's settings. With one seed, replicas and restarts would repeat each other's samples."""
    options, replica = launch.deployment.options(stage, number), launch.stages[stage]
    device = options.replica_devices[replica] if options.replica_devices else options.device
    seed = options.seed
    if seed is not None and (replica or launch.incarnation):
        seed = random.Random(f"{seed} {replica} {launch.incarnation}").getrandbits(63)
    return msgspec.structs.replace(options, device=device, seed=seed)

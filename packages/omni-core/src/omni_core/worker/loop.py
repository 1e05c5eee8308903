"""The worker's loop: take messages, collect what has ended, launch the stage nearest an underrun."""

import gc
import pkgutil
import time

import torch

from omni_core.device import Device
from omni_core.errors import ConfigError
from omni_core.messages import (
    FRONT,
    Ack,
    Command,
    Launch,
    Loaded,
    Loading,
    Mailbox,
    Placed,
    Ready,
    Report,
    Start,
)
from omni_core.pipeline import Pipeline
from omni_core.stage import Stage, StageContext
from omni_core.worker.router import Router

HEARTBEAT_SECONDS = 0.25
MESSAGES_PER_TURN = 512


class Worker:
    def __init__(self, launch: Launch, mailbox: Mailbox) -> None:
        self._launch, self._mailbox = launch, mailbox
        self._stages: dict[str, Stage] = {}
        self._gpus: set[torch.device] = set()
        self._paused = self._exiting = False
        self._profile: tuple[torch.profiler.profile, str] | None = None
        self.current = ""
        """The stage being called, which an exception is blamed on."""

    @torch.inference_mode()
    def run(self) -> None:
        launch = self._launch
        torch.backends.cudnn.allow_tf32 = False  # Float32 means float32. For matmuls it already does.
        torch.set_num_threads(max(1, torch.get_num_threads() // len(set(launch.hosts.values()))))
        pipeline = pkgutil.resolve_name(launch.family).pipeline(launch.files, launch.deployment)
        self._router = Router(launch, pipeline, self._stages, self._mailbox)
        self._load(pipeline)
        self._serve(started=False)
        self._serve(started=True)

    def _load(self, pipeline: Pipeline) -> None:
        placed = {}
        for spec in pipeline.stages:
            if self._launch.hosts[spec.name] != self._launch.index:
                continue
            self._begin(spec.name)
            options = self._launch.deployment.options(spec.name, pipeline.number(spec.name))
            device = Device(spec.name, "cpu" if spec.cpu_only else _resolve(options.device), options)
            if device.is_cuda:
                torch.cuda.set_device(device.torch)
                self._gpus.add(device.torch)
            timeout = self._launch.deployment.step_timeout
            context = StageContext(spec.name, options, device, self._launch.folder, timeout)
            stage = self._stages[spec.name] = spec.build(context)
            with device.stream():
                need = stage.load()
            placed[spec.name] = Placed(need, str(device.torch), str(device.dtype).removeprefix("torch."))
        memory = {}
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(gpu)
            memory[str(gpu)] = free, torch.cuda.memory_allocated(gpu), total
        self._mailbox.send(FRONT, Loaded(placed, memory))

    def _start(self, message: Start) -> None:
        for name, stage in self._stages.items():
            self._begin(name)
            stage.start(message.grants[name])
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
            torch.cuda.empty_cache()
        gc.freeze()  # A full collection over torch's modules would pause every stream.
        self._mailbox.send(FRONT, Ready())

    def _begin(self, stage: str) -> None:
        self.current = stage
        self._mailbox.send(FRONT, Loading(stage))

    def _serve(self, started: bool) -> None:
        idle, beat = True, 0.0
        while not self._exiting:
            self.current = ""
            for count in range(MESSAGES_PER_TURN):
                envelope = self._mailbox.receive(int(1000 * HEARTBEAT_SECONDS) if idle and not count else 0)
                if envelope is None:
                    break
                if isinstance(envelope.body, Start):
                    return self._start(envelope.body)
                if isinstance(envelope.body, Command):
                    self._obey(envelope.body)
                else:
                    self._router.receive(envelope.body)
            idle = not (started and self._turn())
            if time.monotonic() > beat:
                beat = time.monotonic() + HEARTBEAT_SECONDS
                self._mailbox.send(FRONT, Report([]))

    def _turn(self) -> bool:
        """Whether there may be more to do without a new message."""
        running, due = False, []
        for name, stage in self._stages.items():
            self.current = name
            running |= stage.collect()
        self._router.flush()
        for name, stage in self._stages.items():
            self.current = name
            if not self._paused and (deadline := stage.deadline()) is not None:
                due.append((deadline, name))
        if due:
            self.current = min(due)[1]
            self._stages[self.current].launch()
        elif running:
            # A device event and a socket cannot be waited for together.
            time.sleep(0.00005 if self._gpus else 0.001)
        return running or bool(due)

    def _obey(self, command: Command) -> None:
        ack = Ack(command.id)
        match command.name:
            case "usage":
                self._router.flush()
                ack.usage = {name: stage.usage() for name, stage in self._stages.items()}
            case "reset_caches":
                for stage in self._stages.values():
                    stage.reset_cache()
            case "pause" | "resume":
                self._paused = command.name == "pause"
            case "start_profile" if self._profile is None:
                self._profile = (
                    torch.profiler.profile(),
                    f"{command.argument}-worker{self._launch.index}.json",
                )
                self._profile[0].start()
            case "stop_profile" if self._profile is not None:
                (profiler, ack.path), self._profile = self._profile, None
                profiler.stop()
                try:
                    profiler.export_chrome_trace(ack.path)
                except (OSError, RuntimeError) as error:
                    ack.error = f"Cannot write the profile to {ack.path}: {error}"
            case "start_profile":
                ack.error = "A profile is already being taken. Stop it first."
            case "stop_profile":
                ack.error = "No profile is being taken. Start one first."
            case "exit":
                self._exiting = True
        self._mailbox.send(FRONT, ack)


def _resolve(device: str) -> str:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return "cpu"
    index, count = int(device.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise ConfigError(
            f"There is no device {device}: PyTorch sees {count} GPUs. Choose another, or 'cpu'."
        )
    return f"cuda:{index}"

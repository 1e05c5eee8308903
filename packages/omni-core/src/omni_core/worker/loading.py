"""A worker's start: build and load its stages, and given their memory budgets, make them ready."""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import torch

from omni_core.deployment import StageOptions
from omni_core.device import accelerator
from omni_core.device.budget import Room
from omni_core.device.device import Device
from omni_core.ipc.messages import Launch, Loaded, Peer, Placed, Ready, Start
from omni_core.pipeline import Pipeline
from omni_core.stage import Stage, StageContext
from omni_core.worker.commands import Commands


class Loader:
    """Loads and starts a worker's stages. `begin` is told each one's name before it is called."""

    def __init__(self, launch: Launch, commands: Commands, begin: Callable[[str], None]) -> None:
        self.stages: dict[str, Stage] = {}
        self.gpus: dict[str, Device] = {}
        """The GPUs in use, by `accelerator.memory_name`."""
        self._launch, self._commands, self._begin = launch, commands, begin
        self._threads = max(1, torch.get_num_threads() // launch.neighbours)
        self._computes_on_cpu = False

    def load(self, pipeline: Pipeline, endpoint: str) -> Loaded:
        launch, placed, rooms = self._launch, {}, dict[str, Room]()
        torch.backends.cudnn.allow_tf32 = False  # Float32 means float32. For matmuls it already does.
        torch.set_num_threads(self._threads)
        for spec in pipeline.stages:
            if spec.name not in launch.stages:
                continue
            self._begin(spec.name)
            options = _replica_options(launch, spec.name, pipeline.number(spec.name))
            device_name = "cpu" if spec.cpu_only else accelerator.resolve(options.device)
            device = Device(spec.name, device_name, options, spec.stream_priority)
            memory = accelerator.memory_name(device.torch, launch.node.machine)
            self._computes_on_cpu |= not device.is_gpu
            if device.is_gpu:
                torch.accelerator.set_device_index(device.torch)
                if memory not in self.gpus:  # Once, so that a talker and its vocoder agree.
                    free, _, total = device.reading()
                    rooms[memory] = Room.of(launch.deployment, free, total)
                self.gpus[memory] = device
            timeout, sleep_mode = launch.deployment.step_timeout, launch.deployment.enable_sleep_mode
            room = launch.rooms.get(spec.name, rooms.get(memory, Room()))
            context = StageContext(spec.name, options, device, launch.node.folder, timeout, sleep_mode, room)
            stage = self.stages[spec.name] = spec.build(context)
            with device.stream():
                need = stage.load()
            need.usual_tokens = spec.usual_tokens
            self._commands.adopt(stage, context)
            dtype = str(device.dtype).removeprefix("torch.")
            takes_adapters = spec.name in self._commands.adapters
            placed[spec.name] = Placed(need, str(device.torch), dtype, memory, room, takes_adapters)
            rooms[memory] = room.after(need)
        readings = {memory: gpu.reading() for memory, gpu in self.gpus.items()}
        peer = Peer(launch.index, launch.incarnation, endpoint, launch.node.machine)
        return Loaded(placed, readings, accelerator.host_memory(), peer)

    def start(self, message: Start) -> Ready:
        with self.all_threads():
            for name, stage in self.stages.items():
                self._begin(name)
                stage.start(message.budgets[name])
            lost = self._commands.restore(message.provenance)
            self._commands.restore_adapters(message.adapters)
        free = {str(gpu.torch): gpu.reading()[0] for gpu in self.gpus.values()}  # It empties PyTorch's cache.
        gc.freeze()  # A full collection over torch's modules would pause every stream.
        return Ready(lost, self._commands.provenance(), free)

    @contextmanager
    def all_threads(self) -> Iterator[None]:
        """For work on weights. Otherwise a worker whose stages are all on GPUs has one PyTorch thread: each
        small copy would wake them all, wait for the slowest, and leave them spinning on other cores."""
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(self._threads if self._computes_on_cpu else 1)


def _replica_options(launch: Launch, stage: str, number: int | None) -> StageOptions:
    """A replica's settings. With one seed, replicas and restarts would repeat each other's samples."""
    options, replica = launch.deployment.options(stage, number), launch.stages[stage]
    device = options.replica_devices[replica] if options.replica_devices else options.device
    seed = options.seed
    if seed is not None and (replica or launch.incarnation):
        seed = random.Random(f"{seed} {replica} {launch.incarnation}").getrandbits(63)
    return msgspec.structs.replace(options, device=device, seed=seed)

"""The machine's accelerator: its devices' names, and the little that `torch.accelerator` does not cover.

Any accelerator runs the eager path. One that is listed in `PORTS` also runs the Triton kernels, in graphs.
PyTorch is imported only when it is asked, since a front that leaves the devices to its workers needs none.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from omni_core.errors import ConfigError

if TYPE_CHECKING:
    import torch

CONTAINER_LIMITS = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
"""Where cgroup v2 and v1 keep it."""
Step = Callable[[], None]


class CudaGraphs:
    """One stage's graphs. They share a pool of memory, since they never run at the same time."""

    def __init__(self, pool: Any = None) -> None:
        import torch

        self._pool = pool or torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        import torch

        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which empties the allocator's cache before every capture.
        graph.capture_begin(pool=self._pool)
        try:
            step()
        finally:
            graph.capture_end()
        return graph.replay


PORTS = {"cuda": CudaGraphs}


def kind() -> str | None:
    """Such as "cuda", "npu" or "mps". None if there is no device."""
    import torch

    built_for = torch.accelerator.current_accelerator()
    return built_for.type if built_for and count() else None


def count() -> int:
    import torch

    return torch.accelerator.device_count()


def number(name: str) -> int:
    return int(name.partition(":")[2] or 0)


def spelled_out(name: str) -> str:
    """A GPU's name as PyTorch has it, with a number: "gpu" is "cuda:0" on a CUDA machine."""
    if name in ("auto", "cpu"):
        return name
    asked = name.partition(":")[0]
    return f"{kind() or 'cuda' if asked == 'gpu' else asked}:{number(name)}"


def preferred() -> str:
    """What "auto" stands for, as far as can be told without starting a GPU's driver in this process."""
    # An Apple GPU must be asked for: it is untested, and a laptop user's first command has to work.
    return "cpu" if kind() in (None, "mps") else "gpu"


def resolve(name: str, purpose: str = "") -> str:
    """The device to run on, which is known to exist."""
    if name == "auto":
        import torch

        # A GPU that is counted may still be of no use, as under a driver that is too old.
        name = preferred() if torch.accelerator.is_available() else "cpu"
    if name == "cpu":
        return name
    name, there = spelled_out(name), kind()
    if not name.startswith(f"{there}:") or number(name) >= count():
        seen = f"{count()} GPUs" + (f" of kind {there}" if there else "")
        raise ConfigError(
            f"There is no device {name}{purpose}: PyTorch sees {seen}. Choose another, or 'cpu'.", "devices"
        )
    return name


def memory_name(device: "torch.device", machine: str) -> str:
    """What two workers that draw on the same memory both call it."""
    import torch

    if device.type == "cuda":  # Its number holds for one process only: Ray gives each its own numbering.
        return str(torch.cuda.get_device_properties(device).uuid)
    return machine if device.type == "cpu" else f"{machine} {device}"


def host_memory() -> int:
    """The machine's, or its container's if that is less."""
    limits = {path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()} - {"max"}
    return min([psutil.virtual_memory().total, *map(int, limits)])


def description(name: str) -> str:
    """For a bug report: the kind of card, if it is one of this machine's."""
    import torch

    is_here = name.startswith("cuda") and number(name) < count()
    return f"{name} ({torch.cuda.get_device_name(name)}, CUDA {torch.version.cuda})" if is_here else name


def total_memory(index: int) -> int:
    import torch

    if kind() == "cuda":  # This way makes no context, which would take memory itself.
        return torch.cuda.get_device_properties(index).total_memory
    return torch.accelerator.get_memory_info(index)[1]

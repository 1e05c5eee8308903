"""The machine's accelerator: its devices' names, and the little that `torch.accelerator` does not cover.

Any accelerator runs the eager path. One that is listed in `PORTS` also runs the Triton kernels, in graphs,
if Triton works on this machine.
PyTorch is imported only when it is asked, since a frontend leaves the devices to its workers.
"""

import logging
import re
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError
from typing import TYPE_CHECKING, Any

import psutil

from omni_core.errors import ConfigError

if TYPE_CHECKING:
    import torch

CONTAINER_LIMITS = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
"""The files that hold the memory limit in cgroup v2 and v1."""
OLDEST_FOR_KERNELS = (7, 5)
"""The lowest compute capability that the kernels are compiled for in the tests."""
Step = Callable[[], None]
logger = logging.getLogger("omni")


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
    """The accelerator's type, such as "cuda", "npu" or "mps". None if there is no device."""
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
        name = preferred()
        if name != "cpu" and (reason := why_unusable(0)):
            _warn_once(f"Running on the CPU: {reason}")
            name = "cpu"
    if name == "cpu":
        return name
    name, there = spelled_out(name), kind()
    if not name.startswith(f"{there}:") or number(name) >= count():
        seen = f"{count()} GPUs" + (f" of kind {there}" if there else "")
        raise ConfigError(
            f"There is no device {name}{purpose}: PyTorch sees {seen}. Choose another, or 'cpu'.", "devices"
        )
    return name


def why_unusable(index: int) -> str | None:
    """Why PyTorch cannot compute on a GPU that it counts, and the remedy. This starts the GPU's driver."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch says the same in many lines, and then carries on.
        if not torch.accelerator.is_available():
            needs = f", which must support CUDA {torch.version.cuda}" if _is_nvidia() else ""
            return (
                f"PyTorch {torch.__version__} cannot start the GPU's driver{needs}. Update the driver, or "
                "install a PyTorch that is built for it."
            )
        if not _is_nvidia():
            return None
        capability, built_for = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if not built_for or any(_runs_on(code, capability) for code in built_for):
        return None
    return (
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)} "
        f"(sm_{capability[0]}{capability[1]}), only for {', '.join(built_for)}. Install a PyTorch that is "
        "built for this card."
    )


def _runs_on(code: str, capability: tuple[int, int]) -> bool:
    """Whether compiled code runs on a card. Machine code ("sm_86") runs on later cards of its generation, and
    PTX ("compute_86") on all later ones. The suffix "a" ties either to one capability."""
    major, minor = divmod(int(re.sub(r"\D", "", code)), 10)
    if code.endswith("a"):
        return capability == (major, minor)
    return capability >= (major, minor) and (code.startswith("compute") or capability[0] == major)


def _is_nvidia() -> bool:
    """Whether the GPUs are NVIDIA's. PyTorch's ROCm builds call AMD's "cuda" too."""
    import torch

    return kind() == "cuda" and not torch.version.hip


def has_bfloat16(index: int) -> bool:
    """Whether a GPU computes in bfloat16. NVIDIA's do from Ampere on."""
    import torch

    return not _is_nvidia() or torch.cuda.get_device_capability(index) >= (8, 0)


@cache
def runs_triton(device: "torch.device") -> bool:
    """Whether a device runs the Triton kernels. If an NVIDIA GPU cannot, the log says why."""
    if device.type != "cuda":
        return device.type in PORTS
    if not _is_nvidia():
        return False
    if reason := _why_no_triton(device):
        _warn_once(f"The GPU runs plain PyTorch without CUDA graphs, which is much slower: {reason}")
        _keep_pytorch_off_triton()
    return not reason


def _why_no_triton(device: "torch.device") -> str | None:
    import torch

    if torch.cuda.get_device_capability(device) < OLDEST_FOR_KERNELS:
        return f"the {torch.cuda.get_device_name(device)} is too old for Triton."
    try:
        import triton
    except ImportError:
        return "Triton is not installed. Run: pip install triton"
    try:
        triton.runtime.driver.active.get_current_target()  # Builds Triton's C extension, or finds it cached.
    except Exception as error:  # A missing compiler, header or library each raises another type.
        cause = "the compiler failed" if isinstance(error, CalledProcessError) else str(error).split("\n")[0]
        return (
            "Triton needs a C compiler and Python's headers (on Debian: apt install gcc python3-dev), and "
            f"could not start: {cause}"
        )
    return None


def _keep_pytorch_off_triton() -> None:
    """PyTorch 2.13 sends some of its own operators to Triton, if that is installed."""
    import torch

    if overrides := getattr(torch.backends, "python_native", None):
        overrides.triton.enabled = False


@cache
def _warn_once(line: str) -> None:
    """Log a line once, although each of a worker's stages asks about the same GPU."""
    logger.warning("%s", line)


def memory_name(device: "torch.device", machine: str) -> str:
    """A name for a device's memory that is equal in all workers that share it."""
    import torch

    if device.type == "cuda":  # Its number holds for one process only: Ray gives each its own numbering.
        return str(torch.cuda.get_device_properties(device).uuid)
    return machine if device.type == "cpu" else f"{machine} {device}"


def host_memory() -> int:
    """The bytes of RAM of the machine, or of its container if that is less."""
    limits = {path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()} - {"max"}
    return min([psutil.virtual_memory().total, *map(int, limits)])


def description(name: str) -> str:
    """A device's name for a bug report, with the card's model if it is on this machine."""
    import torch

    is_here = name.startswith("cuda") and number(name) < count()
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{name} ({torch.cuda.get_device_name(name)}, {toolkit})" if is_here else name


def total_memory(index: int) -> int:
    import torch

    if kind() == "cuda":  # This way makes no context, which would take memory itself.
        return torch.cuda.get_device_properties(index).total_memory
    return torch.accelerator.get_memory_info(index)[1]

"""A stage's handle on its device: its stream, its memory, copies that never wait, and CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from omni_core.deployment import StageOptions
from omni_core.memory import Memory

__all__ = ["Device"]


@dataclass(slots=True)
class Download:
    """A copy on its way to the host."""

    tensor: torch.Tensor
    event: Any = None

    def ready(self) -> bool:
        return self.event is None or self.event.query()

    def array(self) -> np.ndarray:
        # A copy, so that a request that keeps its row does not keep pinned memory.
        return self.tensor.numpy().copy()


class Device:
    def __init__(self, stage: str, name: str, options: StageOptions) -> None:
        self.torch = torch.device(name)
        self.is_cuda = self.torch.type == "cuda"
        default = "bfloat16" if self.is_cuda else "float32"
        self.dtype: torch.dtype = getattr(torch, default if options.dtype == "auto" else options.dtype)
        self.uses_graphs = self.is_cuda and not options.enforce_eager
        self.memory = Memory(stage, self.torch)
        self._stream = torch.cuda.Stream(self.torch) if self.is_cuda else None

    def stream(self) -> AbstractContextManager[Any]:
        """Each stage has its own stream, so a vocoder's step does not queue behind a talker's."""
        return torch.cuda.stream(self._stream) if self.is_cuda else nullcontext()

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.torch)

    def release_spare(self) -> int:
        """Wait for the device, give the driver what PyTorch's allocator holds unused, and say how much."""
        if not self.is_cuda:
            return 0
        self.synchronize()
        before = torch.cuda.memory_reserved(self.torch)
        torch.cuda.empty_cache()
        return before - torch.cuda.memory_reserved(self.torch)

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        host = torch.from_numpy(array)
        if self.is_cuda:
            host = host.pin_memory()
        return host.to(self.torch, non_blocking=True) if into is None else into.copy_(host, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Download:
        """Copy out of a buffer that the next step will overwrite."""
        if not self.is_cuda:
            return Download(tensor.clone())
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        return Download(host, torch.cuda.current_stream().record_event())

    def peak_bytes(self, step: Callable[[], object]) -> int:
        """The memory to set aside for a stage whose largest step is `step`. Not measured on a CPU."""
        if not self.is_cuda:
            return 0
        torch.cuda.reset_peak_memory_stats(self.torch)
        before = torch.cuda.memory_allocated(self.torch)
        step()
        # A graph pool cannot merge its free segments, so it outgrows the peak it serves.
        return 2 * (torch.cuda.max_memory_allocated(self.torch) - before)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """`step` as a CUDA graph if graphs are on. It must read and write only lasting buffers."""
        if self.is_cuda:
            step()  # Compiles kernels, which cannot happen during capture and must not during a request.
        if not self.uses_graphs:
            return step
        graph = torch.cuda.CUDAGraph()
        try:
            # Not `torch.cuda.graph`, which empties the allocator's cache before every capture.
            graph.capture_begin(pool=self.memory.graph_pool())
            try:
                step()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            raise RuntimeError(
                "CUDA graph capture failed. Set enforce_eager to run without graphs."
            ) from error
        return graph.replay


def buckets(largest: int, fine: bool = True) -> list[int]:
    """The sizes that get a graph: powers of two, with `fine` the halfway points from 24, and `largest`."""
    sizes = {1 << n for n in range(largest.bit_length())}
    if fine:
        sizes |= {size * 3 // 2 for size in sizes if size >= 16}
    return sorted({size for size in sizes if size < largest} | {largest})

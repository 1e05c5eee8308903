"""What a stage will need, found by building it on the meta device, which has shapes and no storage."""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from omni_core.deployment import ENGINE_KEYS, StageOptions
from omni_core.device import accelerator
from omni_core.device.allocator import Memory
from omni_core.device.budget import MemoryDemand, Room
from omni_core.device.device import USUAL_PEAK_BYTES, Device, choose_dtype
from omni_core.pipeline import StageSpec
from omni_core.stage import StageContext

NATIVE = {key: getattr(StageOptions(), key) for key in (*ENGINE_KEYS, "enable_lora")} | {
    "load_format": "dummy"
}
"""The settings with which a stage is built for an estimate: the native engine, and no weights read."""


@torch.inference_mode()
def estimate(spec: StageSpec, options: StageOptions, on_gpu: bool, room: Room) -> tuple[MemoryDemand, str]:
    """A stage's memory demand per device, and its dtype. vLLM's is scaled from ours."""
    own = replace(options, **NATIVE) if options.uses_vllm else replace(options, load_format="dummy")
    device = _MetaDevice(spec.name, own, on_gpu)
    device.is_gpu = on_gpu  # The runners choose their batch sizes by this.
    need = spec.build(StageContext(spec.name, own, device, room=room)).load()
    need.usual_tokens = spec.usual_tokens
    if options.uses_vllm:
        ranks, itemsize = options.tensor_parallel_size, device.dtype.itemsize
        need.weights //= ranks * (itemsize if options.quantization else 1)
        need.block_bytes //= ranks * (itemsize if "8" in options.kv_cache_dtype else 1)
    return need, str(device.dtype).removeprefix("torch.")


class _MetaMemory(Memory):
    def materialize(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().materialize(model, dtype)
        for module in model.modules():
            vars(module).update(stored=dict, derive=lambda: None)  # The loader then has nothing to fill.


class _MetaDevice(Device):
    def __init__(self, stage: str, options: StageOptions, on_gpu: bool) -> None:
        super().__init__(stage, "meta", options)
        self.memory = _MetaMemory(stage, self.torch)
        if on_gpu:
            # A GPU that this machine lacks, or cannot use, is taken to be a recent one.
            number = accelerator.number(options.device)
            if number < accelerator.count() and not accelerator.why_unusable(number):
                self.dtype = choose_dtype(options.dtype, number)
            elif options.dtype == "auto":
                self.dtype = torch.bfloat16

    def upload(self, array: np.ndarray, into: torch.Tensor | None = None) -> torch.Tensor:
        return torch.from_numpy(array).to(self.torch) if into is None else into

    def release_spare(self) -> int:
        return 0

    def peak_bytes(self, step: Callable[[], object], guess: int = USUAL_PEAK_BYTES) -> int:
        return guess if self.is_gpu else 0

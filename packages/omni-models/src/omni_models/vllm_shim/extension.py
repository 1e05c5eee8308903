"""The methods that the stage calls in each of vLLM's workers. vLLM adds them to its worker class.

Sleep goes straight to the workers, because `AsyncLLM.wake_up` would resume before the weights are back.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from omni_models.vllm_shim.cpu_sampling import mend_sampling


class Extension:
    def omni_mend_sampling(self: Any) -> None:
        mend_sampling(self.model_runner)

    def omni_sleep(self: Any, level: int) -> int:
        if self.device.type == "cpu":
            return 0  # vLLM frees nothing on a CPU.
        before = torch.accelerator.get_memory_info()[0]
        self.sleep(level=level)
        return max(0, torch.accelerator.get_memory_info()[0] - before)

    def omni_wake(self: Any, tag: str) -> None:
        if self.device.type != "cpu":
            self.wake_up(tags=[tag])

    def omni_modules(self: Any) -> list[str]:
        return [name for name, _ in self.get_model().named_modules(remove_duplicate=False)]

    def omni_load(self: Any, places: list[tuple[str, str]]) -> None:
        """Load tensors by name and safetensors file. A layer must get all of its own, or none."""
        logging.disable(logging.WARNING)  # It warns of every layer that gets none.
        try:
            with _repacking(self.get_model()) if self.device.type == "cpu" else contextlib.nullcontext():
                self.reload_weights(weights_iterator=_read(places))
        finally:
            logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _repacking(model: torch.nn.Module) -> Iterator[None]:
    """On a CPU, vLLM computes on packed copies, and a reload packs neither experts nor a tied head anew."""
    methods: list[Any] = [getattr(module, "quant_method", None) for module in model.modules()]
    kernels = {method: method.moe_kernel for method in methods if getattr(method, "moe_kernel", None)}
    for method in kernels:
        method.moe_kernel = None  # So that a reload counts as the first load.
    try:
        yield
    finally:
        for method, kernel in kernels.items():
            method.moe_kernel = method.moe_kernel or kernel
    for module in model.modules():
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)


def _read(places: list[tuple[str, str]]) -> Iterator[tuple[str, torch.Tensor]]:
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in {path for _, path in places}}
        for name, path in places:
            yield name, files[path].get_tensor(name)

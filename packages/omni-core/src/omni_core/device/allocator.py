"""The one place where a stage's lasting device memory is allocated, tagged by kind.

Graphs hold raw addresses, so whatever they read is allocated here once and only ever written in place.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from omni_core.device.pages import HostPages, Pages
from omni_core.device.precision import with_range
from omni_core.errors import ConfigError, InvalidRequestError
from omni_core.weight_manager import Tag

__all__ = ["Memory"]

Kind = Literal["weights", "kv_cache", "state"]
"""The kinds of memory. A sleep drops "kv_cache", and keeps "state": constants and paused requests' state."""


class Memory:
    def __init__(self, stage: str, device: torch.device) -> None:
        self.stage = stage
        self.device = device
        self.allocated: Counter[Kind] = Counter()
        self.sleep_mode = False
        """Whether a GPU's memory is allocated so that it can be given back. A CPU's always is."""
        self.models: list[tuple[nn.Module, Any]] = []
        """The models loaded into it, each with the loader's record of its tensors."""
        self._pages: dict[str, Pages] = {}

    def empty(self, kind: Kind, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "cpu" or self.sleep_mode:
            tensor = self._pages_of(kind).empty(tuple(shape), dtype)
        else:
            tensor = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        self.allocated[kind] += tensor.nbytes
        return tensor

    def zeros(self, kind: Kind, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.empty(kind, shape, dtype).zero_()

    def materialize(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Give storage to a model built on the meta device. Parameters take `dtype`; buffers keep theirs.
        A module that sets `overflows_float16` gets float32 in place of float16, and so do its children."""
        marked = (module for module in model.modules() if getattr(module, "overflows_float16", False))
        widened = {child for module in marked for child in module.modules()}
        for module in model.modules():
            own = with_range(dtype) if module in widened else dtype
            for name, meta in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(self.empty("weights", meta.shape, own), False))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, self.empty("weights", buffer.shape, buffer.dtype))

    def graph_pool(self) -> Any:
        """In sleep mode, a pool for the stage's graphs that can be given back."""
        pages: Any = self._pages_of("graphs") if self.sleep_mode else None
        return pages.pool.id if pages else None

    def release(self, tag: Tag, keep: bool = False) -> int:
        """Free a tag's memory and return its bytes. `keep` saves the contents on the host."""
        if self.device.type != "cpu" and self.allocated and not self.sleep_mode:
            raise self.refusal()
        return sum(pages.release(keep or kind == "state") for kind, pages in self._tagged(tag))

    def refusal(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"Stage '{self.stage}' cannot give back its GPU memory. Start with enable_sleep_mode=True, "
            "or --enable-sleep-mode.",
            "enable_sleep_mode",
        )

    def restore(self, tag: Tag) -> None:
        for _, pages in self._tagged(tag):
            pages.restore()

    def _tagged(self, tag: Tag) -> list[tuple[str, Pages]]:
        return [item for item in self._pages.items() if (item[0] == "weights") == (tag == "weights")]

    def _pages_of(self, kind: str) -> Pages:
        if kind not in self._pages:
            if self.device.type == "cpu":
                self._pages[kind] = HostPages()
            elif self.device.type == "cuda" and not torch.version.hip:
                # Its bindings come with PyTorch's CUDA builds only.
                from omni_core.device.pages_cuda import CudaPages

                self._pages[kind] = CudaPages(self.device)
            else:
                raise ConfigError(
                    f"The memory of {self.device} cannot be given back. Start without enable_sleep_mode.",
                    "enable_sleep_mode",
                )
        return self._pages[kind]

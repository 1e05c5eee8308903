"""The one place where a stage's lasting device memory is allocated, tagged by kind.

Graphs hold raw addresses, so whatever they read is allocated here once and only ever written in place.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

__all__ = ["Memory"]

Kind = Literal["weights", "kv_cache", "state"]


class Memory:
    def __init__(self, stage: str, device: torch.device) -> None:
        self.stage = stage
        self.device = device
        self.allocated: Counter[Kind] = Counter()
        self._graph_pool: Any = None

    def empty(self, kind: Kind, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        self.allocated[kind] += tensor.nbytes
        return tensor

    def zeros(self, kind: Kind, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.empty(kind, shape, dtype).zero_()

    def materialize(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Give storage to a model built on the meta device. Parameters take `dtype`; buffers keep theirs."""
        for module in model.modules():
            for name, meta in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(self.empty("weights", meta.shape, dtype), False))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, self.empty("weights", buffer.shape, buffer.dtype))

    def graph_pool(self) -> Any:
        """The pool that all of this stage's CUDA graphs share. They never run at the same time."""
        if self._graph_pool is None:
            self._graph_pool = torch.cuda.graph_pool_handle()
        return self._graph_pool

"""What a model gives the autoregressive runner. `script` describes the rows it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.memory import Memory
from omni_core.runners.autoregressive.script import Feed, Filter, Rows, Script

__all__ = ["AutoregressiveModel", "Draw", "Feed", "Filter", "Rows", "Script", "Shape"]


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocab: int
    """Logits of the first codebook."""
    id_limits: tuple[int, ...]
    """For each id of a row, the size of the table it indexes."""
    codebooks: int = 1
    max_positions: int
    default_max_model_len: int = 8192
    seconds_per_step: float
    """How long a step's output lasts when spoken. It sets the deadlines."""


Draw = Callable[[torch.Tensor, int], torch.Tensor]
"""Samples ids `[batch]` from logits `[batch, vocab]`, given the codebook's number."""


class AutoregressiveModel(nn.Module, ABC):
    """The three tensor methods are captured in CUDA graphs: static shapes, no reads by the host."""

    shape: Shape

    @abstractmethod
    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        """`[tokens, len(id_limits)]` to `[tokens, hidden]`."""

    @abstractmethod
    def forward(self, x: torch.Tensor, layout: Layout, cache: torch.Tensor) -> torch.Tensor:
        """`[tokens, hidden]` to the final normed states, with `cache` as
        `[layers, 2, positions, kv_heads, head_dim]`."""

    @abstractmethod
    def sample(self, hidden: torch.Tensor, draw: Draw) -> torch.Tensor:
        """`[batch, hidden]` to ids `[batch, codebooks]`."""

    def allocate(self, memory: Memory, max_batch: int) -> None:
        """Allocate any lasting buffers that `sample` needs."""

"""What a model gives the autoregressive runner.

A model's input is a sequence of rows. A row is a few integer ids (-1 for none) and, optionally, a
ready-made embedding that is added to theirs. The first `codebooks` ids of a generated row are what the
step before sampled; the rest come from the request's `Script`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from omni_core.kernels.layout import Layout
from omni_core.memory import Memory
from omni_core.stage import Job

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


@dataclass
class Rows:
    ids: np.ndarray
    """Integers `[rows, len(id_limits)]`."""
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    """Float32 `[hidden]`, by row."""


class Feed(NamedTuple):
    """The part of a generated row that is not sampled."""

    ids: tuple[int, ...] = ()
    embedding: np.ndarray | None = None


class Filter(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


Draw = Callable[[torch.Tensor, int], torch.Tensor]
"""Samples ids `[batch]` from logits `[batch, vocab]`, given the codebook's number."""


class Script(ABC):
    """One request's inputs and outputs, on the host. An exception here fails that request alone."""

    prompt: Rows | None = None
    """None until it is known, which may take chunks from the stage before."""
    eos_ids: Sequence[int] = ()
    penalized_ids: Sequence[int] = ()
    """Ids that the repetition penalty counts as seen from the start."""
    residual_filter = Filter(0.0, 0, 1.0)
    """How codebooks after the first are sampled."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def receive(self, payload: Any) -> None:
        """Take a chunk from the stage before. Call `job.consumed` once it is no longer held."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """The stage before has ended."""

    def feed(self, step: int) -> Feed | None:
        """What goes in beside sample number `step`, or None while that has not arrived."""
        return Feed()

    @abstractmethod
    def emit(self, codes: np.ndarray, is_stop: bool) -> str | None:
        """Pass on a step's ids `[codebooks]` as at most one chunk to each reader. `is_stop` marks an
        end token. Returning a matched stop string ends the request."""

    def flush(self) -> None:  # noqa: B027 (optional)
        """Pass on whatever was held back. Called once, before the request finishes."""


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

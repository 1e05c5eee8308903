"""The adapters of one matrix, and which of them each row of a step has."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class RowAdapters(NamedTuple):
    """Each is `[rows]`. A product may have several adjacent rows for each of these."""

    slots: torch.Tensor
    """Int32, and -1 for none."""
    expert_slots: torch.Tensor
    """The same, but -1 also for an adapter that leaves the experts alone."""
    scales: torch.Tensor
    """Float32."""


@dataclass
class ActiveAdapters:
    """Shared by all layers of a model. The runner sets it around a step that has any adapter."""

    rows: RowAdapters | None = None


@dataclass(frozen=True)
class LowRank:
    """A row with the adapter in slot `s` adds `scale * (x @ down[s, part].T) @ up[s].T` to its outputs, part
    by part. A slot is contiguous, and finite even if no row has it. A stack of experts has one more
    axis, after the slots'. The dtype has float32's range.

    It is false while no step with adapters runs.
    """

    down: torch.Tensor
    """PEFT's A: `[slots, parts, rank, inputs]`. The rank is a power of two, from 16 up."""
    up: torch.Tensor
    """PEFT's B, times its scaling: `[slots, outputs, rank]`."""
    widths: tuple[int, ...]
    """The outputs of each of the up to three layers that the matrix fuses."""
    active: ActiveAdapters

    def __bool__(self) -> bool:
        return self.active.rows is not None

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    @property
    def rows(self) -> RowAdapters:
        assert self.active.rows is not None
        return self.active.rows


def low_rank_product(
    x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, widths: tuple[int, ...]
) -> torch.Tensor:
    """What one slot's tensors add for the rows `x`, before their scales."""
    x = x.to(down.dtype)
    return torch.cat([x @ a.T @ b.T for a, b in zip(down, up.split(list(widths)), strict=True)], 1)
